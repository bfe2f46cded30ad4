"""Ends the tasks, actors and placement groups that a run has tracked."""

import asyncio
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, cast

import ray
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup, remove_placement_group

from rayconcile.api.maps.calls import name_of
from rayconcile.api.tracking import SHORTEST_GRACE, current_tracker
from rayconcile.backends.ray import internals, job_store, observed
from rayconcile.backends.ray.calls import live_nodes, local_node
from rayconcile.backends.ray.task_names import name_tasks
from rayconcile.model.quantities import Shape
from rayconcile.observe import tracing

_SWEEP_EVERY = 1.0
_NODES_LAST = 2.0
log = logging.getLogger("rayconcile")


class TrackedWork:
    def __init__(self) -> None:
        name_tasks()
        _note_requests()
        if tracing.is_on():
            observed.install()

    def adopt(self, work: object) -> bool:
        if isinstance(work, PlacementGroup):
            owner = f"{local_node()} {ray.get_runtime_context().get_worker_id()}"
            job_store.put(_key(work.id.hex()), owner.encode())
        kinds = (ray.ObjectRef, ray.ObjectRefGenerator, ActorHandle, PlacementGroup)
        return isinstance(work, kinds)

    def is_reference(self, value: object) -> bool:
        return isinstance(value, ray.ObjectRef)

    def result(self, reference: Any) -> Future[Any]:
        return cast(Future[Any], reference.future())

    def submitter(self, function: Any) -> Callable[[Any], Any]:
        if hasattr(function, "remote"):
            return cast(Callable[[Any], Any], function.remote)
        # The function is an argument, since Ray keeps each remote function until the job ends.
        return functools.partial(
            _caller().options(name=name_of(function)).remote, ray.put(function)
        )

    def nodes(self) -> Sequence[Mapping[str, float]]:
        return _node_resources(int(time.monotonic() / _NODES_LAST))

    def end(self, work: Sequence[Any], grace: Callable[[], float]) -> Future[None]:
        ended = Future[None]()

        def run() -> None:
            try:
                _end(work, grace)
            except Exception as error:
                log.warning("a run's Ray work may not have ended: %s", error)
            finally:
                ended.set_result(None)

        # A thread for each run, since a call may wait for minutes on a node that is gone.
        ended.set_running_or_notify_cancel()
        threading.Thread(target=run, name="end-ray-work", daemon=True).start()
        return ended


@functools.cache
def _caller() -> Any:
    def call(function: Callable[[Any], Any], value: Any) -> Any:
        return function(value)

    # Tasks of Rayconcile's own modules are neither named after their run nor traced.
    call.__module__ = "map"
    return ray.remote(call)


@functools.lru_cache(1)
def _node_resources(period: int) -> list[Mapping[str, float]]:
    return [node.resources for node in live_nodes()]


@functools.cache
def _note_requests() -> None:
    def note(call: internals.TaskCall, answer: Any) -> None:
        if (tracker := current_tracker.get()) is not None and not call.name.startswith(
            "rayconcile."
        ):
            task = (call.options.get("name") or call.name.rpartition(".")[2]).partition(" [")[0]
            reference = answer[-1] if isinstance(answer, list) else answer
            tracker.note_request(reference, task, _shape(call.options))

    internals.after_each_task(note)


def _shape(options: Mapping[str, Any]) -> Shape:
    cpus, accelerator = options.get("num_cpus"), options.get("accelerator_type")
    amounts = {
        "CPU": 1 if cpus is None else cpus,
        "GPU": options.get("num_gpus"),
        "memory": options.get("memory"),
        f"accelerator_type:{accelerator}": accelerator and 0.001,
        **(options.get("resources") or {}),
    }
    return tuple((name, amount) for name, amount in amounts.items() if amount)


def _end(work: Sequence[Any], grace: Callable[[], float]) -> None:
    finals = (one.completed() if isinstance(one, ray.ObjectRefGenerator) else one for one in work)
    tasks = _unfinished(dict.fromkeys(one for one in finals if isinstance(one, ray.ObjectRef)))
    _cancel(tasks, force=False)
    for one in work:
        if isinstance(one, ActorHandle):
            with contextlib.suppress(Exception):
                ray.kill(one)
    for one in work:
        if isinstance(one, PlacementGroup):
            _remove(one.id.hex())
    # The interrupt is an exception, which a task may catch, or not see while in native code.
    _cancel(tasks := _outlasting(tasks, grace), force=True)
    if tasks := _outlasting(tasks, lambda: SHORTEST_GRACE):
        log.warning("%d Ray tasks or actor calls of a run did not stop when cancelled", len(tasks))


def _cancel(tasks: Iterable[Any], force: bool) -> None:
    for task in tasks:
        # Ray refuses to force an actor's call, and to cancel what `ray.put` made.
        with contextlib.suppress(Exception):
            ray.cancel(task, force=force, recursive=True)


def _outlasting(tasks: list[Any], grace: Callable[[], float]) -> list[Any]:
    began = time.monotonic()
    while (tasks := _unfinished(tasks)) and time.monotonic() < began + grace():
        time.sleep(0.02)
    return tasks


def _unfinished(references: Iterable[Any]) -> list[Any]:
    """It never blocks in Ray, which would give up the CPUs that the run reserved."""
    tasks = list(references)
    return tasks and ray.wait(tasks, num_returns=len(tasks), timeout=0, fetch_local=False)[1]


async def sweep_groups() -> None:
    """Ray ends a dead process's tasks and actors, but keeps its placement groups."""
    while True:
        await asyncio.sleep(_SWEEP_EVERY)
        with contextlib.suppress(Exception):
            await asyncio.to_thread(_remove_orphans)


def _remove_orphans() -> None:
    if not (owners := job_store.under(prefix := _key(""))):
        return
    nodes, workers = {node.id for node in live_nodes()}, internals.live_workers()
    for key, owner in owners.items():
        node, worker = owner.decode().split()
        if node not in nodes or worker not in workers:
            _remove(key.removeprefix(prefix).decode())


def _remove(group: str) -> None:
    identity: Any = ray.PlacementGroupID
    remove_placement_group(PlacementGroup(identity(bytes.fromhex(group))))
    job_store.delete(_key(group))


def _key(group: str) -> bytes:
    """Each tracked placement group is listed with the process that tracks it."""
    return job_store.job_key(f"groups/{group}")
