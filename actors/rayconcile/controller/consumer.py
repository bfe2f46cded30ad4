"""All that a consumer actor does for its kinds: share watches, and follow the leader."""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol

from rayconcile.api.components import ListWatcher
from rayconcile.api.plan import ControllerSpec, Plan
from rayconcile.api.tracking import RayWork
from rayconcile.api.watch import Watch
from rayconcile.children.copies import ChildWatch, Copies, Place, copies_at
from rayconcile.clock import Clock, now
from rayconcile.controller.controller import Controller
from rayconcile.controller.heap import Heap
from rayconcile.controller.locks import Locks
from rayconcile.controller.shards import OwnedShards
from rayconcile.controller.snapshots import explain, kind_snapshots
from rayconcile.controller.strays import find_handed_over, find_strays
from rayconcile.execute.inline import InlineExecutor
from rayconcile.execute.lifespans import OpenLifespans
from rayconcile.execute.runners import Runners
from rayconcile.execute.signal import Signal
from rayconcile.execute.state import Executor
from rayconcile.kube.client import Client
from rayconcile.kube.kinds import Kind
from rayconcile.leader.grant import Authority, Term, Timing
from rayconcile.leader.issuer import Follower, Health, LeaderState
from rayconcile.leader.shard_table import Layout
from rayconcile.observe import tracing
from rayconcile.observe.logs import authors_traceback
from rayconcile.observe.snapshot import KindSnapshot, ObjectSnapshot, WorkSnapshot
from rayconcile.queue.backoff import backoff
from rayconcile.reconcile.ticket import DEPOSED
from rayconcile.watch.cache import CacheRead, is_shown, read_cache
from rayconcile.watch.feed import Feed, Query
from rayconcile.watch.index import Index
from rayconcile.watch.informer import Informer
from rayconcile.watch.namespaces import Namespaces
from rayconcile.watch.secondary import SecondaryRoute
from rayconcile.watch.slices import Slicer
from rayconcile.watch.strategy import owned_query, primary_feeds, watch_query
from rayconcile.watch.written import RecentWrites, Written

_TICK = 0.1
"""How often deadlines are checked."""
_MOVING = "its shard is moving to another replica"
log = logging.getLogger("rayconcile")


def consumer_kinds(plan: Plan) -> list[list[Kind]]:
    """The kinds of each consumer. An inline handler can take its actor down, so it shares none."""
    if plan.settings.runtime == "local":
        return [plan.kinds]
    inline = {spec.kind for spec in plan.controllers if spec.executor == "inline"}
    shared, count = [kind for kind in plan.kinds if kind not in inline], plan.settings.consumers
    shares = [shared[index::count] for index in range(min(count, len(shared)))]
    return shares + [[kind] for kind in plan.kinds if kind in inline]


def describe_kinds(kinds: Sequence[Kind]) -> str:
    return f"{kinds[0]} and {len(kinds) - 1} more" if kinds[1:] else str(kinds[0])


class Leader(Protocol):
    async def call(self, method: str, *arguments: Any) -> Any: ...


class Consumer:
    """Build it, give `wire` the executor for runs that are not inline, then `run` it."""

    runs_all = True
    """Whether a term begins with a run of every object. A plan for a few of them does not."""
    _executors: list[Executor]

    def __init__(
        self,
        plan: Plan,
        index: int,
        incarnation: int,
        client: Client,
        node: str,
        clock: Clock = now,
    ) -> None:
        self.plan, self.incarnation, self.clock = plan, incarnation, clock
        self.kinds = consumer_kinds(plan)[index]
        self.lease_namespace = plan.lease_namespace(client.credentials.namespace)
        self.specs: Sequence[ControllerSpec] = [s for s in plan.controllers if s.kind in self.kinds]
        self.timing, self.authority = Timing.of(plan.settings), Authority(clock)
        self.changed, self.slicer = Signal(), Slicer(clock)
        layout = Layout.of(plan.settings)
        self.shards = None if layout is None else OwnedShards(layout)
        self.locks = Locks(self.changed)
        self.term: Term | None = None
        self.lapsed_grants = 0
        self.controllers: dict[str, Controller] = {}
        self.informers: list[Informer] = []
        self.problems: dict[str, tuple[str, float]] = {}
        settings = plan.settings
        shown = functools.partial(is_shown, informers=self.informers)
        self.recent_writes = RecentWrites(shown, 3 * settings.watch_timeout, clock)
        several = settings.namespaces or settings.namespace_selector is not None
        self._namespaces = Namespaces(client, settings, self.slicer, clock) if several else None
        self._index, self._client, self._node = index, client, node
        self._self_elected = plan.settings.leader_election == "custom"
        self._secondaries: dict[Query, Informer] = {}
        self._child_watches: dict[Kind, ChildWatch] = {}
        self._clients = [client]
        self._leader: Leader | None = None
        self._served: Term | None = None
        self._draining = False
        self._lifespans = OpenLifespans(clock)
        self.sweeps: list[asyncio.Task[None]] = []
        self._duties: list[Callable[[], Coroutine[Any, Any, None]]] = []

    def wire(self, workers: Executor, ray_work: RayWork | None = None) -> None:
        inline = workers
        if self._namespaces is not None:
            self._duties.append(self._namespaces.run)
        if self.plan.settings.runtime == "ray" and any(s.executor == "inline" for s in self.specs):
            self._clients.append(client := Client(self._client.credentials))
            runners = Runners(self.plan, client, asyncio.get_running_loop(), ray_work)
            runners.ask = lambda method, *arguments: getattr(self, method)(*arguments)
            inline = InlineExecutor(self, runners, self._node)
        self._executors = [workers] if inline is workers else [workers, inline]
        for kind in self.kinds:
            specs, primaries = [spec for spec in self.specs if spec.kind == kind], {}
            feeds = primary_feeds(specs, self.plan.settings, self.slicer)
            for spec, (feed, selector) in zip(specs, feeds, strict=True):
                if first := feed not in primaries:
                    primaries[feed] = self._informer(feed)
                executor = inline if spec.executor == "inline" else workers
                self._add(Controller(self, spec, primaries[feed], selector, executor), first)
        if self.shards is not None:
            self._cut_stores(self.shards)

    def open_term(self) -> Term | None:
        return self.term if not self._draining and self.authority.term == self.term else None

    async def run(self) -> None:
        heap = Heap()
        try:
            async with asyncio.TaskGroup() as group:
                for duty in (*self._duties, self._poll_leader):
                    group.create_task(duty())
                while True:
                    if self.term is not None and self.authority.term is None:
                        self._obey(0)
                    self._tick()
                    self.recent_writes.sweep()
                    heap.note(self._objects_held())
                    await asyncio.sleep(min(_TICK, self.authority.left() or _TICK))
        finally:
            for client in self._clients:
                await client.close()

    async def follow(self, leader: Leader) -> None:
        """The driver may replace the leader actor at any time."""
        self._leader = leader
        self.changed()

    async def ping(self, hold: float) -> None:
        await asyncio.sleep(hold)

    async def drain(self, timeout: float) -> bool:
        """Start nothing more, let runs finish, then cancel them. Says whether none can write."""
        self._draining = True
        for patience, started_too in (
            (timeout, False),
            (self.plan.settings.cancel_grace + 2, True),
        ):
            for controller in self.controllers.values():
                controller.cancel("the operator is stopping", started_too=started_too)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.changed.until(lambda: not self.locks), patience)
        # Until it has had a grant, a predecessor's workers may still be writing.
        return not self.locks and self._served is not None

    async def read_cache(self, controller: str, read: CacheRead) -> list[bytes]:
        """From the watches of that controller's kind, whichever others share this consumer."""
        kind = self.controllers[controller].spec.kind
        kin = (one for one in self.controllers.values() if one.spec.kind == kind)
        informers = list(dict.fromkeys(each for one in kin for each in one.informers))
        return await read_cache(read, informers)

    async def read_children(self, asked: Mapping[Place, Sequence[Written]]) -> Copies:
        return copies_at(asked, self._child_watches)

    async def enqueue(self, controller: str, name: str, namespace: str | None = None) -> bool:
        return not self._draining and self.controllers[controller].enqueue_named(name, namespace)

    async def report_work(self, controller: str, run_id: int, work: WorkSnapshot) -> None:
        for job in self.controllers[controller].jobs.values():
            if job.run.id == run_id:
                job.work = work

    async def set_problem(self, source: str, problem: str | None) -> None:
        self.problems.pop(source, None)
        if problem is not None:
            self.problems[source] = (problem, self.clock())

    async def keep_lifespan(self, process: str, is_open: bool) -> bool:
        return self._lifespans.hear(process, is_open)

    async def close_lifespans(self) -> None:
        await self._lifespans.close()
        if tracing.is_on():
            await asyncio.to_thread(tracing.flush)

    async def admit(self) -> None:
        if self._leader is not None:
            await self._leader.call("admit")

    async def snapshot(self) -> list[KindSnapshot]:
        return await kind_snapshots(self)

    async def explain(self, namespace: str | None, name: str) -> list[ObjectSnapshot]:
        return explain(self, namespace, name)

    def _cut_stores(self, shards: OwnedShards) -> None:
        """Primaries and children are stored by shard. Other watches are whole on every replica."""
        settings = self.plan.settings
        whole = {watch_query(watch, settings) for spec in self.specs for watch in spec.watches}
        shards.primaries += dict.fromkeys(one.primary for one in self.controllers.values())
        shards.children += (one for query, one in self._secondaries.items() if query not in whole)
        for informer in shards.primaries:
            # An author's watcher, synced from the start, cannot be asked for its objects again.
            informer.feed.admits = None if informer.feed.synced else shards.admits_primary
        for informer in shards.children:
            informer.feed.admits = shards.admits_child
        self._duties.append(functools.partial(shards.run, self._on_shards_gained))

    def _on_shards_gained(self) -> None:
        for controller in self.controllers.values():
            if controller.feed.admits is None and controller.subscription.active:
                controller.start_pass()
        self._find_strays()

    def _informer(self, feed: Feed) -> Informer:
        timeout = self.plan.settings.watch_timeout
        informer = Informer(self._client, feed, self._namespaces, timeout, self.changed, self.clock)
        for index in self.plan.indexes:
            if index.kind == feed.query.kind:
                informer.indexes.declared[index.name] = Index(feed, index.values_of)
                informer.fetch_bodies()
        self.informers.append(informer)
        return informer

    def _add(self, controller: Controller, runs_watcher: bool) -> None:
        spec, settings, wiring = controller.spec, self.plan.settings, controller.wiring
        self.controllers[spec.name] = controller
        for kind in spec.owns:
            self._route(controller, owned_query(kind, settings), None)
            if kind not in self._child_watches:
                self._child_watches[kind] = ChildWatch(controller.informers[-1], self.kinds)
            controller.children[kind] = self._child_watches[kind]
        for watch in spec.watches:
            self._route(controller, watch_query(watch, settings), watch)
        duties: list[tuple[str, Callable[[], Awaitable[None]]]] = []
        if runs_watcher:
            duties.append((f"the watcher of {spec.name}", wiring.watcher.run))
            # A watcher of the author's own decides when it starts, and may never list.
            controller.feed.synced = not isinstance(wiring.watcher, ListWatcher)
        duties.append((f"the consumer of {spec.name}", wiring.consumer.run))
        for source in spec.sources:
            run = functools.partial(source, functools.partial(self.enqueue, spec.name))
            duties.append((f"a source of {spec.name}", run))
        self._duties += [functools.partial(_persist, *duty) for duty in duties]
        self._duties.append(functools.partial(find_handed_over, controller, self._client))
        if self._self_elected:
            controller.start_pass()
        else:
            controller.suspend()

    def _route(self, controller: Controller, query: Query, watch: Watch | None) -> None:
        if query not in self._secondaries:
            self._secondaries[query] = self._informer(Feed(query, self.slicer, bodies=False))
            self._duties.append(self._secondaries[query].run)
        informer = self._secondaries[query]
        informer.feed.optional |= query.kind in controller.spec.optional
        informer.on_served.append(controller.passes.broadcast)
        if watch is not None and watch.map is not None:
            informer.fetch_bodies()
        route = SecondaryRoute(controller.spec, watch, controller.subscription, controller.passes)
        informer.feed.listeners.append(route)
        controller.informers.append(informer)

    def _objects_held(self) -> int:
        stored = (max(len(one.feed.store), one.feed.longest_list) for one in self.informers)
        return sum(stored) + sum(len(one.subscription.members) for one in self.controllers.values())

    def _health(self) -> Health:
        if any(informer.cut_off for informer in self.informers):
            return Health.CUT_OFF
        settled = all(one.feed.synced or one.problem for one in self.informers)
        return Health.SETTLED if settled else Health.STARTING

    async def _poll_leader(self) -> None:
        await self.changed.until(lambda: self._leader is not None)
        sequence, failing = -1, False
        while self._leader is not None:
            asked_at = self.clock()
            follower = Follower(
                self._index, self.incarnation, sequence, self._health(), self._busy()
            )
            try:
                async with asyncio.timeout(self.timing.hold + self.timing.grant):
                    state: LeaderState = await self._leader.call("follow", follower)
            except Exception as error:
                # The driver replaces a dead leader. Meanwhile the grant runs out by itself.
                if not failing:
                    cause = str(error) or "no answer in time"
                    log.warning("a consumer cannot reach the leader actor: %s", cause)
                sequence, failing = -1, True
                await asyncio.sleep(_TICK)
                continue
            sequence, failing = state.sequence, False
            self._assign(state.shards)
            self.authority.accept(state.grant, asked_at)
            self._obey(state.leaderless)

    def _busy(self) -> frozenset[int]:
        if self.shards is None:
            return frozenset()
        return frozenset((*self.shards.assigned, *self.locks.shards.values()))

    def _assign(self, shards: Mapping[int, Term]) -> None:
        """Runs of a shard that is moving get `cancel_grace` to finish."""

        def end(started_too: bool) -> None:
            for controller in self.controllers.values():
                controller.cancel(_MOVING, started_too=started_too, terms=ended)

        if self.shards is not None and (ended := set(self.shards.assign(shards))):
            end(False)
            asyncio.get_running_loop().call_later(self.plan.settings.cancel_grace, end, True)

    def _find_strays(self) -> None:
        for sweep in self.sweeps:
            sweep.cancel()
        self.sweeps = [
            asyncio.create_task(find_strays(controller, self._client, self.changed))
            for controller in (self.controllers.values() if self.term and self.runs_all else ())
        ]

    def _obey(self, leaderless: float) -> None:
        """Make every controller's state match the authority held, in one atomic step."""
        term = self.authority.term
        if term == self.term:
            return self.changed()
        if self.term is not None:
            self.lapsed_grants += self.authority.lapsed
            kinds = describe_kinds(self.kinds)
            over = "its shards are" if self.shards else f"term {self.term.number} is"
            log.info("%s is suspended: %s over here", kinds, over)
            for controller in self.controllers.values():
                if self._self_elected:
                    controller.cancel(DEPOSED)
                else:
                    controller.suspend()
        self.term = term
        self._find_strays()
        if term is not None:
            # If this is the same term again, no other leader has run in between.
            leaderless, self._served = math.inf if term == self._served else leaderless, term
            for controller in self.controllers.values():
                if not self._self_elected:
                    controller.resume(leaderless + self.plan.settings.retry_period)
        self._tick()
        self.changed()

    def _tick(self) -> None:
        for executor in self._executors:
            executor.tick()


async def _persist(name: str, duty: Callable[[], Awaitable[None]]) -> None:
    """Run what may be the author's code, again and again if it fails."""
    failures = 0
    while True:
        try:
            return await duty()
        except (Exception, SystemExit) as error:
            failures += 1
            trace = {"trace": authors_traceback(error)}
            log.error("%s failed, and starts again: %r", name, error, extra=trace)
            await asyncio.sleep(backoff(failures, 0.5, 30))
