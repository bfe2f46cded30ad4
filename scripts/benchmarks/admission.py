"""What a validator adds to a create, beside kopf's, and under a backlog."""

import base64
import contextlib
import itertools
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence

from benchmarks.results import Results
from benchmarks.testbed import CONTENDERS, GROUP, VERSION, Testbed
from rayconcile import ApiError
from rayconcile.testing import Replica, wait_for
from rayconcile.testing.process import Process, free_port
from rayconcile.testing.webhook_service import install_webhooks

ADDED, PLAIN = "ms that a validator adds to a create", "ms for a create with no validator"
_BACKLOGS = {"waiting": 1, "writing": 0}
"""The seconds that a run waits before its write. With none, the writes take every core."""
_NUMBERS = itertools.count()
_CREATES = 100


def admission(testbed: Testbed, results: Results) -> None:
    """A validated create, idle and with 10,000 reconciles due"""

    def measure(namespace: str, load: str) -> None:
        for _ in range(testbed.runs):
            plain, ours, kopfs = _medians(testbed, namespace, ("nobody", "rayconcile", "kopf"))
            results.add(PLAIN, load, plain)
            results.add(ADDED, f"rayconcile, {load}", ours - plain)
            # kopf has no backlog of its own, so it shows what the busy machine adds to any webhook.
            results.add(ADDED, f"kopf, {load}", kopfs - plain)
            print(f"  {load}: {plain:.2f} ms, ours {ours:.2f}, kopf's {kopfs:.2f}", flush=True)

    idle, count = testbed.namespace(), testbed.scaled(10_000)
    # The runs under way are no part of the backlog.
    busy = testbed.namespace([{}] * (count + 300))
    with _kopf(testbed, idle):
        with _rayconcile(testbed, idle, 0):
            measure(idle, "idle")
        for load, wait in _BACKLOGS.items():
            with _rayconcile(testbed, busy, wait) as replica:
                wait_for(lambda: _due(replica) >= count)
                measure(busy, load)
                results.add("reconciles due", load, _due(replica))
    results.show(ADDED, PLAIN, "reconciles due")
    ours = "rayconcile, idle"
    results.target("added latency over kopf", results.ratio(ADDED, ours, "kopf, idle"), most=1)
    for load in _BACKLOGS:
        ratio = results.ratio(ADDED, f"rayconcile, {load}", ours)
        results.target(f"a {load} backlog over idle", ratio, most=2)


def _due(replica: Replica) -> int:
    """Zero until runs are finishing."""
    (controller,) = replica.status()["kinds"][0]["controllers"]
    return int(controller["due"]) if controller["counters"]["results"].get("requeue") else 0


def _medians(testbed: Testbed, namespace: str, judges: Sequence[str]) -> list[float]:
    """The judges take turns, so that whatever else the machine does weighs on all alike."""
    for judge in judges[1:]:
        wait_for(lambda: _denies(testbed, namespace, judge))  # noqa: B023
    times: dict[str, list[float]] = {judge: [] for judge in judges}
    for _ in range(_CREATES):
        for judge in judges:
            began = time.perf_counter()
            _create(testbed, namespace, judge, 0)
            times[judge].append(time.perf_counter() - began)
    return [statistics.median(times[judge]) * 1000 for judge in judges]


def _create(testbed: Testbed, namespace: str, judge: str, value: int) -> None:
    head = {"apiVersion": f"{GROUP}/{VERSION}", "kind": "Sample", "spec": {"value": value}}
    metadata = {"name": f"judged-{next(_NUMBERS)}", "labels": {"judge": judge}}
    testbed.kube.create(head | {"metadata": metadata}, namespace)


def _denies(testbed: Testbed, namespace: str, judge: str) -> bool:
    try:
        _create(testbed, namespace, judge, -1)
    except ApiError as error:
        return "value is negative" in error.message
    return False


@contextlib.contextmanager
def _rayconcile(testbed: Testbed, namespace: str, wait: float) -> Iterator[Replica]:
    port = free_port()
    with Replica(
        CONTENDERS / "admit_on_rayconcile.py",
        testbed.plane.kubeconfig,
        ray=testbed.ray,
        namespace=namespace,
        env={"BENCH_WAIT": str(wait)},
        leader_election="none",
        webhook_port=port,
        webhook_url=f"https://127.0.0.1:{port}",
    ) as replica:
        installed = install_webhooks(testbed.kube, replica)
        yield replica.wait_ready()
        replica.kill()
    for kind, name in installed:
        testbed.kube.delete(kind, name)


@contextlib.contextmanager
def _kopf(testbed: Testbed, namespace: str) -> Iterator[None]:
    port, (certificate, key) = free_port(), testbed.plane.authority.server()
    command = [sys.executable, "-m", "kopf", "run", "--standalone", "--quiet", "-n", namespace]
    variables = {
        **os.environ,
        "KUBECONFIG": str(testbed.plane.kubeconfig),
        "PYTHONPATH": str(CONTENDERS),
        "BENCH_PORT": str(port),
        "BENCH_CERTIFICATE": str(certificate),
        "BENCH_KEY": str(key),
    }
    bundle = base64.b64encode(testbed.plane.ca_file.read_bytes()).decode()
    rule = {"apiGroups": [GROUP], "apiVersions": [VERSION], "resources": ["samples"]}
    webhook = {
        "name": f"kopf.{GROUP}",
        "admissionReviewVersions": ["v1"],
        "clientConfig": {"url": f"https://127.0.0.1:{port}/check", "caBundle": bundle},
        "rules": [rule | {"operations": ["CREATE", "UPDATE"]}],
        "objectSelector": {"matchLabels": {"judge": "kopf"}},
        "sideEffects": "None",
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "kopf"}}
    testbed.kube.apply(head | {"kind": "ValidatingWebhookConfiguration", "webhooks": [webhook]})
    file, log = str(CONTENDERS / "admit_on_kopf.py"), testbed.plane.folder / "kopf-admission.log"
    process = Process("kopf", [*command, file], log, variables)
    try:
        yield
    finally:
        process.kill()
