"""One controller at work: turns its due keys into runs, and their outcomes into what comes next."""

import asyncio
import itertools
import logging
import math
from collections.abc import Collection
from typing import Any, Protocol

from rayconcile.api.components import Key, LeaderAwareConsumer, Reconciler, Wiring
from rayconcile.api.plan import ControllerSpec, Plan, Selector
from rayconcile.api.results import Requeue
from rayconcile.children.copies import ChildWatch, children_of
from rayconcile.controller.fights import Fights
from rayconcile.controller.history import MOST_BYTES, History, PastRun
from rayconcile.controller.locks import Locks
from rayconcile.controller.shards import OwnedShards
from rayconcile.errors import TerminalError
from rayconcile.execute.exclusive import HELD_UP_AFTER
from rayconcile.execute.state import Executor, Job, Owner
from rayconcile.kube.kinds import Kind, Object
from rayconcile.leader.grant import Term
from rayconcile.model.quantities import Shape, shape_of
from rayconcile.observe import tracing
from rayconcile.observe.logs import authors_traceback
from rayconcile.observe.snapshot import Counters
from rayconcile.queue.backoff import backoff
from rayconcile.queue.defaults import default_components
from rayconcile.reconcile.run import Outcome, Purpose, Run
from rayconcile.reconcile.ticket import DEPOSED
from rayconcile.watch.causes import OtherObject, add_cause, in_words
from rayconcile.watch.feed import Feed
from rayconcile.watch.informer import Informer
from rayconcile.watch.passes import Passes
from rayconcile.watch.selection import installation_of
from rayconcile.watch.slices import Slicer
from rayconcile.watch.store import Record
from rayconcile.watch.subscription import ATTACH, MINOR, RESYNC, Member, Progress, Subscription
from rayconcile.watch.written import RecentWrites

_ABANDONED = (
    "its run outlasted cancel_grace and is abandoned ({}); it can no longer write, and this "
    "replica does not run the object again until it ends; call ctx.check() in long loops"
)
_ENDED = ("done", "requeue", "waiting", "terminal", "error")
"""The verdicts of a run whose handler came to its end."""
_PROMPT_MINOR_RUNS, _LONGEST_DAMPING = 5, 15.0
TIMERS = frozenset((RESYNC, "retry", "requeue", "it is waiting"))
"""Each is the cause of a run only if nothing else is."""
_ids = itertools.count(1)
_RANKS = {RESYNC: -2, ATTACH: -1}
"""These may end with no handler called, so any other reason for a run replaces them."""
log = logging.getLogger("rayconcile")


class Host(Owner, Protocol):
    """The consumer, as its controllers see it."""

    plan: Plan
    lease_namespace: str
    locks: Locks
    slicer: Slicer
    shards: OwnedShards | None
    recent_writes: RecentWrites
    runs_all: bool

    def open_term(self) -> Term | None:
        """The term in which a run may start now, if one may."""


class Controller(Reconciler):
    """It is the subscription's outlet, the wiring's other side, and the default reconciler."""

    def __init__(
        self,
        host: Host,
        spec: ControllerSpec,
        primary: Informer,
        selector: Selector | None,
        executor: Executor,
    ) -> None:
        settings, clock = host.plan.settings, host.clock
        self.plan, self.spec, self.primary, self.executor = host.plan, spec, primary, executor
        self.informers = [primary]
        """Every watch that must be synced before a run, or a change could be missed."""
        self.children: dict[Kind, ChildWatch] = {}
        """One for each kind in `owns`."""
        memory = 2 * host.timing.silence + settings.retry_period
        by_namespace = settings.namespace_selector is not None
        self.installation = installation_of(host.plan, spec, host.lease_namespace)
        self.subscription = Subscription(
            spec, primary.feed, selector, self, memory, clock, by_namespace, self.installation
        )
        self.passes = Passes(self.subscription, host.slicer)
        self.counters = Counters()
        self.history = History(MOST_BYTES // len(host.plan.controllers))
        self.fights = Fights(clock)
        self.jobs: dict[Key, Job] = {}
        self.abandoned: dict[Key, Job] = {}
        defaults: dict[type, Any] = {
            **default_components(settings),
            Reconciler: lambda wiring: self,
        }
        facts = (spec.kind, spec.name, spec.concurrency, settings)
        self.wiring = Wiring(*facts, self, host.plan.registrations, defaults, clock)
        self._host, self._clock = host, clock
        self._cleanups: set[str] = set()
        """Queued objects that need no resources, and must not wait behind those that do."""

    @property
    def feed(self) -> Feed:
        return self.primary.feed

    def lookup(self, key: Key) -> Object | None:
        return self.feed.lookup(key)

    async def list_and_watch(self) -> None:
        await self.primary.run()

    def enqueue(self, member: Member, reason: str, backlog: bool, after: float = 0) -> bool:
        if reason == MINOR:
            after = self._damping(member.progress)
        elif isinstance(reason, OtherObject):
            after = self.fights.delay(member.key.uid, reason.object)
        if not self.wiring.queue.enqueue(member.key, after, backlog):
            return False
        self._expect(member.progress, reason, after)
        if self.spec.resources is not None:
            record = self.subscription.current(member)
            if record is None or record.terminating or member.departed:
                self._cleanups.add(member.key.uid)
                self._host.changed()
        return True

    def enqueue_all(self) -> None:
        self.passes.wake(self.subscription.members, "a new term", backlog=True)

    def enqueue_named(self, name: str, namespace: str | None) -> bool:
        store = self.feed.store
        near = store.get(namespace, name) or store.get("", name) if namespace else None
        records = store.named(name) if namespace is None else [near] if near else []
        keys = [record.key for record in records if self.owns(record.key)]
        woken = [self.subscription.wake(key.uid, "asked for") for key in keys]
        return any(woken)

    def owns(self, key: Key) -> bool:
        return self._host.shards is None or self._host.shards.term_of(key) is not None

    def supersede(self, key: Key, *, deleted: bool) -> None:
        job = self.jobs.get(key)
        if job is None or job.run.purpose != "reconcile":
            return
        if deleted:
            self.executor.cancel(job, "its object was deleted or left the selector")
        elif self.spec.cancel_on_change or job.place is None:
            self.executor.cancel(job, "its object changed")

    def cancel(
        self, reason: str, *, started_too: bool = True, terms: Collection[Term] | None = None
    ) -> None:
        for job in list(self.jobs.values()):
            if (started_too or job.place is None) and (terms is None or job.term in terms):
                self.executor.cancel(job, reason)

    def start_pass(self, leaderless: float = 0) -> None:
        steps = self.subscription.start_term(leaderless)
        if self._host.runs_all:
            self.passes.start(steps)

    def resume(self, leaderless: float) -> None:
        if isinstance(consumer := self.wiring.consumer, LeaderAwareConsumer):
            consumer.on_leadership_gained()
        # Clearing dropped every timer, and nobody knows what the last leader left undone.
        self.start_pass(leaderless)

    def suspend(self) -> None:
        self.subscription.end_term()
        self.passes.cancel()
        # The fence does not rest on a consumer's good conduct.
        self.cancel(DEPOSED)
        self._cleanups.clear()
        if isinstance(consumer := self.wiring.consumer, LeaderAwareConsumer):
            consumer.on_leadership_lost()

    def may_run(self) -> bool:
        synced = all(informer.feed.synced for informer in self.informers)
        return synced and not self.lacking() and self._host.open_term() is not None

    def lacking(self) -> list[Kind]:
        """The kinds that it needs and the cluster lacks, where a sibling can do without them."""
        unserved = (one.feed.query.kind for one in self.informers if one.unserved)
        return [kind for kind in unserved if kind not in self.spec.optional]

    async def room(self) -> int:
        def room() -> int:
            return max(self.executor.room(self.spec.name), len(self._cleanups))

        await self._host.changed.until(lambda: self.may_run() and room() > 0)
        return room()

    async def reconcile(self, key: Key) -> Requeue | None:
        while (term := self._host.open_term()) is None or not self.may_run():
            await self._host.changed.until(self.may_run)
        self._cleanups.discard(key.uid)
        if (member := self.subscription.find(key.uid)) is None:
            return None
        if self._host.shards is not None and (term := self._host.shards.term_of(key)) is None:
            self.subscription.departed.pop(key.uid, None)
            return None
        progress = member.progress
        if key.uid in self._host.locks:
            self._host.locks.when_free(
                key.uid, self.spec.name, lambda: self.enqueue(member, progress.reason, False)
            )
            return None
        due, progress.due = progress.due, None
        try:
            job = self._job(member, term, due)
        except Exception as error:
            text = f"its run could not be prepared: {error}"
            self._complain(key, text, trace=authors_traceback(error))
            return self._retry(progress, Outcome(0, "error", error=text), 0)
        if job is None:
            progress.causes = None
            return None
        if self.executor.is_full(job):
            # Longer for many objects, each of which costs a little every time that it comes round.
            pause = HELD_UP_AFTER * max(1, len(self.subscription.members) / 1000)
            return self._again(progress, progress.reason, pause)
        self._start(member, job, due)
        try:
            await asyncio.shield(job.outcome)
        except asyncio.CancelledError:
            self.executor.cancel(job, "its consumer cancelled it")
            raise
        return self._next(member, job) if self._is_current(member, progress) else None

    run = reconcile

    def _is_current(self, member: Member, progress: Progress) -> bool:
        """A result counts only in the term that started its run."""
        subscription = self.subscription
        found = subscription.active and subscription.find(member.key.uid) is member
        return found and member.progress is progress

    def _job(self, member: Member, term: Term, due: float | None) -> Job | None:
        if (record := self.subscription.runnable(member)) is None:
            return None
        progress = member.progress
        purpose: Purpose = "depart" if member.departed else "reconcile"
        if record.terminating and not member.departed:
            if not self.spec.own_finalizers(record.unpack()):
                return None
            purpose = "finalize"
        reattach = self.subscription.lacks_finalizer(member, record)
        if purpose == "reconcile" and progress.reason == ATTACH:
            purpose = "attach"
        event = progress.event if purpose == "reconcile" else "deleted"
        causes, fights = self._causes(member), self.fights.of(member.key.uid)
        run = Run(
            next(_ids),
            purpose,
            record.body,
            event,
            progress.failures + 1,
            member.is_unsure,
            self._host.recent_writes.of(member.key.uid),
            children_of(member.key.uid, self.children),
            self.installation,
            reattach,
            member.was_held if member.departed is None else member.departed.own,
            progress.fingerprints,
            member.departed is not None and member.departed.unfinalized,
            frozenset(one.feed.query.kind for one in self.informers if one.unserved),
            tuple(str(one) for one in fights if not one.announced) if fights else (),
            tracing.queued(causes, self._clock() - due if due else 0) if tracing.is_on() else None,
        )
        shape = self._shape(record) if purpose == "reconcile" else ()
        return Job(self.spec.name, run, term, shape, progress.crashes, self._clock(), causes=causes)

    def _causes(self, member: Member) -> tuple[str, ...]:
        causes = member.progress.causes
        if causes is None:
            return (member.progress.reason,)
        if not any(causes.values()):
            return tuple(causes)
        return in_words(causes, self.history.marks(member.key.uid))

    def _shape(self, record: Record) -> Shape:
        resources = self.spec.resources
        if callable(resources):
            try:
                view = self.spec.view(record.unpack())
            except TerminalError:
                # The run will find the object invalid too, and say so in an Event.
                return ()
            resources = resources(view)
        return shape_of(resources) if resources else ()

    def _start(self, member: Member, job: Job, due: float | None) -> None:
        self.subscription.begin(member)
        self._host.locks.acquire(member.key.uid, job.term.shard)
        self.jobs[member.key], member.progress.ran_for = job, member.progress.reason
        member.progress.causes = None
        if member.progress.reason == MINOR:
            member.progress.minor_runs += 1
            member.progress.minor_at = job.since
        if due is not None:
            self.counters.queue_seconds.add(max(0, job.since - due))
        # A callback, since the caller may be cancelled long before the run has stopped.
        job.outcome.add_done_callback(lambda _: self._settle(member, job))
        self.executor.submit(job)

    def _settle(self, member: Member, job: Job) -> None:
        outcome, counters, key = job.outcome.result(), self.counters, member.key
        progress, started = member.progress, job.place is not None
        del self.jobs[key]
        if job.abandoned is not None:
            self.abandoned[key] = job
            job.abandoned.add_done_callback(lambda _: self.abandoned.pop(key))
            self._complain(key, _ABANDONED.format(outcome.error or job.cancelled or DEPOSED))
        if started:
            self._remember(key, job, outcome)
        if started or outcome.error not in ("", progress.error):
            counters.results[outcome.verdict] = counters.results.get(outcome.verdict, 0) + 1
        if outcome.writes:
            self._host.recent_writes.keep(key.uid, outcome.writes)
        counters.timeouts += outcome.timed_out
        counters.refused_writes += outcome.refused_writes
        if outcome.suspect:
            progress.crashes += 2 if outcome.error else 1
        elif outcome.verdict != "cancelled":
            progress.crashes = 0
        unreported = outcome.verdict in ("crashed", "cancelled", "error") or job.hold > 0
        if job.run.purpose != "attach" and outcome.verdict in _ENDED:
            if outcome.waits_for not in ("", progress.waits_for):
                where = {"controller": self.spec.name, "object": str(key)}
                log.info("waiting: %s", outcome.waits_for, extra=where)
            progress.waits_for = outcome.waits_for
        try:
            unsure = unreported if started else member.is_unsure
            self.subscription.end(member, outcome.written, outcome.echoes, unsure)
        finally:
            self._host.locks.release(key.uid, job.hold, job.abandoned)

    def _remember(self, key: Key, job: Job, outcome: Outcome) -> None:
        now, message = self._clock(), outcome.error or outcome.waits_for or job.cancelled or ""
        self.counters.run_seconds.add(seconds := now - job.since)
        did = (outcome.changes, outcome.own_fields)
        self.history.add(key.uid, PastRun(now, seconds, job.causes, outcome.verdict, message, *did))
        if job.run.fights and outcome.verdict in _ENDED:
            for streak in self.fights.of(key.uid):
                streak.announced |= str(streak) in job.run.fights
        if outcome.changes:
            self.fights.note(key.uid, outcome.changes)

    def _next(self, member: Member, job: Job) -> Requeue | None:
        outcome, purpose, progress = job.outcome.result(), job.run.purpose, member.progress
        verdict = outcome.verdict
        if purpose == "reconcile" and verdict in _ENDED:
            progress.fingerprints = outcome.fingerprints or progress.fingerprints
            progress.held_back = outcome.held_back
        if verdict == "cancelled" or (verdict == "crashed" and not outcome.error):
            progress.causes = dict.fromkeys(job.causes, ()) | (progress.causes or {})
            return self._again(progress, progress.ran_for, job.hold)
        if verdict == "crashed" or (verdict == "unschedulable" and progress.error != outcome.error):
            self._complain(member.key, outcome.error)
        if verdict in ("error", "crashed"):
            # Each attempt that kills a worker costs a new process, so those back off faster.
            least = job.hold if verdict == "crashed" else 0
            return self._retry(progress, outcome, least, ATTACH if purpose == "attach" else "retry")
        # An attach mends no terminal error.
        if purpose != "attach" or progress.failures:
            progress.error = outcome.error
        if verdict == "unschedulable":
            return self._again(progress, progress.ran_for, outcome.after)
        progress.failures = 0
        if purpose == "reconcile":
            progress.event = "modified"
        if verdict == "requeue":
            return self._again(progress, "requeue", outcome.after)
        if verdict == "waiting":
            after = min(outcome.after, self.spec.resync or math.inf)
            reason = "it is waiting" if after == outcome.after else RESYNC
            return None if math.isinf(after) else self._again(progress, reason, after)
        if purpose == "depart":
            self.subscription.forget(member)
        elif purpose != "finalize" and not progress.error and self.spec.resync is not None:
            self.enqueue(member, RESYNC, True, self.spec.resync)
        return None

    def _damping(self, progress: Progress) -> float:
        """Two waiting controllers that each write a new status would wake each other for ever."""
        if self._clock() - progress.minor_at > 2 * _LONGEST_DAMPING:
            progress.minor_runs = 0
        excess = progress.minor_runs - _PROMPT_MINOR_RUNS
        return backoff(excess, 0.5, _LONGEST_DAMPING) if excess > 0 else 0

    def _retry(
        self, progress: Progress, outcome: Outcome, least: float, reason: str = "retry"
    ) -> Requeue:
        settings = self._host.plan.settings
        progress.error, progress.failures = outcome.error, progress.failures + 1
        self.counters.retries += 1
        delay = backoff(progress.failures, max(least, settings.backoff_base), settings.backoff_max)
        return self._again(progress, reason, delay + outcome.after + least)

    def _again(self, progress: Progress, reason: str, after: float) -> Requeue:
        self._expect(progress, reason, after)
        return Requeue(after)

    def _expect(self, progress: Progress, reason: str, after: float) -> None:
        """Mirror the queue, in which the earliest due time wins."""
        self.counters.adds += 1
        due = self._clock() + after
        if reason not in TIMERS:
            progress.causes = causes = progress.causes or {}
            add_cause(causes, reason)
            reason = str(reason)
        if progress.due is None:
            progress.due, progress.reason = due, reason
            return
        if (_RANKS.get(reason, 0), progress.due) > (_RANKS.get(progress.reason, 0), due):
            progress.reason = reason
        progress.due = min(due, progress.due)

    def _complain(self, key: Key, text: str, trace: str = "") -> None:
        where = {"controller": self.spec.name, "object": str(key), "trace": trace}
        log.error("%s", text, extra=where)
