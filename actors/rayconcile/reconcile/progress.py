"""Tells the consumer how far a run's maps have come, and which of its tasks no node can hold."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence

from rayconcile.api.tracking import Request, Tracker
from rayconcile.model.quantities import describe
from rayconcile.observe.snapshot import MapSnapshot, WorkSnapshot

_EVERY = 0.5
_MOST_MAPS = 10
log = logging.getLogger("rayconcile")


async def report_progress(
    tracker: Tracker, send: Callable[[WorkSnapshot], Awaitable[None]]
) -> None:
    """Until the run stops."""
    last = WorkSnapshot()
    while True:
        await asyncio.sleep(_EVERY)
        if tracker.is_stopped:
            return
        # Ray or the consumer may be out of reach for a while, and the run must not suffer.
        with contextlib.suppress(Exception):
            work = await _snapshot(tracker)
            for line in set(work.unschedulable) - set(last.unschedulable):
                log.warning("%s", line)
            if work != last:
                await send(work)
                last = work


async def _snapshot(tracker: Tracker) -> WorkSnapshot:
    unschedulable = []
    if requests := tracker.open_requests():
        nodes = await asyncio.to_thread(tracker.nodes)
        for request in requests:
            request.measure(nodes)
            if request.capacity == 0:
                unschedulable.append(_lack(request, nodes))
    maps = []
    for one in tracker.maps[-_MOST_MAPS:]:
        running, failed = one.running, len(one.failures)
        waiting = one.total - one.done - running - failed
        maps.append(MapSnapshot(one.name, one.done, running, waiting, failed))
    return WorkSnapshot(maps, unschedulable)


def _lack(request: Request, nodes: Sequence[Mapping[str, float]]) -> str:
    """Each resource that no node has enough of, or else all of them, which none has together."""
    missing = tuple(
        (name, amount)
        for name, amount in request.shape
        if all(node.get(name, 0) < amount for node in nodes)
    )
    return f"the task {request.task} waits: no Ray node has {describe(missing or request.shape)}"
