"""All that the leader actor does: hold the Lease, and answer the consumers' polls."""

import asyncio
import math
import os
from collections.abc import Collection, Mapping

from rayconcile.api.settings import Settings
from rayconcile.clock import Clock, now
from rayconcile.kube.client import Client
from rayconcile.leader.elector import Elector
from rayconcile.leader.grant import Grant, Term, Timing
from rayconcile.leader.issuer import Follower, GrantIssuer, Health, LeaderState
from rayconcile.leader.lease import wait_for_news
from rayconcile.leader.sharding import Sharding
from rayconcile.leader.throttle import Throttle
from rayconcile.observe.snapshot import LeaderSnapshot


class Leadership:
    """Without a Lease it leads for ever in term 0, and still fences a replaced consumer."""

    def __init__(
        self,
        client: Client,
        name: str,
        namespace: str,
        settings: Settings,
        consumers: int,
        incarnation: int,
        clock: Clock = now,
        annotations: Mapping[str, str] | None = None,
    ) -> None:
        """`annotations` are set on the Lease whenever it is taken."""
        self._timing, self._clock = Timing.of(settings), clock
        self._news = asyncio.Event()
        self._idle_since = math.inf
        elects = settings.leader_election == "single"
        reach = self._timing.grant + self._timing.write_margin
        vacant_in = reach if incarnation and not elects else 0
        self.issuer = GrantIssuer(consumers, self._timing, self._announce, vacant_in, clock)
        self.elector: Elector | None = None
        self.shards: Sharding | None = None
        self._throttle = Throttle(settings.api_rate_limit or math.inf, clock)
        self._task: asyncio.Task[None] | None = None
        if elects:
            facts = (client, name, namespace, settings)
            if settings.shards > 1:
                self.shards = Sharding(*facts, self.issuer, clock)
            self.elector = (
                self.shards.elector if self.shards else Elector(*facts, self.issuer, clock)
            )
            self.elector.annotations = annotations or {}
            self._task = asyncio.create_task((self.shards or self.elector).run())
        else:
            term = Term(0, name, {"User-Agent": f"rayconcile {name} term=0"})
            self.issuer.empower(Grant(term, math.inf), 0)

    async def run(self) -> None:
        """Returns once it has resigned, and raises if the election has failed."""
        if self._task is not None:
            await asyncio.wait([self._task])
            if not self._task.cancelled():
                self._task.result()

    async def follow(self, follower: Follower) -> LeaderState:
        """Answered at once if the state is new to the follower, else when it changes or soon."""
        asked_at, was_fit = self._clock(), self.issuer.fit_to_start()
        busy = self.issuer.busy_shards()
        self.issuer.check_in(follower)
        if self.elector is not None and not was_fit and self.issuer.fit_to_start():
            self.elector.nudge()
        if self.shards and (was_fit, busy) != (
            self.issuer.fit_to_start(),
            self.issuer.busy_shards(),
        ):
            self.shards.membership.nudge()
        if follower.sequence == self.issuer.sequence:
            leaving = not follower.busy <= self.issuer.shards.keys()
            hold = 0.1 if leaving or follower.health is Health.STARTING else self._timing.hold
            await wait_for_news(self._news, hold)
        return self.issuer.state_for(follower, asked_at)

    async def ping(self, hold: float) -> None:
        await asyncio.sleep(hold)

    async def admit(self) -> None:
        await asyncio.sleep(self._throttle.reserve(1 if self.shards is None else self.shards.share))

    async def stand_aside(self) -> None:
        """Shutdown has begun: keep a Lease that is held, and take no other."""
        self.issuer.closing = True
        self._idle_since = self._clock()
        if self.shards is not None:
            self.shards.membership.nudge()

    async def resign(self, drained: Collection[int]) -> None:
        if self._task is None or self.elector is None:
            return
        self._task.cancel()
        await asyncio.wait([self._task])
        led = self.issuer.authority.term is not None
        self.issuer.empower(None, 0)
        if led or self.shards is not None:
            await asyncio.sleep(self.issuer.quiet_in(drained))
            if self.shards is not None:
                await self.shards.membership.release()
            await self.elector.release(max(0, self._clock() - self._idle_since))
        await self.elector.withdraw()

    async def snapshot(self) -> LeaderSnapshot:
        elector, leading = self.elector, self.issuer.authority.term is not None
        if elector is None:
            return LeaderSnapshot(os.getpid(), leading, 0, None, None, 0, 0)
        snapshot = LeaderSnapshot(
            pid=os.getpid(),
            leading=leading,
            term=elector.election.spec.get("leaseTransitions"),
            holder=elector.election.holder or None,
            problem=elector.obstacle,
            renewals=elector.renewals,
            missed_renewals=elector.missed_renewals,
            waiting_for=elector.disagreement,
        )
        return snapshot if self.shards is None else self.shards.describe(snapshot)

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()
