"""What tracing costs. The contenders run together, so that the machine treats them alike."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.results import Results
from benchmarks.speed import CPU
from benchmarks.testbed import Testbed


def tracing(testbed: Testbed, results: Results) -> None:
    """5,000 objects, one status write each, on the local runtime, with tracing off and on"""
    with _collector() as address:
        on = {"OTEL_EXPORTER_OTLP_ENDPOINT": address}
        tenth = {
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": "0.1",
        }
        contenders = {"off": {}, "every run": on, "a tenth of the runs": on | tenth}
        for _ in range(testbed.runs):
            side_by_side(testbed, results, contenders)
    results.show(CPU)
    for who in list(contenders)[1:]:
        print(f"  CPU with tracing of {who}, over off: {results.ratio(CPU, who, 'off')}")


def side_by_side(
    testbed: Testbed,
    results: Results,
    contenders: Mapping[str, Mapping[str, str]],
    runtime: str = "local",
) -> None:
    """Each contender is a set of variables."""
    count = testbed.scaled(5000)
    namespaces = {who: testbed.namespace([{}] * count) for who in contenders}

    def measure(who: str) -> None:
        namespace = namespaces[who]
        with (
            testbed.observe(namespace) as observer,
            testbed.rayconcile(
                namespace, env=contenders[who], ray=None, runtime=runtime
            ) as running,
        ):
            observer.wait(f"{running.round}:0")
            at_first = running.cpu()
            observer.wait(f"{running.round}:0", count)
            results.add(CPU, who, (running.cpu() - at_first) / count * 1000)

    with ThreadPoolExecutor(len(contenders)) as threads:
        list(threads.map(measure, contenders))


class _Discards(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        """It would print a line for each request."""


@contextlib.contextmanager
def _collector() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Discards) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
