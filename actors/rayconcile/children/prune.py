"""Deletes the children that a controller no longer applies, or says why they stay."""

import functools
import logging
from collections.abc import Container, Sequence
from dataclasses import dataclass

from rayconcile.api.context.buffer import Buffer, RecordedEvent
from rayconcile.children.claims import Fate, fate_of, withdrawal
from rayconcile.children.cluster import Cluster, despite_conflicts
from rayconcile.children.copies import Place
from rayconcile.children.managers import Managers
from rayconcile.errors import ApiError
from rayconcile.kube.kinds import Object
from rayconcile.observe.logs import shown

_NAMED_AT_MOST = 5
log = logging.getLogger("rayconcile")


@dataclass(frozen=True)
class HeldBack:
    """Children that were not pruned, and the cause."""

    left: Sequence[Place]
    cause: str
    warning: bool = True
    """False if the operator is merely not done yet."""
    retry: bool = False

    @property
    def event(self) -> RecordedEvent:
        message = f"not pruned: {_listed(self.left, ', ')}, because {self.cause}"
        return RecordedEvent("PruneHeldBack", message, self.warning)


@dataclass(frozen=True)
class Prune:
    """The copies propose, and the API server confirms."""

    cluster: Cluster
    managers: Managers
    owner: str
    sought: Container[tuple[str, ...]]
    buffer: Buffer

    async def run(self, places: Sequence[Place], requeued: bool) -> HeldBack | None:
        """A child that cannot be deleted holds back no other. Its error is raised at the end."""
        copies = await self.cluster.copies(places)
        fates = {
            place: self._fate(copies[place] if place in copies else await self.cluster.read(place))
            for place in places
        }
        left = [place for place, fate in fates.items() if fate not in (Fate.LEAVE, Fate.DOUBT)]
        if left and requeued:
            return HeldBack(left, "the handler returned Requeue", warning=False)
        for one in self.buffer.holding_back() if left else ():
            obj, error = one.manifest, one.error
            what = f"{obj['kind']} {obj['metadata'].get('name')}" if obj else "a manifest"
            how = "did not finish" if error is None else f"failed: {shown(error)}"
            return HeldBack(left, f"the apply of {what} {how}")
        failures: dict[Place, ApiError] = {}
        for index, place in enumerate(left):
            try:
                if not await despite_conflicts(functools.partial(self._prune, place)):
                    rest = [*failures, *left[index:]]
                    return HeldBack(rest, "its owner changed in mid-run", warning=False, retry=True)
            except ApiError as error:
                failures[place] = error
        for first in failures.values():
            causes = _listed([f"{place}: {one.message}" for place, one in failures.items()], "; ")
            raise ApiError(first.status, first.reason, f"not pruned: {causes}", first.retry_after)
        doubts = [place for place, fate in fates.items() if fate is Fate.DOUBT]
        return HeldBack(doubts, Fate.DOUBT.value) if doubts else None

    def _fate(self, child: Object | None) -> Fate:
        if child is None:
            return Fate.LEAVE
        return fate_of(child, self.owner, self.managers, Place.of(child).identity in self.sought)

    async def _prune(self, place: Place) -> bool:
        """False if the owner has changed."""
        fate = self._fate(live := await self.cluster.read(place))
        if live is None or fate in (Fate.LEAVE, Fate.DOUBT):
            return True
        # A run on an old spec, as after a failover, would delete what the new one asks for.
        if not await self.cluster.owner_is_as_shown():
            return False
        if fate is Fate.DELETE:
            await self.cluster.delete(live, "pruned")
            return True
        edits = withdrawal(live, self.owner, self.managers, place.identity in self.sought)
        await self.cluster.edit(live, edits)
        message = f"{place} is no longer applied, but stays: {fate.value}"
        self.buffer.events.append(RecordedEvent("ChildKept", message, warning=False))
        log.info("%s", message)
        return True


def _listed(items: Sequence[object], separator: str) -> str:
    more = f" and {len(items) - _NAMED_AT_MOST} more" if items[_NAMED_AT_MOST:] else ""
    return separator.join(map(str, items[:_NAMED_AT_MOST])) + more
