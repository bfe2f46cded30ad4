"""What four replicas with shards gain over one without: speed, memory, and a smaller outage.

Each replica is one process of the local runtime, since four Ray clusters do not fit a small
machine, and the code that holds shards is the same in both.
"""

import contextlib
import itertools
import tempfile
import time
import uuid
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import orjson
import psutil

from benchmarks.results import Results
from benchmarks.testbed import CONTENDERS, GROUP, SAMPLE, VERSION, Testbed
from rayconcile.api.settings import Settings
from rayconcile.leader.election import LEASES
from rayconcile.leader.member_lease import lease_name
from rayconcile.testing import Replica, wait_for

REPLICAS, SHARDS = 4, 16
SECONDS, PAUSE, RECOVERY = "s to converge", "s of the others' longest pause", "s to recover"
_TICK = 0.1
_NAMES = (f"s{number:06}" for number in itertools.count())


def shard_speed(testbed: Testbed, results: Results) -> None:
    """1,600 runs that wait 0.2 s, with concurrency=10: one replica, and four with shards"""
    count, namespace = testbed.scaled(1600), testbed.namespace()
    _create(testbed, namespace, [{"wait": 0.2}] * count)
    for who, size in (("one", 1), ("four", REPLICAS)):
        with (
            _replicas(testbed, namespace, size) as replicas,
            testbed.observe(namespace) as observer,
        ):
            for _ in range(testbed.runs):
                _settle(replicas, count)
                head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "round"}}
                name, began = testbed.new_round(), time.time()
                testbed.kube.apply({**head, "data": {"name": name}}, namespace)
                results.add(SECONDS, who, observer.wait(name, count)[-1] - began)
    results.show(SECONDS)
    results.target("speed of four over one", results.ratio(SECONDS, "one", "four"), least=3.4)


def shard_memory(testbed: Testbed, results: Results) -> None:
    """Memory above the baseline at 50,000 objects: one replica, and each of four with shards"""
    count, namespace = testbed.scaled(50_000), testbed.namespace()
    _create(testbed, namespace, [{}] * (few := 8 * SHARDS))

    def report(how: str, one: Sequence[Replica], four: Sequence[Replica]) -> None:
        for replicas in (one, four):
            _settle(replicas, few + count)
        whole, parts = _mb(one[0]) - baseline, [_mb(each) - shard_baseline for each in four]
        print(f"  {how}: {whole:.1f} MB against {', '.join(f'{mb:.1f}' for mb in parts)} MB")
        results.target(f"the largest share, {how}", max(parts) / whole, most=0.35)

    with _replicas(testbed, namespace, 1) as one, _replicas(testbed, namespace, REPLICAS) as four:
        for replicas in (one, four):
            _settle(replicas, few)
        baseline, shard_baseline = _mb(one[0]), min(map(_mb, four))
        model = _create(testbed, namespace, [{"notes": "n" * 400}])
        _copy(testbed, model, count - 1)
        size = len(orjson.dumps(model))
        print(f"  objects of {size} bytes; baselines of {baseline:.0f} and {shard_baseline:.0f} MB")
        report("created while they ran", one, four)
    with _replicas(testbed, namespace, 1) as one, _replicas(testbed, namespace, REPLICAS) as four:
        report("there before they started", one, four)


def shard_failover(testbed: Testbed, results: Results) -> None:
    """One of four replicas is killed just after a renewal, with 2,000 objects"""
    count, namespace = testbed.scaled(2000), testbed.namespace()
    _create(testbed, namespace, [{"tick": _TICK}] * (ticking := 4 * SHARDS) + [{}] * count)
    began = time.time()
    testbed.kube.list(SAMPLE, namespace)
    one_list = time.time() - began
    for who in ("a member", "the leader") * testbed.runs:
        with (
            tempfile.NamedTemporaryFile() as file,
            _replicas(testbed, namespace, REPLICAS, env={"BENCH_TICKS": file.name}) as replicas,
        ):
            _settle(replicas, ticking + count)
            leads = who == "the leader"
            victim = next(one for one in replicas if one.status()["leader"]["leading"] == leads)
            killed_at = _kill_after_renewal(testbed, victim)
            _settle([one for one in replicas if one is not victim], ticking + count)
            time.sleep(1)
            ticks, ended_at = _ticks(Path(file.name)), time.time()
        pauses, recoveries = list[float](), list[float]()
        for runs in ticks.values():
            *_, (last, pid) = (run for run in runs if run[0] < killed_at)
            times = [last, *(at for at, _ in runs if at >= killed_at), ended_at]
            if pid == victim.pid:
                recoveries.append(times[1] - killed_at)
            else:
                pauses += (after - before - _TICK for before, after in itertools.pairwise(times))
        results.add(PAUSE, who, max(pauses))
        results.add(RECOVERY, who, max(recoveries))
    results.show(PAUSE, RECOVERY)
    bound = Settings().lease_duration + 2 + one_list
    for who in ("a member", "the leader"):
        # Anything to do with a Lease would take seconds.
        results.target(f"s of pause, without {who}", max(results.samples[PAUSE][who]), most=0.5)
        slowest = max(results.samples[RECOVERY][who])
        results.target(f"s to recover, without {who}", slowest, most=bound)


def _create(testbed: Testbed, namespace: str, specs: Sequence[Mapping[str, Any]]) -> Any:
    names = [next(_NAMES) for _ in specs]

    def one(name: str, spec: Mapping[str, Any]) -> Any:
        head = {"apiVersion": f"{GROUP}/{VERSION}", "kind": "Sample", "metadata": {"name": name}}
        return testbed.kube.create({**head, "spec": spec}, namespace)

    with ThreadPoolExecutor(8) as threads:
        *_, last = threads.map(one, names, specs)
    return last


def _copy(testbed: Testbed, model: Mapping[str, Any], count: int) -> None:
    """Straight into the control plane's etcd, which is far quicker than creating them."""
    flag = next(one for one in testbed.plane._flags if one.startswith("--etcd-servers="))
    meta = dict(model["metadata"])
    del meta["resourceVersion"]

    def put() -> dict[str, Any]:
        name, uid = next(_NAMES), str(uuid.uuid4())
        key = f"/registry/{GROUP}/samples/{meta['namespace']}/{name}".encode()
        value = orjson.dumps({**model, "metadata": meta | {"name": name, "uid": uid}})
        return {"key": b64encode(key).decode(), "value": b64encode(value).decode()}

    with contextlib.closing(HTTPConnection(flag.partition("//")[2])) as etcd:
        # One at a time: a watch that resumes needs each object to have a revision of its own.
        for _ in range(count):
            etcd.request("POST", "/v3/kv/put", orjson.dumps(put()))
            answer = orjson.loads(etcd.getresponse().read())
            assert "header" in answer, answer


@contextlib.contextmanager
def _replicas(testbed: Testbed, namespace: str, size: int, **more: Any) -> Iterator[list[Replica]]:
    more |= {"runtime": "local", "lease_namespace": testbed.namespace()}
    more |= {"shards": SHARDS if size > 1 else 1, "namespace": namespace}
    with contextlib.ExitStack() as cleanup:
        launch = (CONTENDERS / "sharded.py", testbed.plane.kubeconfig)
        replicas = [cleanup.enter_context(Replica(*launch, **more)) for _ in range(size)]
        yield [replica.wait_ready(300) for replica in replicas]


def _settle(replicas: Sequence[Replica], count: int) -> None:
    """Until shares are even, and every object is stored once and has run."""

    def settled() -> bool:
        statuses = [replica.status() for replica in replicas]
        controllers = [status["kinds"][0]["controllers"][0] for status in statuses]
        for leader in (status["leader"] for status in statuses if len(replicas) > 1):
            mine = [one["state"] for one in leader["shards"] if one["owner"] == leader["member"]]
            assert set(mine) == {"owned"} and abs(len(mine) - SHARDS / len(replicas)) < 1
        assert all(one["counters"]["results"] and not one["due"] for one in controllers)
        return bool(sum(one["objects"] for one in controllers) == count)

    wait_for(settled, timeout=300, interval=0.5)


def _kill_after_renewal(testbed: Testbed, victim: Replica) -> float:
    name = lease_name("bench", victim.status()["leader"]["member"])

    def version() -> Any:
        chosen = f"metadata.name={name}"
        (lease,) = testbed.kube.list(LEASES.kind, field_selector=chosen, all_namespaces=True)
        return lease["spec"]["renewTime"]

    before = version()
    wait_for(lambda: version() != before, interval=0.01)
    psutil.Process(victim.pid).kill()
    return time.time()


def _ticks(file: Path) -> dict[str, list[tuple[float, int]]]:
    """For each object, when and in which process it ran."""
    runs = defaultdict(list)
    for name, pid, at in map(str.split, file.read_text().split("\n")[:-1]):
        runs[name].append((float(at), int(pid)))
    return runs


def _mb(replica: Replica) -> float:
    return psutil.Process(replica.pid).memory_info().rss / 1e6
