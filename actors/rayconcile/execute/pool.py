"""A consumer's workers: hands them batches as they poll, and settles a lost one's runs."""

import asyncio
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from rayconcile.execute.exclusive import UNSCHEDULABLE_RETRY, ExclusiveLane
from rayconcile.execute.messages import Batch, Orders, Poll, Report
from rayconcile.execute.nodes import Nodes
from rayconcile.execute.scaling import ScalingPolicy, SharedLane
from rayconcile.execute.state import Job, Lane, Owner, WorkerState
from rayconcile.model.quantities import Shape, describe
from rayconcile.queue.backoff import backoff
from rayconcile.reconcile.run import Outcome

_START_WITHIN = 60.0
"""Ray's own deadlines are minutes long."""
log = logging.getLogger("rayconcile")


@dataclass(frozen=True)
class Ending:
    how: str
    node_died: bool = False


class Launcher(Protocol):
    def launch(
        self, worker: WorkerState, avoid: list[str], ended: Callable[[Ending], None]
    ) -> Callable[[], None]:
        """Start a worker, and return a way to end it by force."""


class WorkerPool:
    def __init__(self, owner: Owner, launcher: Launcher, nodes: Nodes) -> None:
        self.problem: str | None = None
        self._owner, self._launcher, self._nodes = owner, launcher, nodes
        self._clock, self._timing = owner.clock, owner.timing
        specs = [spec for spec in owner.specs if spec.executor != "inline"]
        self._policy = ScalingPolicy(specs, nodes, owner.clock)
        self._workers: dict[int, WorkerState] = {}
        self._ids = itertools.count(1)
        self._to_offer: list[Lane] = []
        self._avoided: list[str] = []
        self._failed_starts = 0
        self._retry_at = 0.0

    def workers(self, controller: str) -> int:
        lanes = (self._policy.home(controller), self._policy.exclusive[controller])
        return sum(worker.pid is not None for lane in lanes for worker in lane.workers)

    def room(self, controller: str) -> int:
        return self._policy.room(controller)

    def is_full(self, job: Job) -> bool:
        lane = self._policy.lane_for(job)
        return isinstance(lane, ExclusiveLane) and lane.vacancies(job.shape) <= 0

    def submit(self, job: Job) -> None:
        lane = self._policy.lane_for(job)
        lane.add(job)
        if lane not in self._to_offer:
            # Later, so that the runs taken from the queue together go in one batch.
            self._to_offer.append(lane)
            asyncio.get_running_loop().call_soon(lambda: self._offer(self._to_offer.pop(0)))

    def cancel(self, job: Job, reason: str) -> None:
        if job.cancelled is not None or job.outcome.done():
            return
        job.cancelled = reason
        if job.place is None and any(lane.remove(job) for lane in self._policy.lanes):
            job.finish(Outcome(job.run.id, "cancelled"))
        for worker in self._workers.values():
            if job.run.id in worker.jobs:
                worker.cancels.append((job.run.id, reason))
                worker.wake()

    async def poll(self, poll: Poll, report: Report | None) -> Orders:
        asked_at, worker = self._clock(), self._workers.get(poll.worker)
        if worker is None:
            return Orders(None, end=True)
        if worker.pid is None:
            worker.started_at = worker.active_at = asked_at
            self._failed_starts, self.problem = 0, None
        worker.node, worker.pid, worker.heard_at = poll.node, poll.pid, asked_at
        loop = asyncio.get_running_loop()
        worker.poll = loop.create_future()
        if worker.cancels:
            worker.wake()
        self.report(report or Report(worker.id, blocked=worker.blocked, load=worker.load))
        timer = loop.call_later(self._timing.hold, worker.wake)
        try:
            await worker.poll
            return self._orders(worker, (poll.node, poll.pid), asked_at)
        finally:
            timer.cancel()
            worker.poll = None
            self._offer(worker.lane)

    def report(self, report: Report) -> None:
        if (worker := self._workers.get(report.worker)) is None:
            return
        for outcome in report.abandoned:
            # The report of its end may have overtaken this one.
            if (job := worker.jobs.get(outcome.run_id)) is not None:
                job.abandon(outcome, report.unanswered.get(outcome.run_id, 0))
        finished: Counter[str] = Counter()
        for outcome in report.outcomes:
            job = worker.jobs.pop(outcome.run_id)
            job.finish(outcome, report.unanswered.get(outcome.run_id, 0))
            finished[job.controller] += 1
        for run_id in report.given_back:
            job = worker.jobs.pop(run_id)
            job.place = None
            job.finish(Outcome(run_id, "cancelled"))
        worker.held = Counter(job.controller for job in worker.jobs.values())
        worker.waiting = worker.held & (worker.held if report.idle else worker.waiting - finished)
        worker.blocked, worker.load = report.blocked and bool(worker.jobs), report.load
        worker.notice = worker.notice or report.notice
        worker.closing |= report.closing or report.notice is not None
        if finished:
            worker.active_at = self._clock()
        if isinstance(lane := worker.lane, SharedLane):
            self._policy.record(dict(report.cpu), finished)
            if report.blocker is not None:
                # The blocker keeps this worker, and the other controllers get a new one.
                worker.lane = self._policy.isolate(report.blocker, killed=False)
                lane.workers.remove(worker)
                worker.lane.workers.append(worker)
        self._offer(worker.lane)

    def tick(self) -> None:
        now, avoided, term = self._clock(), self._nodes.avoided, self._owner.authority.term
        for worker in list(self._workers.values()):
            silence = now - worker.heard_at
            if silence > 3 * self._timing.hold:
                self._nodes.suspect()
            if worker.pid is not None:
                worker.closing |= self._nodes.is_draining(worker.node)
                if silence > self._timing.silence + self._timing.hold:
                    self._lose(worker, f"was silent for {silence:.0f}s")
                elif worker.term != term:
                    worker.wake()
            elif silence > _START_WITHIN or self._is_misplaced(worker, avoided):
                self._lose(worker, "did not start")
            elif worker.lane.is_spent(worker):
                self._lose(worker, "is no longer needed")
        self._avoided = avoided
        for lane in self._policy.lanes:
            if lane.is_in_use:
                self._offer(lane)

    def _is_misplaced(self, worker: WorkerState, avoided: list[str]) -> bool:
        if worker.node is None:
            return avoided != self._avoided
        return worker.node in avoided or worker.node not in self._nodes.all

    def _offer(self, lane: Lane) -> None:
        """Wake the workers that can take what waits, and start more if they cannot."""
        for job in lane.take_unschedulable() if isinstance(lane, ExclusiveLane) else ():
            error = f"unschedulable: no Ray node has {describe(job.shape)}"
            job.finish(Outcome(job.run.id, "unschedulable", UNSCHEDULABLE_RETRY, error))
        for worker in (*lane.takers(), *filter(lane.is_spent, lane.workers)):
            worker.wake()
        for shape, pooled in lane.wanted():
            if self._clock() >= self._retry_at:
                self._launch(lane, shape, pooled)
        self._owner.changed()

    def _orders(self, worker: WorkerState, place: tuple[str, int], asked_at: float) -> Orders:
        if worker.id not in self._workers:
            return Orders(None, end=True)
        grant = self._owner.authority.grant(asked_at, self._timing.grant)
        jobs = [] if grant is None else worker.lane.hand_over(worker)
        for job in jobs:
            job.place, worker.jobs[job.run.id], worker.active_at = place, job, self._clock()
            worker.held[job.controller] += 1
        if worker.lane.is_spent(worker):
            self._forget(worker)
            return Orders(None, end=True)
        worker.term = None if grant is None else grant.term
        if grant is not None:
            worker.granted_until = max(worker.granted_until, asked_at + grant.seconds)
        groups = itertools.groupby(jobs, lambda job: (job.controller, job.term))
        batches = tuple(Batch(*key, tuple(job.run for job in group)) for key, group in groups)
        cancels, worker.cancels = tuple(worker.cancels), []
        return Orders(grant, batches, cancels)

    def _launch(self, lane: Lane, shape: Shape, pooled: bool) -> None:
        now, load = self._clock(), Counter(worker.node for worker in self._workers.values())
        node = None if shape else self._nodes.emptiest(load)
        worker = WorkerState(next(self._ids), lane, shape, pooled, node, now, now)
        self._workers[worker.id] = worker
        lane.workers.append(worker)
        self._avoided = self._nodes.avoided
        ended = functools.partial(self._ended, worker)
        try:
            worker.dismiss = self._launcher.launch(worker, self._avoided, ended)
        except Exception as error:
            ended(Ending(f"Ray refused it: {error}"))

    def _ended(self, worker: WorkerState, ending: Ending) -> None:
        if worker.id not in self._workers:
            return
        if worker.pid is None:
            self._failed_starts += 1
            self._retry_at = self._clock() + backoff(self._failed_starts, 0.2, 10)
            # Where Ray chose the node, only the worker's own error names it.
            for node in self._nodes.all:
                if node == worker.node or node in ending.how:
                    self._nodes.quarantine(node)
            if (problem := f"a worker could not start: {ending.how}") != self.problem:
                log.error("%s", problem, extra={"controller": worker.lane.controller})
            self.problem = problem
        self._lose(worker, f"died: {ending.how}", ending)

    def _lose(self, worker: WorkerState, how: str, ending: Ending | None = None) -> None:
        self._forget(worker)
        worker.wake()
        worker.dismiss()
        notice, controllers = worker.notice, list(worker.held)
        blamed = {one.run_id: one for one in notice.culprits} if notice else {}
        node_lost = worker.node in self._nodes.unreachable or bool(ending and ending.node_died)
        suspect = not blamed and not node_lost
        error = f"its worker {how}" if suspect and len(worker.jobs) == 1 else ""
        if worker.jobs and not error:
            how = f"ended itself, since {notice.reason}" if notice else how
            others, where = len(worker.jobs.keys() - blamed), {"controller": ",".join(controllers)}
            log.warning("a worker %s; %d other runs start again", how, others, extra=where)
        # A known killer runs alone, and its retries must not keep its controller isolated.
        is_new = any(job.crashes <= 2 and not job.shape for job in worker.jobs.values())
        if suspect and len(controllers) == 1 and is_new:
            self._policy.isolate(controllers[0], killed=True)
        hold = self._hold(worker, ending)
        for run_id, job in worker.jobs.items():
            guess = Outcome(run_id, "crashed", error=error, suspect=suspect)
            job.finish(blamed.get(run_id, guess), hold)
        self._offer(worker.lane)

    def _hold(self, worker: WorkerState, ending: Ending | None) -> float:
        """A Ray error does not prove that a worker stopped, or that no write of its is on its way.

        Its own exit notice does, or the end of the time that it was given.
        """
        if ending is not None and worker.notice is not None:
            return worker.notice.unanswered
        return max(0, worker.granted_until + self._timing.write_margin - self._clock())

    def _forget(self, worker: WorkerState) -> None:
        del self._workers[worker.id]
        worker.lane.workers.remove(worker)
