"""A replica's side of shards: renew its member Lease, work what the table gives it, give it back.

Its grants come from this renewal, so its shards go on while nobody leads.
"""

import asyncio
import logging
import math
import re
import socket
import uuid
from dataclasses import replace

from rayconcile.api.settings import Settings
from rayconcile.clock import Clock
from rayconcile.errors import ApiError, RayconcileError
from rayconcile.kube.client import Client
from rayconcile.kube.kinds import Object
from rayconcile.leader.election import RELEASED, lease_seconds, timestamp
from rayconcile.leader.fence import shard_token
from rayconcile.leader.fence_check import Fence, FenceError
from rayconcile.leader.grant import Grant, Term, Timing
from rayconcile.leader.issuer import GrantIssuer
from rayconcile.leader.lease import Lease, guard_failed, retry_after, wait_for_news
from rayconcile.leader.member_lease import MEMBER_OF, REPLICA, STATE, as_text, lease_name
from rayconcile.leader.shard_table import EVERY_SHARD, Entry, Layout, Member, Table

log = logging.getLogger("rayconcile")


class Membership:
    def __init__(
        self,
        client: Client,
        operator: str,
        namespace: str,
        replica: str,
        settings: Settings,
        issuer: GrantIssuer,
        clock: Clock,
    ) -> None:
        self.name = ""
        """New for each member Lease. Once that is seized, the name is never used again."""
        self.table: Table | None = None
        self.problem: str | None = None
        self.moves = 0
        self._client, self._operator = client, operator
        self._lease = Lease(client, namespace, operator, settings.renew_deadline / 3)
        self._replica, self._settings, self._issuer, self._clock = replica, settings, issuer, clock
        self._layout, self._timing = str(Layout.of(settings)), Timing.of(settings)
        self._highest = 0
        self._unreleased: set[tuple[int, int]] = set()
        """Each shard, with its term, that a table has given it and it has not given back."""
        self._tables_lost = 0
        self._fence: Fence | None = None
        self._confirmed_at = -math.inf
        self._news = asyncio.Event()

    def nudge(self) -> None:
        self._news.set()

    async def run(self) -> None:
        while True:
            self._news.clear()
            began = self._clock()
            try:
                if self.name and not self._issuer.fit_to_stay():
                    self._leave("a consumer stays unhealthy")
                if not self.name and self._issuer.fit_to_start():
                    await self._join()
                if self.name:
                    await self._renew()
                self.problem = None
            except RayconcileError as error:
                self._complain(error)
                await asyncio.sleep(max(retry_after(error), self._timing.renew_every / 4))
                continue
            await wait_for_news(self._news, began + self._timing.renew_every - self._clock())

    async def release(self) -> None:
        """Let the leader move its shards at once. Call it only when it can write no more."""
        try:
            if self.name:
                await self._own(self.name).edit_if_held(self.name, RELEASED)
        except RayconcileError as error:
            log.warning("the member Lease was not released, and will expire: %s", error)

    async def _join(self) -> None:
        host = re.sub(r"[^a-z0-9]+", "-", socket.gethostname().lower())[:63].strip("-")
        name = f"{host or 'replica'}-{uuid.uuid4().hex[:12]}"
        metadata = {
            "labels": {MEMBER_OF: self._operator, REPLICA: self._replica},
            # With no layout it is given no shards, in case the reply to this is lost.
            "annotations": {STATE: as_text(Member(highest=self._highest))},
        }
        spec = {"holderIdentity": name, "leaseDurationSeconds": lease_seconds(self._settings)}
        await self._own(name).create(metadata, spec | {"renewTime": timestamp()})
        self.name = name

    async def _renew(self) -> None:
        """A grant counts from the read of the table, which comes before the renewal."""
        issuer, read_at, lease = self._issuer, self._clock(), await self._lease.read()
        self.table = table = Table.in_force(lease)
        if table is None or table.layout != self._layout:
            table = Table(self._layout, 0 if table is None else table.version)
            lease = None
            self._stop()
        self._highest = max(self._highest, table.version)
        mine = table.of(self.name)
        if not self._unreleased <= mine.items():
            # Nobody waits for the runs of a lost table, so no later grant may cover them.
            self._tables_lost += 1
            self._stop()
        working = {shard: term for shard, term in mine.items() if shard not in table.draining}
        kept = {s: term for s, term in issuer.shards.items() if working.get(s) == term.number}
        issuer.assign(kept)
        busy = issuer.busy_shards()
        # What it held in an earlier term must have stopped before it holds that shard again.
        gained = {shard: term for shard, term in working.items() if shard not in busy}
        released = frozenset(pair for pair in mine.items() if pair[0] not in {*busy, *working})
        self._unreleased = mine.items() - released
        # A leader of release fa95723 takes these numbers for its own, whatever their layout.
        held = EVERY_SHARD if busy and lease is None else busy | set(gained)
        state = Member(self._layout, issuer.closing, self._highest, held, released)
        try:
            renewal, notes = {"renewTime": timestamp()}, {STATE: as_text(state)}
            await self._own(self.name).edit_if_held(self.name, renewal, notes)
        except ApiError as error:
            if not guard_failed(error):
                raise
            return self._leave("its member Lease was seized or deleted")
        if lease is None:
            return
        if self._settings.fence == "server" and self._fence is None:
            self._fence = await Fence.open(self._client)
        new = {shard: self._term(lease, shard, number) for shard, number in sorted(gained.items())}
        await self._confirm_fence(lease, [*new.values(), *kept.values()], bool(new))
        if new:
            log.info("took %d shards, and now has %d", len(new), len(new) + len(kept))
        self.moves += len(new)
        issuer.assign(kept | new)
        issuer.empower(Grant(self._grant_term, self._settings.renew_deadline), read_at)

    async def _confirm_fence(self, lease: Object, terms: list[Term], changed: bool) -> None:
        """The policy sees a table whole, so if it knows the newest term it knows them all."""
        due = changed or self._clock() - self._confirmed_at > self._settings.lease_duration
        if self._fence is None or not terms or not due:
            return
        token = max(terms, key=lambda term: term.number).token
        try:
            await self._fence.confirm(self._lease.path, lease, None, token)
        except FenceError:
            # The table may have moved on meanwhile. If it has not, there is no fence.
            if Table.in_force(await self._lease.read()) == self.table:
                self._stop()
                raise
            raise ApiError(409, "Conflict", "the shard table changed") from None
        self._confirmed_at = self._clock()

    def _term(self, lease: Object, shard: int, number: int) -> Term:
        token = shard_token(lease, shard, str(Entry(number, self.name)))
        headers = {"User-Agent": f"rayconcile {self._operator} term={number} shard={shard}"}
        fenced = self._fence.headers(token) if self._fence else {}
        return Term(number, token, headers | fenced, shard, self._grant_term)

    def _stop(self) -> None:
        self._issuer.assign({})
        if self._issuer.authority.term is not None:
            self._issuer.empower(None, 0)

    def _leave(self, why: str) -> None:
        log.warning("this replica gives up its shards, since %s", why)
        self._stop()
        self.name = ""
        self.nudge()

    def _own(self, name: str) -> Lease:
        return replace(self._lease, name=lease_name(self._operator, name))

    @property
    def _grant_term(self) -> Term:
        return Term(0, f"{self.name}/{self._tables_lost}")

    def _complain(self, error: RayconcileError) -> None:
        cause = self._lease.explain(error)
        problem = cause if isinstance(error, FenceError) else f"cannot hold shards: {cause}"
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
