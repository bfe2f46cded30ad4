"""What `ctx.map` with a checkpoint costs, beside a plain `ray.wait` loop and as it grows."""

import json
import tempfile
from pathlib import Path

from benchmarks.children import requests_so_far
from benchmarks.results import Results
from benchmarks.testbed import Testbed
from rayconcile.testing import wait_for

_RATE, _REQUESTS = "entries/s", "entries for each request to the API server"
_SECONDS, _MEMORY = "s for the map", "MB that its worker gained"


def fan_out(testbed: Testbed, results: Results) -> None:
    """ctx.map with a checkpoint: 10,000 entries of 10 ms of CPU"""
    count = testbed.scaled(10_000)
    for who in testbed.turns("bare", "rayconcile"):
        figures = _sweep(testbed, count, 0.01, plain=who == "bare")
        results.add(_RATE, who, count / figures["seconds"])
        if who != "bare":
            results.add(_REQUESTS, who, count / figures["requests"])
    results.show(_RATE, _REQUESTS)
    results.target(
        "rate over a ray.wait loop", results.ratio(_RATE, "rayconcile", "bare"), least=0.9
    )
    results.target(_REQUESTS, results.median(_REQUESTS), least=50)


def fan_out_growth(testbed: Testbed, results: Results) -> None:
    """The same with 10,000 and 100,000 entries that do nothing, so that no work hides a cost"""
    sizes = {"10,000": 10_000, "100,000": 100_000}
    for _ in range(testbed.runs):
        for name, count in sizes.items():
            figures = _sweep(testbed, testbed.scaled(count), 0, plain=False)
            results.add(_SECONDS, name, figures["seconds"])
            results.add(_MEMORY, name, figures["bytes"] / 1e6)
    results.show(_SECONDS, _MEMORY)
    for figure in (_SECONDS, _MEMORY):
        results.target(
            f"{figure}, ten times the entries", results.ratio(figure, *reversed(sizes)), most=11
        )


def _sweep(testbed: Testbed, count: int, burn: float, plain: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "figures")
        spec = {"entries": count, "burn": burn, "plain": plain, "file": str(file)}
        namespace, before = testbed.namespace([spec]), requests_so_far(testbed)
        with testbed.rayconcile(namespace, file="mapped.py"):
            figures = json.loads(wait_for(lambda: file.read_text() if file.exists() else "", 1800))
        assert figures["count"] == count
        return {**figures, "requests": requests_so_far(testbed) - before}
