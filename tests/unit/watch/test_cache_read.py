"""A cache read pauses between turns of the loop, and its watches move on meanwhile."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from rayconcile.kube import codec
from rayconcile.kube.kinds import Kind
from rayconcile.watch.cache import CacheRead, read_cache
from rayconcile.watch.feed import Feed, Query
from rayconcile.watch.index import Indexes
from rayconcile.watch.slices import Slicer
from rayconcile.watch.written import Written

MAP = Kind("", "v1", "ConfigMap")
at_every_turn = pytest.mark.parametrize("turns", range(12))


def config_map(name, version):
    meta = {"namespace": "default", "name": name, "uid": name, "resourceVersion": str(version)}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta}


def watch_of(*objects):
    """Its slices are spent at once, so a read pauses at nearly every object."""
    feed = Feed(Query(MAP), Slicer(itertools.count().__next__))
    feed.synced = True
    state = SimpleNamespace(version="")

    def show(obj):
        feed.put(obj)
        state.version = obj["metadata"]["resourceVersion"]

    for obj in objects:
        show(obj)
    return SimpleNamespace(
        feed=feed,
        indexes=Indexes(feed),
        is_namespaced=True,
        serving=lambda namespace: [state],
        fetch_bodies=lambda: None,
        wait_listed=lambda namespace: asyncio.sleep(0),
        is_unselected=lambda namespace: False,
        show=show,
    )


def versions_read(watches, turns, arrives, written=()):
    """The first watch shows `arrives` once the read has had this many turns."""

    async def scenario():
        read = CacheRead(MAP, "default", written=tuple(map(Written.of, written)))
        task = asyncio.create_task(read_cache(read, watches))
        for _ in range(turns):
            await asyncio.sleep(0)
        watches[0].show(arrives)
        return await task

    found = [codec.loads(body)["metadata"] for body in asyncio.run(scenario())]
    return {meta["name"]: int(meta["resourceVersion"]) for meta in found}


OLD = [config_map("a", 1), config_map("b", 2), config_map("c", 3)]


@at_every_turn
@pytest.mark.parametrize("name", ["a", "new"], ids=["changed", "created"])
def test_a_read_shows_its_own_write_whenever_the_watch_brings_it(turns, name):
    mine = config_map(name, 4)
    assert versions_read([watch_of(*OLD)], turns, mine, [mine]) == {"a": 1, "b": 2, "c": 3, name: 4}


@at_every_turn
def test_an_object_that_changes_during_a_read_of_two_watches_stays_in_the_answer(turns):
    found = versions_read([watch_of(*OLD), watch_of(*OLD)], turns, config_map("a", 4))
    assert found in ({"a": 1, "b": 2, "c": 3}, {"a": 4, "b": 2, "c": 3})
