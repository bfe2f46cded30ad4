"""The rules for runs that have a worker to themselves: they reserve resources, or kill workers."""

from collections import Counter
from collections.abc import Iterator

from rayconcile.api.plan import ControllerSpec
from rayconcile.clock import Clock
from rayconcile.execute.nodes import Nodes
from rayconcile.execute.state import Job, WorkerState
from rayconcile.model.quantities import Shape

LINGER = 10.0
"""An idle worker stays this long, so that the next burst starts no process."""
SPARE = 2
"""Workers beyond the cluster's CPUs, so that long runs on all of those hold nothing up."""
HELD_UP_AFTER = 1.0
"""A request that has waited this long lets smaller ones by."""
REUSE_FOR = 3.0
"""Placing a task takes Ray up to 100 ms, so for this long one takes the next run of its shape."""
UNSCHEDULABLE_RETRY = 3.0
"""How soon a request that no node can meet is tried again."""


class ExclusiveLane:
    def __init__(self, spec: ControllerSpec, nodes: Nodes, clock: Clock) -> None:
        self.controller: str | None = spec.name
        self.workers: list[WorkerState] = []
        self._spec, self._nodes, self._clock = spec, nodes, clock
        self._queue: list[Job] = []
        self._last_shape: Shape = ()
        self._wanted_until: dict[Shape, float] = {}
        """Requests that no node can meet. A task for each stays before Ray's autoscaler."""

    @property
    def is_in_use(self) -> bool:
        return bool(self.workers or self._queue or self._wanted_until)

    def room(self) -> int:
        waiting = [job for job in self._queue if job.shape]
        room = self.vacancies(self._last_shape) if self._last_shape else 1
        room -= sum(job.shape != self._last_shape for job in waiting)
        held_up = all(self._clock() - job.since > HELD_UP_AFTER for job in waiting)
        return max(room, 1) if held_up and callable(self._spec.resources) else room

    def vacancies(self, shape: Shape) -> int:
        """One more than fits, so that Ray always has the next task, and sees the demand."""
        running = sum(worker.shape == shape and bool(worker.jobs) for worker in self.workers)
        waiting = sum(job.shape == shape for job in self._queue)
        return max(1, self._fits(shape) - running + 1) - waiting

    def add(self, job: Job) -> None:
        self._queue.append(job)
        if job.shape and self._fits(job.shape):
            self._last_shape = job.shape
            self._wanted_until.pop(job.shape, None)

    def remove(self, job: Job) -> bool:
        if found := job in self._queue:
            self._queue.remove(job)
        return found

    def take_unschedulable(self) -> list[Job]:
        jobs = [job for job in self._queue if not self._fits(job.shape)]
        for job in jobs:
            self._queue.remove(job)
            self._wanted_until[job.shape] = self._clock() + 2 * UNSCHEDULABLE_RETRY
        return jobs

    def hand_over(self, worker: WorkerState) -> list[Job]:
        job = self._next_for(worker)
        return [job] if job is not None and self.remove(job) else []

    def takers(self) -> Iterator[WorkerState]:
        return (worker for worker in self.workers if self._next_for(worker) is not None)

    def is_spent(self, worker: WorkerState) -> bool:
        if worker.jobs or self._next_for(worker) is not None:
            return False
        idle = self._clock() - worker.active_at
        if worker.pid is None:
            peers = [one for one in self.workers if one.shape == worker.shape and one.pid is None]
            return idle > LINGER and peers.index(worker) >= self._demand()[worker.shape]
        # A pool actor may hold what a run of another shape waits for.
        if worker.closing or not worker.pooled or any(job.shape for job in self._queue):
            return True
        return idle > LINGER and any(w.pooled and w.pid for w in self.workers if w is not worker)

    def wanted(self) -> list[tuple[Shape, bool]]:
        """The workers to start now, each as its resources and whether it is a pool actor."""
        if not self._queue and not self._wanted_until:
            return []
        demand = self._demand()
        demand.subtract(w.shape for w in self.workers if w.pid is None or self._next_for(w))
        demand[()] = min(demand[()], self._fits(()) - sum(not w.shape for w in self.workers))
        # A run that kills workers does not disturb a pool's state.
        pool = self._spec.executor == "pool"
        return [(shape, pool and bool(shape)) for shape in demand.elements()]

    def _demand(self) -> Counter[Shape]:
        now, demand = self._clock(), Counter(job.shape for job in self._queue)
        self._wanted_until = {shape: end for shape, end in self._wanted_until.items() if end > now}
        demand.update(shape for shape in self._wanted_until if shape not in demand)
        return demand

    def _next_for(self, worker: WorkerState) -> Job | None:
        if worker.jobs or not worker.is_open:
            return None
        queue = self._queue
        if not worker.pooled and worker.active_at > worker.started_at:
            # A run must not inherit what the last one left in a GPU's memory.
            fresh = worker.active_at - worker.started_at < REUSE_FOR
            queue = queue[:1] if fresh and "GPU" not in dict(worker.shape) else []
        return next((job for job in queue if job.shape == worker.shape), None)

    def _fits(self, shape: Shape) -> int:
        return self._nodes.fits(shape) if shape else self._nodes.cpus + SPARE
