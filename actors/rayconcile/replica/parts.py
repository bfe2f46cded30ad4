"""A replica's controllers and its webhooks as one. An operator may have either alone."""

import asyncio
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rayconcile.observe.snapshot import ObjectSnapshot, ReplicaSnapshot
from rayconcile.replica.supervisor import Supervisor

if TYPE_CHECKING:
    from rayconcile.webhook.server import Webhooks


@dataclass(frozen=True)
class Parts:
    operator: str
    controllers: Supervisor | None
    webhooks: "Webhooks | None"

    def start(self) -> list[asyncio.Task[None]]:
        """Tasks that end only by a fault."""
        tasks = (
            [asyncio.create_task(self.controllers.run(self._serves))] if self.controllers else []
        )
        return [*tasks, self.webhooks.renewing] if self.webhooks else tasks

    async def drain(self) -> None:
        """The webhooks go on meanwhile, since the last runs' writes may need them."""
        if self.controllers:
            await self.controllers.drain()

    def faults(self) -> list[str]:
        """The reasons to replace this replica."""
        return self.webhooks.faults if self.webhooks else []

    async def snapshot(self) -> ReplicaSnapshot:
        if self.controllers:
            snapshot = await self.controllers.snapshot()
        else:
            snapshot = ReplicaSnapshot(self.operator, True, [], None, [], 0)
        problems = [*(self.webhooks.problems if self.webhooks else ()), *snapshot.problems]
        return replace(snapshot, ready=not problems, problems=problems)

    async def explain(self, namespace: str | None, name: str) -> list[ObjectSnapshot]:
        return await self.controllers.explain(namespace, name) if self.controllers else []

    def more_metrics(self) -> bytes:
        return self.webhooks.metrics.exposition() if self.webhooks else b""

    def _serves(self) -> bool:
        return not (self.webhooks and self.webhooks.problems)
