"""What one cache read costs its consumer, as the store grows."""

import asyncio
import time
from collections.abc import Callable
from typing import cast

from benchmarks.results import Results
from benchmarks.testbed import Testbed
from rayconcile.clock import now
from rayconcile.kube.client import Client
from rayconcile.kube.kinds import Kind, Object
from rayconcile.watch.cache import CacheRead, read_cache
from rayconcile.watch.feed import Feed, Query
from rayconcile.watch.index import Index
from rayconcile.watch.informer import Informer

_KIND = Kind("", "v1", "ConfigMap")
_READS = 5000
_WAYS: dict[str, Callable[[int], CacheRead]] = {
    "label": lambda number: CacheRead(_KIND, "bench", label_selector=f"id={number}"),
    "index": lambda number: CacheRead(_KIND, "bench", index=("host", f"host-{number}")),
}


def cache(testbed: Testbed, results: Results) -> None:
    """A cache list that returns one object, among 500 watched objects and among 50,000"""
    sizes = (testbed.scaled(500), testbed.scaled(50_000))
    asyncio.run(_measure(sizes, testbed.runs, results))
    for way in _WAYS:
        figure = f"microseconds for a list by {way}"
        results.show(figure)
        ratio = results.ratio(figure, *(f"{size} objects" for size in reversed(sizes)))
        results.target(f"by {way}, large over small", ratio, most=1.5)


async def _measure(sizes: tuple[int, int], runs: int, results: Results) -> None:
    """The consumer's side alone, where the store's size could matter. No Ray call dilutes it."""
    informers = {size: await _informer(size) for size in sizes}
    for _ in range(runs):
        for way, read in _WAYS.items():
            for size, informer in informers.items():
                began = time.thread_time()
                for number in range(_READS):
                    # A stride through the whole store, so that CPU caches favour no size unduly.
                    (_,) = await read_cache(read(number * 7919 % size), [informer])
                cost = (time.thread_time() - began) / _READS * 1e6
                results.add(f"microseconds for a list by {way}", f"{size} objects", cost)


async def _informer(size: int) -> Informer:
    feed = Feed(Query(_KIND))
    informer = Informer(cast(Client, None), feed, None, 60, lambda: None, now)
    informer.indexes.declared["host"] = Index(feed, lambda obj: [obj["data"]["host"]])
    await feed.replace(map(_object, range(size)))
    # The first read by label builds that index.
    await read_cache(_WAYS["label"](0), [informer])
    return informer


def _object(number: int) -> Object:
    names = {"name": f"map-{number}", "namespace": "bench", "uid": f"uid-{number}"}
    metadata = {**names, "resourceVersion": "1", "labels": {"app": "bench", "id": str(number)}}
    return {"metadata": metadata, "data": {"host": f"host-{number}", "notes": "n" * 500}}
