"""The local runtime beside kopf's event handler: both are one process."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.results import Results
from benchmarks.testbed import CONTENDERS, SAMPLE, Contender, Testbed
from rayconcile.testing import Replica, wait_for

OURS, KOPF = "rayconcile-local", "kopf-event"
MEMORY, CPU = "MB once all have converged", "CPU ms an object, from launch"
FIRST, RATE = "s from launch to the first of many writes", "objects/s, with the launch"
FIRST_OF_ONE = "s from launch to the only object's write"
LATENCY, RELOAD = "idle ms from spec change to status seen", "s from a saved edit to its write"
COMPUTING = "time from launch, over the handlers' CPU time"
EXTRA_RUNS, WAITING = "runs beyond one for each object", "s from launch, for those that wait"


def local(testbed: Testbed, results: Results) -> None:
    """The local runtime: 10,000 objects, one status write each"""
    count = testbed.scaled(10_000)
    # Neither contender leaves anything but `status.seen`, so they can share the objects.
    namespace = testbed.namespace([{}] * count)
    for who in testbed.turns(OURS, KOPF):
        with testbed.observe(namespace) as observer, testbed.start(who, namespace) as running:
            times = observer.wait(f"{running.round}:0", count)
            results.add(CPU, who, running.cpu() / count * 1000)
            results.add(MEMORY, who, running.memory())
            results.add(FIRST, who, times[0] - running.launched_at)
            results.add(RATE, who, count / (times[-1] - running.launched_at))
            print(f"  {who}: {times[-1] - running.launched_at:.1f} s", flush=True)
    results.show(MEMORY, CPU, FIRST, RATE)
    for figure, most in ((MEMORY, 0.6), (CPU, 0.4), (FIRST, 1.2)):
        results.target(f"{figure}, over kopf", results.ratio(figure, OURS, KOPF), most=most)


def local_latency(testbed: Testbed, results: Results) -> None:
    """The local runtime: one object, changed while all is idle"""
    for who in testbed.turns(OURS, KOPF):
        namespace, delays = testbed.namespace([{}]), []
        with testbed.observe(namespace) as observer, testbed.start(who, namespace) as running:
            (first,) = observer.wait(f"{running.round}:0")
            results.add(FIRST_OF_ONE, who, first - running.launched_at)
            for value in range(1, 61):
                time.sleep(0.05)
                began = time.time()
                testbed.kube.patch(SAMPLE, "s000000", {"spec": {"value": value}}, namespace)
                delays.append(observer.wait(f"{running.round}:{value}")[0] - began)
            results.add(LATENCY, who, statistics.median(delays) * 1000)
            results.add("MB with one object", who, running.memory())
    results.show(LATENCY, FIRST_OF_ONE, "MB with one object")
    for figure, most in ((LATENCY, 1.0), (FIRST_OF_ONE, 1.2)):
        results.target(f"{figure}, over kopf", results.ratio(figure, OURS, KOPF), most=most)


def plain_handlers(testbed: Testbed, results: Results) -> None:
    """The local runtime: 100 plain handlers that compute for 0.3 s, and 100 that wait for 1 s"""
    count, burn = testbed.scaled(100), 0.3
    for _ in range(testbed.runs):
        seconds, runs = _plain(testbed, [{"burn": burn}] * count)
        results.add(COMPUTING, OURS, seconds / (count * burn))
        results.add(EXTRA_RUNS, OURS, runs - count)
        results.add(WAITING, OURS, _plain(testbed, [{"wait": 1}] * count)[0])
    results.show(COMPUTING, EXTRA_RUNS, WAITING)
    results.target(COMPUTING, results.median(COMPUTING, OURS), most=1.2)
    results.target(EXTRA_RUNS, results.largest(EXTRA_RUNS, OURS), most=0)
    results.target(WAITING, results.median(WAITING, OURS), most=5)


def _plain(testbed: Testbed, specs: Sequence[Mapping[str, float]]) -> tuple[float, int]:
    """The seconds from launch to the last write, and the number of runs."""
    namespace, name = testbed.namespace(specs), testbed.new_round()
    with testbed.observe(namespace) as observer:
        launched_at = time.time()
        with _replica(testbed, CONTENDERS / "plain.py", namespace, name) as replica:
            last = observer.wait(f"{name}:0", len(specs))[-1]
            running = Contender(name, launched_at, [replica.pid], replica)
            wait_for(lambda: not running.kind()["controllers"][0]["running"])
            return last - launched_at, running.runs()


def reload(testbed: Testbed, results: Results) -> None:
    """The local runtime with --reload: from a saved edit to a write by the new code"""
    namespace = testbed.namespace([{}])
    with tempfile.TemporaryDirectory() as folder, testbed.observe(namespace) as observer:
        for name in ("on_rayconcile.py", "work.py"):
            shutil.copy(CONTENDERS / name, folder)
        work = Path(folder, "work.py")
        source = work.read_text()
        with _replica(testbed, Path(folder, "on_rayconcile.py"), namespace, "unedited", "--reload"):
            observer.wait("unedited:0")
            for number in range(3 * testbed.runs):
                # Nobody types faster.
                time.sleep(1)
                began = time.time()
                work.write_text(f"{source}\nROUND = 'edit{number}'\n")
                results.add(RELOAD, OURS, observer.wait(f"edit{number}:0")[0] - began)
    results.show(RELOAD)
    results.target("the slowest, in seconds", max(results.samples[RELOAD][OURS]), most=2)


def _replica(testbed: Testbed, file: Path, namespace: str, name: str, *flags: str) -> Replica:
    return Replica(
        file,
        testbed.plane.kubeconfig,
        namespace=namespace,
        env={"BENCH_ROUND": name},
        args=flags,
        runtime="local",
    )
