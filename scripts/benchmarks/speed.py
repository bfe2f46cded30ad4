"""Throughput, CPU and latency, beside kopf and the bare client."""

import statistics
import time

from benchmarks.results import Results
from benchmarks.testbed import SAMPLE, Contender, Testbed
from rayconcile.testing import RayCluster

RATE, CPU = "objects/s from the first write", "CPU ms an object from the first write"
HEAVY, LATENCY = "heavy objects/s from the first write", "ms from spec change to status seen"


def throughput(testbed: Testbed, results: Results) -> None:
    """10,000 objects, one status write each"""
    count = testbed.scaled(10_000)
    for who in testbed.turns("bare", "rayconcile", "rayconcile-local", "kopf-event"):
        # Annotations and field managers left by one contender would slow the next.
        namespace = testbed.namespace([{}] * count)
        with testbed.observe(namespace) as observer, testbed.start(who, namespace) as running:
            at_launch = running.cpu()
            observer.wait(f"{running.round}:0")
            at_first = running.cpu()
            times = observer.wait(f"{running.round}:0", count)
            results.add(CPU, who, (running.cpu() - at_first) / count * 1000)
            results.add("CPU ms from launch", who, (running.cpu() - at_launch) / count * 1000)
            results.add(RATE, who, count / (times[-1] - times[0]))
            results.add("objects/s from launch", who, count / (times[-1] - running.launched_at))
            results.add("total MB", who, running.memory())
            print(f"  {who}: {times[-1] - times[0]:.1f} s", flush=True)
    results.show(RATE, "objects/s from launch", CPU, "CPU ms from launch", "total MB")
    results.target("rate over bare", results.ratio(RATE, "rayconcile", "bare"), least=0.9)
    for who, most in (("rayconcile", 0.5), ("rayconcile-local", 0.4)):
        results.target(f"{who}: CPU over kopf", results.ratio(CPU, who, "kopf-event"), most=most)


def heavy(testbed: Testbed, results: Results) -> None:
    """500 objects, 50 ms of Python CPU each"""
    count = testbed.scaled(500)
    namespace = testbed.namespace([{"burn": 0.05}] * count)
    for who in testbed.turns("bare-on-each-core", "rayconcile", "kopf-event"):
        with testbed.observe(namespace) as observer, testbed.start(who, namespace) as running:
            times = observer.wait(f"{running.round}:0", count)
            results.add(HEAVY, who, count / (times[-1] - times[0]))
            results.add("heavy from launch", who, count / (times[-1] - running.launched_at))
    results.show(HEAVY, "heavy from launch")
    over_bare = results.ratio(HEAVY, "rayconcile", "bare-on-each-core")
    results.target("rate over a bare client on each core", over_bare, least=0.95)
    results.target("rate over kopf", results.ratio(HEAVY, "rayconcile", "kopf-event"), least=1.7)


def latency(testbed: Testbed, results: Results) -> None:
    """Spec change to status seen, idle"""
    for who in testbed.turns("bare", "rayconcile", "rayconcile-inline", "kopf-event"):
        namespace, delays = testbed.namespace([{}]), []
        with testbed.observe(namespace) as observer, testbed.start(who, namespace) as running:
            observer.wait(f"{running.round}:0")
            for value in range(1, 61):
                time.sleep(0.05)
                began = time.time()
                testbed.kube.patch(SAMPLE, "s000000", {"spec": {"value": value}}, namespace)
                delays.append(observer.wait(f"{running.round}:{value}")[0] - began)
            results.add(LATENCY, who, statistics.median(delays) * 1000)
    results.show(LATENCY)
    results.target("over kopf-event", results.ratio(LATENCY, "rayconcile", "kopf-event"), most=1)


def startup(testbed: Testbed, results: Results) -> None:
    """From launch to the only object's write, on a running Ray and with an embedded one"""
    for who in testbed.turns("rayconcile", "rayconcile-embedded", "kopf-event"):
        namespace = testbed.namespace([{}])
        with testbed.observe(namespace) as observer, testbed.start(who, namespace) as running:
            (first,) = observer.wait(f"{running.round}:0")
            results.add("s from launch to the first write", who, first - running.launched_at)
    results.show("s from launch to the first write")


def waiting(testbed: Testbed, results: Results) -> None:
    """1,000 async reconciles that each wait 1 s"""
    count = testbed.scaled(1000)
    for _ in range(testbed.runs):
        namespace = testbed.namespace([{"wait": 1}] * count)
        with (
            testbed.observe(namespace) as observer,
            testbed.rayconcile(namespace, {"concurrency": 1000}) as running,
        ):
            times = observer.wait(f"{running.round}:0", count)
            # The first run began a second before its write.
            results.add("s from the first run's start", "rayconcile", times[-1] - times[0] + 1)
            results.add("worker processes", "rayconcile", _workers(running))
    results.show("s from the first run's start", "worker processes")
    results.target("seconds", results.median("s from the first run's start"), most=3)
    results.target("processes", max(results.samples["worker processes"]["rayconcile"]), most=6)


def stragglers(testbed: Testbed, results: Results) -> None:
    """Two 3 s objects among 640 instant ones"""
    count = testbed.scaled(640)
    for who in testbed.turns("bare", "rayconcile"):
        namespace = testbed.namespace([{"wait": 3}] * 2 + [{}] * count)
        with testbed.observe(namespace) as observer, testbed.start(who, namespace) as running:
            times = observer.wait(f"{running.round}:0", count)
            results.add("s for the instant ones", who, times[count - 1] - times[0])
    results.show("s for the instant ones")
    over_bare = results.ratio("s for the instant ones", "rayconcile", "bare")
    results.target("time over the bare client's", over_bare, most=1.25)


def nodes(testbed: Testbed, results: Results) -> None:
    """Work bound by a custom resource, on 1, 2 and 4 Ray nodes that share this machine"""
    figure, each = "objects/s", testbed.scaled(12)
    with RayCluster(num_cpus=0, resources={"slot": 1}) as ray:
        for size, new in ((1, 0), (2, 1), (4, 2)):
            for _ in range(new):
                ray.add_node(num_cpus=0, resources={"slot": 1})
            namespace, count = testbed.namespace([{"wait": 1}] * each * size), each * size
            for _ in range(testbed.runs):
                with (
                    testbed.observe(namespace) as observer,
                    testbed.rayconcile(namespace, {"resources": {"slot": 1}}, ray=ray) as running,
                ):
                    times = observer.wait(f"{running.round}:0", count)
                    results.add(figure, f"{size} nodes", count / (times[-1] - times[0] + 1))
    results.show(figure)
    results.target("4 nodes over 1", results.ratio(figure, "4 nodes", "1 nodes"), least=3.6)


def _workers(running: Contender) -> int:
    """Every Ray worker process, idle ones too, but for the two actors."""
    titles = [" ".join(process.cmdline()) for process in running.processes()]
    return sum(title.startswith("ray::") and "Actor" not in title for title in titles)
