"""The leader's side of shards: watch the members, seize silent ones, and balance the table."""

import asyncio
import logging
from dataclasses import dataclass, replace

from rayconcile.api.settings import Settings
from rayconcile.clock import Clock
from rayconcile.errors import ApiError, RayconcileError
from rayconcile.kube.client import Client
from rayconcile.kube.kinds import Object
from rayconcile.leader.election import LEASES, RELEASED
from rayconcile.leader.elector import Elector
from rayconcile.leader.grant import Authority, Timing
from rayconcile.leader.lease import Lease, guard_failed, wait_for_news
from rayconcile.leader.member_lease import MEMBER_OF, REPLICA, lease_name, member_in, member_name
from rayconcile.leader.shard_table import SHARDED, VERSION, Layout, Member, Table
from rayconcile.watch.feed import Change, Feed, Query
from rayconcile.watch.reflector import Reflector
from rayconcile.watch.slices import Slicer

log = logging.getLogger("rayconcile")


@dataclass(frozen=True)
class Observation:
    """A member Lease as it was first seen at one version. With no version, it was seen missing."""

    version: str | None
    seize_at: float
    member: Member


class Assigner:
    """A standby watches the leader's member Lease alone, so traffic grows linearly with replicas.

    It thereby knows how long that one has been silent when it comes to lead.
    """

    def __init__(
        self,
        client: Client,
        operator: str,
        namespace: str,
        settings: Settings,
        elector: Elector,
        authority: Authority,
        clock: Clock,
    ) -> None:
        """`authority` is that of the operator's Lease."""
        self.unowned_seconds = 0.0
        self.waiting_for: str | None = None
        """Why it gives out no shards, if a member is the cause."""
        self._client, self._operator, self._namespace = client, operator, namespace
        self._settings, self._timing, self._clock = settings, Timing.of(settings), clock
        self._lease = Lease(client, namespace, operator, self._timing.renew_every * 2)
        self._elector, self._authority = elector, authority
        self._observations: dict[str, Observation] = {}
        self._gone: set[str] = set()
        """Seized members, for as long as the table or the watch still shows them."""
        self._highest = 0
        self._table: Table | None = None
        self._feed: Feed | None = None
        self._watch: asyncio.Task[None] | None = None
        self._news = asyncio.Event()

    def nudge(self) -> None:
        self._news.set()

    async def run(self) -> None:
        try:
            while True:
                self._news.clear()
                leading, pause = self._authority.term is not None, self._timing.renew_every
                if self._follow(leading) and leading:
                    pause = min(pause, await self._lead())
                unowned, since = self._unowned() if leading else 0, self._clock()
                await wait_for_news(self._news, pause)
                self.unowned_seconds += unowned * (self._clock() - since)
        finally:
            if self._watch is not None:
                self._watch.cancel()

    def _follow(self, leading: bool) -> bool:
        """Watch the Leases that matter now, and say whether they have been listed."""
        selector = f"{MEMBER_OF}={self._operator}"
        if not leading:
            self._table, self.waiting_for, holder = None, None, self._elector.election.holder
            if self._elector.holds or SHARDED not in holder:
                return False
            selector += f",{REPLICA}={holder.partition(SHARDED)[2]}"
        if self._feed is None or self._feed.query.label_selector != selector:
            if self._watch is not None:
                self._watch.cancel()
            if not leading:
                self._observations = {}
            self._feed = Feed(Query(LEASES.kind, self._namespace, selector), Slicer(self._clock))
            self._feed.listeners.append(self._on_change)
            self._feed.on_state = self.nudge
            reflector = Reflector(
                self._client, self._feed, self._settings.watch_timeout, self._clock
            )
            self._watch = asyncio.create_task(reflector.run())
        return self._feed.synced

    def _on_change(self, change: Change) -> None:
        self._observe(member_name(change.last.key.name), change.obj, change.new is not None)

    def _observe(self, name: str, lease: Object, exists: bool) -> None:
        before, member, spec = (
            self._observations.get(name),
            member_in(lease),
            lease.get("spec") or {},
        )
        self._highest = max(self._highest, member.highest)
        version = lease["metadata"]["resourceVersion"] if exists else None
        if name in self._gone or (before is not None and before.version == version):
            return
        # One that someone else deleted does not know it yet, and may have just renewed.
        lasts = spec.get("leaseDurationSeconds") or self._settings.lease_duration
        lasts = 0 if RELEASED.items() <= spec.items() else lasts
        member = member if exists else replace(member, leaving=True)
        self._observations[name] = Observation(version, self._clock() + lasts, member)
        if before is None or before.member != member or not lasts:
            self.nudge()

    async def _lead(self) -> float:
        """Take one step, and say how long nothing more can be due."""
        try:
            self._table = table = Table.in_force(await self._lease.read())
            if table is None or table.layout != str(Layout.of(self._settings)):
                # Someone has removed or replaced it. The next holder of the Lease starts another.
                self._elector.resign()
                return self._timing.renew_every
            owners = {entry.owner for entry in table.entries.values()}
            self._gone = {name for name in self._gone if name in owners or self._is_shown(name)}
            for owner in sorted(owners - self._gone - self._observations.keys()):
                await self._look_up(owner)
            for name, observation in list(self._observations.items()):
                if self._clock() >= observation.seize_at:
                    await self._seize(name, observation)
            await self._balance(table)
        except RayconcileError as error:
            if not guard_failed(error):
                log.warning("cannot assign shards: %s", error)
            await asyncio.sleep(self._timing.renew_every / 4)
            return 0
        ends = (observation.seize_at for observation in self._observations.values())
        return min(ends, default=float("inf")) - self._clock()

    def _is_shown(self, name: str) -> bool:
        lease = self._lease_of(name)
        return self._feed is not None and bool(self._feed.store.get(lease.namespace, lease.name))

    async def _look_up(self, name: str) -> None:
        """The watch may be behind, so only the server can say that a Lease is missing."""
        lease = await self._lease_of(name).read()
        self._observe(name, lease or {}, lease is not None)

    async def _seize(self, name: str, observation: Observation) -> None:
        """The delete holds only if the Lease is as it was a Lease duration ago."""
        try:
            if observation.version is not None:
                await self._lease_of(name).delete_if_at(observation.version)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            return await self._look_up(name)
        self._gone.add(name)
        del self._observations[name]

    async def _balance(self, table: Table) -> None:
        members = {name: one.member for name, one in self._observations.items()}
        self._note_awaited(table.awaited(members))
        # Members that have gone may have used terms that no table shows any more.
        members[""] = Member(highest=self._highest)
        if (new := table.balanced(self._settings.shards, members, self._gone)) is None:
            return
        before, after = table.annotations(), new.annotations()
        edits = {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
        if self._authority.term is not None:
            holder, expected = self._elector.identity, {VERSION: before[VERSION]}
            await self._lease.edit_if_held(holder, {}, edits, expected=expected)
            self._table = new

    def _note_awaited(self, names: list[str]) -> None:
        note = None
        if names:
            note = (
                f"no shard is given out until the runs on {', '.join(names)} have ended, since "
                "they began under another shard layout; if a run hangs, stop its replica"
            )
            if note != self.waiting_for:
                log.warning("%s", note)
        self.waiting_for = note

    def _unowned(self) -> int:
        """Shards that no member works: unassigned, on the move, or of an owner that is overdue."""
        if (table := self._table) is None:
            return 0
        overdue = self._clock() + self._settings.lease_duration - 2 * self._timing.renew_every
        return self._settings.shards - sum(
            shard not in table.draining and shard in one.member.held and one.seize_at > overdue
            for shard, entry in table.entries.items()
            if (one := self._observations.get(entry.owner)) is not None
        )

    def _lease_of(self, member: str) -> Lease:
        return replace(self._lease, name=lease_name(self._operator, member))
