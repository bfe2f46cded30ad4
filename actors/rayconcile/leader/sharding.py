"""A sharded replica's three duties: compete for the Lease, be a member, and assign if it leads."""

import asyncio
from dataclasses import replace

from rayconcile.api.settings import Settings
from rayconcile.clock import Clock
from rayconcile.kube.client import Client
from rayconcile.leader.assigner import Assigner
from rayconcile.leader.elector import Elector
from rayconcile.leader.grant import Authority, Grant
from rayconcile.leader.issuer import GrantIssuer
from rayconcile.leader.membership import Membership
from rayconcile.observe.snapshot import LeaderSnapshot, ShardSnapshot


class Sharding:
    """To the elector it is the issuer: the operator's Lease gives only the right to assign."""

    def __init__(
        self,
        client: Client,
        name: str,
        namespace: str,
        settings: Settings,
        issuer: GrantIssuer,
        clock: Clock,
    ) -> None:
        self._count, self._issuer, self._authority = settings.shards, issuer, Authority(clock)
        self.elector = elector = Elector(client, name, namespace, settings, self, clock)
        place = (client, name, namespace)
        self.membership = Membership(*place, elector.replica, settings, issuer, clock)
        self.assigner = Assigner(*place, settings, elector, self._authority, clock)
        elector.on_table = self._on_table

    @property
    def share(self) -> float:
        """This replica's part of the work."""
        return max(1, len(self._issuer.shards)) / self._count

    @property
    def leads(self) -> bool:
        return self._authority.term is not None

    def fit_to_start(self) -> bool:
        return self._issuer.fit_to_start()

    def fit_to_stay(self) -> bool:
        return self._issuer.fit_to_stay()

    def empower(self, grant: Grant | None, asked_at: float, leaderless: float = 0) -> None:
        before = self._authority.term
        self._authority.accept(grant, asked_at)
        if self._authority.term != before:
            self.assigner.nudge()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for duty in (self.elector, self.membership, self.assigner):
                group.create_task(duty.run())

    def describe(self, snapshot: LeaderSnapshot) -> LeaderSnapshot:
        member = self.membership
        return replace(
            snapshot,
            leading=self.leads,
            problem=snapshot.problem or member.problem,
            waiting_for=snapshot.waiting_for or self.assigner.waiting_for,
            member=member.name or None,
            shards=[] if snapshot.waiting_for else list(map(self._shard, range(self._count))),
            shard_moves=member.moves,
            unowned_seconds=self.assigner.unowned_seconds,
        )

    def _shard(self, shard: int) -> ShardSnapshot:
        table = self.membership.table
        if table is None or (entry := table.entries.get(shard)) is None:
            return ShardSnapshot(shard, None, None, "unowned")
        state = "draining" if shard in table.draining else "owned"
        return ShardSnapshot(shard, entry.owner, entry.term, state)

    def _on_table(self) -> None:
        self.membership.nudge()
        self.assigner.nudge()
