"""Competes for the Lease, renews it, and gives it up."""

import asyncio
import logging
import math
import socket
import uuid
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from rayconcile.api.settings import Settings
from rayconcile.clock import Clock, now
from rayconcile.errors import ApiError, RayconcileError
from rayconcile.kube.client import Client
from rayconcile.kube.kinds import Object
from rayconcile.leader.election import LEASES, Election, lease_seconds, released, timestamp
from rayconcile.leader.fence import token_of
from rayconcile.leader.fence_check import Fence, FenceError
from rayconcile.leader.grant import Grant, Term, Timing
from rayconcile.leader.lease import Lease, guard_failed, retry_after, wait_for_news
from rayconcile.leader.shard_table import SHARDED, Layout, Table
from rayconcile.watch.feed import Change, Feed, Query
from rayconcile.watch.reflector import Reflector
from rayconcile.watch.slices import Slicer

log = logging.getLogger("rayconcile")


class Issuer(Protocol):
    """What the elector wins authority for."""

    def fit_to_start(self) -> bool: ...
    def fit_to_stay(self) -> bool: ...
    def empower(self, grant: Grant | None, asked_at: float, leaderless: float = 0) -> None: ...


class _Bid(NamedTuple):
    """An attempt to take the Lease that may have landed, and under which no work has started."""

    identity: str
    safe_at: float
    leaderless_since: float


class Elector:
    def __init__(
        self,
        client: Client,
        name: str,
        namespace: str,
        settings: Settings,
        issuer: Issuer,
        clock: Clock = now,
    ) -> None:
        self.election = Election(settings.lease_duration, clock)
        self.problem: str | None = None
        self.renewals = 0
        self.missed_renewals = 0
        self._client, self._clock = client, clock
        self._name, self._namespace = name, namespace
        self._settings = settings
        self._timing = Timing.of(settings)
        self._lease = Lease(client, namespace, name, self._timing.renew_every * 2)
        self._issuer = issuer
        self.identity = ""
        self.replica = uuid.uuid4().hex[:12]
        self.on_table: Callable[[], None] = lambda: None
        """Called when the Lease's holder or its shard table may have changed."""
        self.disagreement: str | None = None
        self.annotations: Mapping[str, str] = {}
        """For the Lease, whenever it is taken."""
        self._layout = Layout.of(settings)
        self._last_shown: object = None
        self._has_led = self._resigning = False
        self._bid: _Bid | None = None
        self._fence: Fence | None = None
        self._unfenced: str | None = None
        self._news = asyncio.Event()

    @property
    def obstacle(self) -> str | None:
        return self.problem or self._unfenced

    @property
    def holds(self) -> bool:
        return bool(self.identity)

    def resign(self) -> None:
        self._resigning = True
        self.nudge()

    def nudge(self) -> None:
        self._news.set()

    async def run(self) -> None:
        # The watch only says when to look, so a late or lost event can never mislead.
        feed = Feed(
            Query(LEASES.kind, self._namespace, None, f"metadata.name={self._name}"),
            Slicer(self._clock),
        )
        feed.listeners.append(self._on_change)
        async with asyncio.TaskGroup() as group:
            group.create_task(
                Reflector(self._client, feed, self._settings.watch_timeout, self._clock).run()
            )
            while True:
                await self._campaign()

    async def release(self, idle: float) -> None:
        """Let a standby take over at once. Call it only when this term can write no more.

        `idle` is how long ago it stopped starting runs.
        """
        if self.identity and self._has_led:
            await self._release(self.identity, idle)

    async def withdraw(self) -> None:
        """Give back a Lease that it took just before it stopped, unless an old term may work on."""
        if self._bid is not None and self._clock() >= self._bid.safe_at:
            await self._release(self._bid.identity, self._clock() - self._bid.leaderless_since)

    async def _release(self, identity: str, idle: float) -> None:
        timeout = self._settings.retry_period + 1
        try:
            await self._lease.edit_if_held(identity, released(idle), timeout=timeout)
            log.info("released the Lease")
        except RayconcileError as error:
            log.warning("the Lease was not released, and will expire: %s", error)

    def _on_change(self, change: Change) -> None:
        holder = (change.obj.get("spec") or {}).get("holderIdentity")
        notes = change.obj["metadata"].get("annotations")
        if change.new is None or change.old is None or self._last_shown != (holder, notes):
            self._last_shown = (holder, notes)
            self.on_table()
        if change.new is None or not self.identity or holder != self.identity:
            self.nudge()

    async def _campaign(self) -> None:
        pause = self._settings.retry_period
        try:
            self._news.clear()
            if self._settings.fence == "server" and self._fence is None:
                self._fence = await Fence.open(self._client)
            before = self.election.spec
            self.election.observe(await self._lease.read())
            if self._is_renewal(before):
                # Only a holder that has found the fence in force goes on to renew.
                self._unfenced = None
            if self.election.holder != before.get("holderIdentity"):
                self.on_table()
            # Those who agree with the table go first, so that a stray replica cannot undo it.
            wait = self.election.wait(2 * pause if self._note_disagreement() else 0)
            # A missing Lease is made again at once, since the server's fence needs it.
            if (not wait or self.election.lease is None) and self._issuer.fit_to_start():
                await self._serve(self._clock() + wait)
                return
            # Only now: a Lease that can be read may still be impossible to take.
            self.problem = None
            pause = min(pause, wait or pause)
        except FenceError as error:
            if self._unfenced is None:
                log.error("%s", error)
            self._unfenced = str(error)
            await asyncio.sleep(pause)
        except RayconcileError as error:
            if isinstance(error, ApiError) and error.status == 409:
                self._bid = None
                return
            self._complain(error)
            await asyncio.sleep(retry_after(error))
        await wait_for_news(self._news, pause)

    def _note_disagreement(self) -> bool:
        """Says whether a table is in force that this replica does not agree with."""
        table, holder = Table.in_force(self.election.lease), self.election.holder
        theirs, ours = table.layout if table else "1", str(self._layout or 1)
        note = None
        if theirs != ours and (table or holder):
            note = (
                f"this replica has shards={ours}, and those at work have shards={theirs}; "
                "it waits until they have stopped"
            )
            if note != self.disagreement:
                log.warning("%s", note)
        self.disagreement = note
        return note is not None and table is not None

    def _is_renewal(self, before: Object) -> bool:
        holder = self.election.holder
        return (
            before != self.election.spec and bool(holder) and holder == before.get("holderIdentity")
        )

    async def _serve(self, safe_at: float) -> None:
        """Take the Lease and hold it for as long as that works. Work starts at `safe_at`."""
        settings, previous = self._settings, self.election.lease
        leaderless_since = self._clock() - self.election.leaderless
        renewed_at = self._clock()
        identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:12]}"
        identity += f"{SHARDED}{self.replica}" if self._layout else ""
        table = Table.in_force(previous)
        replaces_table = table is not None and table.layout != str(self._layout)
        self._bid = _Bid(identity, math.inf if replaces_table else safe_at, leaderless_since)
        lease = await self._acquire(previous, identity)
        if replaces_table:
            # Its members work on until they next read the Lease.
            safe_at = max(safe_at, self._clock() + self._old_duration(previous))
        term, self.disagreement, self._resigning = self._term(lease), None, False
        old_token, confirmed_at = token_of(previous) if previous else None, -math.inf
        try:
            while self._issuer.fit_to_stay() and not self._resigning:
                recheck = renewed_at - confirmed_at > settings.lease_duration
                if recheck and await self._confirm_fence(lease, old_token):
                    confirmed_at = renewed_at
                now = self._clock()
                if now >= safe_at and confirmed_at > -math.inf:
                    if not self._has_led:
                        log.info("leading, in term %d", term.number)
                    self._has_led, self._bid = True, None
                    grant = Grant(term, settings.renew_deadline)
                    self._issuer.empower(grant, renewed_at, now - leaderless_since)
                due = renewed_at + self._timing.renew_every
                await wait_for_news(
                    self._news, (due if now >= safe_at else min(due, safe_at)) - now
                )
                if (renewal := await self._renew(renewed_at + settings.renew_deadline)) is None:
                    log.warning("lost the Lease of term %d", term.number)
                    break
                renewed_at = renewal
            else:
                log.warning(
                    "stepping down, since %s",
                    "the shard table is gone" if self._resigning else "a consumer stays unhealthy",
                )
        except asyncio.CancelledError:
            # Shutdown: the identity stays, for `release`.
            raise
        except BaseException:
            self._step_down()
            raise
        self._step_down()

    async def _confirm_fence(self, lease: Object, old_token: str | None) -> bool:
        """False if the server gave no answer. Raises if it shows that there is no fence."""
        try:
            if self._fence is not None:
                await self._fence.confirm(self._lease.path, lease, old_token)
        except ApiError as error:
            self._complain(error)
            return False
        self._unfenced = None
        return True

    def _step_down(self) -> None:
        self._issuer.empower(None, 0)
        self.identity, self._has_led, self._bid = "", False, None

    async def _acquire(self, previous: Object | None, identity: str) -> Object:
        spec = {
            "holderIdentity": identity,
            "leaseDurationSeconds": lease_seconds(self._settings),
            "leaseTransitions": self.election.next_term,
            "acquireTime": timestamp(),
            "renewTime": timestamp(),
        }
        if previous is None:
            lease = await self._lease.create(self._metadata(None), spec)
        else:
            version = previous["metadata"]["resourceVersion"]
            lease = await self._lease.edit_if_at(version, self._metadata(previous), spec)
        self.election.observe(lease)
        self.identity, self.problem = identity, None
        return lease

    def _old_duration(self, lease: Object | None) -> float:
        theirs = ((lease or {}).get("spec") or {}).get("leaseDurationSeconds") or 0
        return max(float(theirs), self._settings.lease_duration)

    def _metadata(self, previous: Object | None) -> Object:
        present = (previous["metadata"].get("annotations") if previous else None) or {}
        notes = {key: text for key, text in self.annotations.items() if text != present.get(key)}
        notes |= self._table_edit(previous)
        return {"annotations": notes} if notes else {}

    def _table_edit(self, previous: Object | None) -> Object:
        """Adopt a table that this replica agrees with. Remove any other, and start its own."""
        if (table := Table.in_force(previous)) and table.layout == str(self._layout):
            return {}
        old = Table.stored_in(previous)
        notes: Object = dict.fromkeys(old.annotations()) if old else {}
        if self._layout is not None:
            notes |= Table(str(self._layout), self.election.next_term).annotations()
        return notes

    def _term(self, lease: Object) -> Term:
        number, token = lease["spec"]["leaseTransitions"], token_of(lease)
        headers = {"User-Agent": f"rayconcile {self._name} term={number}"}
        return Term(number, token, headers | (self._fence.headers(token) if self._fence else {}))

    async def _renew(self, deadline: float) -> float | None:
        """When the renewal that succeeded was sent, or `None` if the Lease is lost."""
        while (left := deadline - (sent_at := self._clock())) > 0:
            self._news.clear()
            try:
                timeout = min(left, self._settings.renew_deadline / 3)
                renewal = {"renewTime": timestamp()}
                lease = await self._lease.edit_if_held(self.identity, renewal, timeout=timeout)
                self.election.observe(lease)
            except RayconcileError as error:
                if guard_failed(error):
                    return None
                self.missed_renewals += 1
                self._complain(error)
                await asyncio.sleep(
                    min(left, max(retry_after(error), self._timing.renew_every / 4))
                )
            else:
                self.renewals += 1
                self.problem = None
                return sent_at
        return None

    def _complain(self, error: RayconcileError) -> None:
        cause = self._lease.explain(error)
        problem = f"cannot use the Lease {self._namespace}/{self._name}: {cause}"
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
