"""The Ray cluster's nodes as a consumer sees them: what fits, and which to keep away from.

Ray takes a minute or more to notice a partition, and meanwhile keeps sending tasks across it.
"""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rayconcile.clock import Clock, now
from rayconcile.model.quantities import Shape, fits

_QUARANTINE = 30.0
"""How long to avoid a node where a worker could not start."""
log = logging.getLogger("rayconcile")


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    port: int
    resources: Mapping[str, float]
    draining: bool = False

    @property
    def cpus(self) -> int:
        return int(self.resources.get("CPU", 0))

    def fits(self, shape: Shape) -> int:
        return fits(shape, self.resources)


class Nodes:
    def __init__(self, local: str, clock: Clock = now) -> None:
        self.all: dict[str, Node] = {}
        self.unreachable: frozenset[str] = frozenset()
        self.local = local
        self._clock = clock
        self._quarantined: dict[str, float] = {}
        self._suspicious = False

    def update(self, nodes: Iterable[Node]) -> None:
        self.all = {node.id: node for node in nodes}

    def quarantine(self, node: str) -> None:
        """A worker could not start there, for want of credentials or of a package."""
        self._quarantined[node] = self._clock() + _QUARANTINE

    def suspect(self) -> None:
        self._suspicious = True

    @property
    def usable(self) -> list[Node]:
        reachable, now = self._reachable(), self._clock()
        return [one for one in reachable if self._quarantined.get(one.id, now) <= now] or reachable

    def is_draining(self, node: str | None) -> bool:
        return node in self.all and self.all[node].draining and node in self.avoided

    @property
    def avoided(self) -> list[str]:
        return sorted(self.all.keys() - {node.id for node in self.usable})

    @property
    def cpus(self) -> int:
        return max(1, sum(node.cpus for node in self.usable))

    def fits(self, shape: Shape) -> int:
        """How many runs of this shape the cluster could hold, were it empty."""
        return sum(node.fits(shape) for node in self._reachable())

    def emptiest(self, load: Mapping[str | None, int]) -> str:
        """For work that reserves nothing. A node with no CPUs, such as a head, comes last."""
        nodes = [node for node in self.usable if node.cpus] or self.usable
        best = min(
            nodes,
            key=lambda node: (load.get(node.id, 0) / max(1, node.cpus), node.id != self.local),
            default=None,
        )
        return self.local if best is None else best.id

    async def probe(self, every: float) -> None:
        """Knock on each other node's raylet, whenever anything gives cause."""
        while True:
            await asyncio.sleep(every)
            if self._suspicious or self.unreachable:
                await self._connect_to_each(max(0.5, 2 * every))

    def _reachable(self) -> list[Node]:
        nodes = [node for node in self.all.values() if node.id not in self.unreachable]
        return [node for node in nodes if not node.draining] or nodes

    async def _connect_to_each(self, timeout: float) -> None:
        self._suspicious = False
        others = [node for node in self.all.values() if node.id != self.local]
        answers = await asyncio.gather(*(_answers(node, timeout) for node in others))
        silent = [node for node, answered in zip(others, answers, strict=True) if not answered]
        for node in silent:
            if node.id not in self.unreachable:
                log.warning(
                    "the Ray node at %s does not answer; its work goes elsewhere", node.host
                )
        self.unreachable = frozenset(node.id for node in silent)


async def _answers(node: Node, timeout: float) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(node.host, node.port), timeout)
    except OSError:
        return False
    writer.close()
    return True
