"""Which workers take a run, how many runs each holds, and when a worker comes or goes.

These are rules alone: the pool acts on them.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from rayconcile.api.plan import ControllerSpec
from rayconcile.clock import Clock
from rayconcile.execute.exclusive import LINGER, SPARE, ExclusiveLane
from rayconcile.execute.nodes import Nodes
from rayconcile.execute.state import Job, Lane, WorkerState
from rayconcile.model.quantities import Shape

BATCH_CPU = 0.25
"""Seconds of CPU in a batch. Light runs share a Ray call, and heavy ones spread over workers."""
RAMP = 4
"""Runs that only wait may multiply by this, so that thousands start within a second."""
PATIENCE = 0.5
"""A process costs about 2 s of CPU to start, so a shorter shortage adds none."""
HEAVY = 0.01
"""Runs of this many CPU seconds get more workers, even where other processes take the CPU away."""
SATURATED = 0.7
"""So do lighter ones, once they keep a worker at this share of a CPU."""
ISOLATION = 60.0
"""For this long, a controller that blocked or killed a worker can harm no other's runs."""


class RunCost:
    """A controller's CPU seconds for one run, recent ones weighing most."""

    def __init__(self) -> None:
        self._cpu = self._runs = 0.0
        self.blocks = False

    @property
    def is_heavy(self) -> bool:
        return self._cpu > HEAVY * self._runs > 0

    def record(self, cpu: float, finished: int) -> None:
        keep = 0.5 if finished else 1
        self._cpu, self._runs = self._cpu * keep + cpu, self._runs * keep + finished

    def room(self, held: int, waiting: int) -> int:
        """For a worker with `held` runs, of which `waiting` were last seen using no CPU."""
        if not self._runs:
            return max(1, RAMP * waiting) - (held - waiting)
        batch = int(BATCH_CPU / max(self._cpu / self._runs, 0.001))
        # A long run that blocks the loop would stall one that was only waiting.
        return max(1, batch) - held + (0 if self.blocks and not batch else waiting)


class SharedLane:
    """Workers that each hold many runs. Every controller has a batch of its own in each."""

    def __init__(
        self,
        controller: str | None,
        costs: dict[str, RunCost],
        nodes: Nodes,
        clock: Clock,
        pooled: bool = False,
    ) -> None:
        self.controller = controller
        self.workers: list[WorkerState] = []
        self.warm = pooled
        """Whether one worker always stays."""
        self.careful_until = -math.inf
        """Until then runs start singly, so that one that kills its worker is known at once."""
        self._queues: dict[str, deque[Job]] = {}
        self._costs, self._nodes, self._clock, self._pooled = costs, nodes, clock, pooled
        self._short_since: float | None = None

    @property
    def is_in_use(self) -> bool:
        return bool(self.warm or self.workers or self._queues)

    def room(self, controller: str) -> int:
        """One more than fits. A run that waits is the sign that the lane is short."""
        free = sum(self._room_at(worker, controller) for worker in self.workers)
        return free + 1 - len(self._queues.get(controller, ()))

    def add(self, job: Job) -> None:
        self._queues.setdefault(job.controller, deque()).append(job)

    def remove(self, job: Job) -> bool:
        if found := job in (queue := self._queues.get(job.controller, deque())):
            queue.remove(job)
        return found

    def hand_over(self, worker: WorkerState) -> list[Job]:
        jobs: list[Job] = []
        for name, queue in list(self._queues.items()):
            jobs += [queue.popleft() for _ in range(min(len(queue), self._room_at(worker, name)))]
            if not queue:
                del self._queues[name]
            if jobs and self._is_careful:
                break
        return jobs

    def takers(self) -> Iterator[WorkerState]:
        for name, queue in self._queues.items():
            unplaced = len(queue)
            for worker in sorted(self.workers, key=lambda worker: len(worker.jobs)):
                if unplaced > 0 and worker.poll and (room := self._room_at(worker, name)):
                    unplaced -= room
                    yield worker

    def is_spent(self, worker: WorkerState) -> bool:
        if worker.jobs or worker.pid is None:
            return False
        last = self.warm and not any(one.is_open for one in self.workers if one is not worker)
        return worker.closing or (not last and self._clock() - worker.active_at > LINGER)

    def wanted(self) -> list[tuple[Shape, bool]]:
        now = self._clock()
        one: list[tuple[Shape, bool]] = [((), self._pooled)]
        workers = [worker for worker in self.workers if not worker.closing]
        if not workers:
            return one if self.warm or any(self._queues.values()) else []
        started = [worker for worker in workers if worker.pid is not None]
        full = any(self.room(name) <= 0 for name in self._queues)
        if not full and any(self._queues.values()):
            # Between two batches, which shows neither a shortage nor its end.
            return []
        if not started or not (full or all(map(self._is_short_of_cpu, started))):
            self._short_since = None
            return []
        self._short_since = now if self._short_since is None else self._short_since
        hogged = sum(bool(w.jobs or not w.poll) and now - w.active_at > PATIENCE for w in started)
        limit = min(self._nodes.cpus + min(hogged, SPARE), 2 * len(started))
        return one if now - self._short_since >= PATIENCE and len(workers) < limit else []

    def _is_short_of_cpu(self, worker: WorkerState) -> bool:
        busy = worker.held - worker.waiting
        return any(worker.load > SATURATED or self._costs[name].is_heavy for name in busy)

    @property
    def _is_careful(self) -> bool:
        return self._clock() < self.careful_until

    def _room_at(self, worker: WorkerState, controller: str) -> int:
        if not worker.is_open:
            return 0
        if self._is_careful and worker.jobs:
            # Runs that have waited for a while are unlikely to be the killer.
            settled = self._clock() - worker.active_at > 2 * PATIENCE
            return RAMP * worker.waiting.total() if settled else 0
        room = self._costs[controller].room(worker.held[controller], worker.waiting[controller])
        return 1 if self._is_careful else max(0, room)


class ScalingPolicy:
    def __init__(self, specs: Sequence[ControllerSpec], nodes: Nodes, clock: Clock) -> None:
        self.costs = {spec.name: RunCost() for spec in specs}
        self.exclusive = {spec.name: ExclusiveLane(spec, nodes, clock) for spec in specs}
        self._specs, self._clock = {spec.name: spec for spec in specs}, clock
        self._isolated_until = dict.fromkeys(self._specs, -math.inf)
        self._own: dict[str, SharedLane] = {}
        for spec in specs:
            pooled = spec.executor == "pool" and spec.resources is None
            self._own[spec.name] = SharedLane(spec.name, self.costs, nodes, clock, pooled)
        sharers = [lane for lane in self._own.values() if not lane.warm]
        self._common = SharedLane(None, self.costs, nodes, clock)
        self._suspects = SharedLane(None, self.costs, nodes, clock)
        self._suspects.careful_until = math.inf
        self.lanes: list[Lane] = [self._common, self._suspects, *self._own.values()]
        self.lanes += self.exclusive.values()
        if len(sharers) == 1:
            self._common = sharers[0]
        # So that the first run, a standby's too, finds a process with the code loaded.
        self._common.warm = any(s.resources is None and s.executor == "task" for s in specs)

    def room(self, controller: str) -> int:
        """How many more of its runs to take from the queue."""
        if self._specs[controller].resources is not None:
            return self.exclusive[controller].room()
        return self.home(controller).room(controller)

    def home(self, controller: str) -> SharedLane:
        own = self._own[controller]
        return own if own.warm or self._clock() < self._isolated_until[controller] else self._common

    def lane_for(self, job: Job) -> Lane:
        """One crash may be chance, so its runs are tried singly. After two, a run goes alone."""
        if job.shape or job.crashes >= 2:
            return self.exclusive[job.controller]
        home = self.home(job.controller)
        careful = self._clock() < home.careful_until
        return self._suspects if job.crashes and not careful else home

    def isolate(self, controller: str, *, killed: bool) -> SharedLane:
        """Give a controller that has blocked or killed a worker its own, for a while."""
        own = self._own[controller]
        self._isolated_until[controller] = until = self._clock() + ISOLATION
        self.costs[controller].blocks |= not killed
        if killed:
            own.careful_until = until
        return own

    def record(self, cpu: dict[str, float], finished: Counter[str]) -> None:
        for controller, seconds in cpu.items():
            self.costs[controller].record(seconds, finished[controller])
