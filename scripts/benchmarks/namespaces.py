"""Namespaces come to match `namespace_selector`, and stop. Each has one parent with one child.

These use the local runtime, where Ray's idle CPU and memory cannot hide the watches' own.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from benchmarks.results import Results
from benchmarks.testbed import CONTENDERS, Contender, Testbed
from rayconcile.testing import Replica, wait_for

_CPU = "CPU s to select and unselect them"


def namespace_cpu(testbed: Testbed, results: Results) -> None:
    """Selecting and unselecting 60 namespaces, and 600"""
    count = testbed.scaled(60)
    names = [testbed.namespace([{}]) for _ in range(10 * count)]
    few, many = f"{count} namespaces", f"{len(names)} namespaces"
    with _start(testbed) as churn:
        # It creates the children, so that every measured round has the same work per namespace.
        churn.round(names)
        for _ in range(testbed.runs):
            for who, some in ((few, names[:count]), (many, names)):
                before = churn.settled_cpu()
                churn.round(some)
                results.add(_CPU, who, churn.settled_cpu() - before)
        failed = churn.failed_runs()
    results.show(_CPU)
    results.target(f"CPU for {many}, over that for {few}", results.ratio(_CPU, many, few), most=12)
    results.target("failed runs", failed, most=0)


def namespace_memory(testbed: Testbed, results: Results) -> None:
    """100 rounds of selecting and unselecting 60 namespaces"""
    names, sizes = [testbed.namespace([{}]) for _ in range(testbed.scaled(60))], []
    with _start(testbed) as churn:
        for _ in range(100):
            churn.round(names)
            sizes.append(churn.running.memory())
        failed = churn.failed_runs()
    fifths = [statistics.median(sizes[start : start + 20]) for start in range(0, 100, 20)]
    print(f"  MB, the median of each 20 rounds: {', '.join(f'{mb:.1f}' for mb in fifths)}")
    results.target("MB gained from rounds 21-40 to rounds 81-100", fifths[-1] - fifths[1], most=2)
    results.target("failed runs", failed, most=0)


class _Churn:
    """It follows the handlers' notes, since `/status` costs more the more watches there are."""

    def __init__(self, testbed: Testbed, running: Contender, notes: IO[str]) -> None:
        self.running, self._kube, self._notes = running, testbed.kube, notes

    def round(self, names: Sequence[str]) -> None:
        self._label(names, "yes", "came")
        self._label(names, None, "left")

    def settled_cpu(self) -> float:
        """Watches are still closing when the last handler ends."""
        time.sleep(1)
        return self.running.cpu()

    def failed_runs(self) -> int:
        return int(self.running.kind()["controllers"][0]["counters"]["results"].get("error", 0))

    def _label(self, names: Sequence[str], value: str | None, awaited: str) -> None:
        patch, heard = {"metadata": {"labels": {"selected": value}}}, ""
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda name: self._kube.patch("v1/Namespace", name, patch), names))

        def all_noted() -> bool:
            nonlocal heard
            heard += self._notes.read()
            return {f"{awaited} {name}" for name in names} <= set(heard.split("\n")[:-1])

        wait_for(all_noted, timeout=300)


@contextlib.contextmanager
def _start(testbed: Testbed) -> Iterator[_Churn]:
    file, kubeconfig, launched_at = (
        CONTENDERS / "selected.py",
        testbed.plane.kubeconfig,
        time.time(),
    )
    with tempfile.NamedTemporaryFile("r") as notes:
        env = {"BENCH_NOTES": notes.name, "BENCH_ROUND": testbed.new_round()}
        with Replica(file, kubeconfig, env=env, runtime="local") as replica:
            replica.wait_ready()
            running = Contender(env["BENCH_ROUND"], launched_at, [replica.pid], replica)
            yield _Churn(testbed, running, notes)
