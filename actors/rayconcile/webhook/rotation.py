"""When a replica may serve a new certificate, and which CAs the API server must trust till then."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from datetime import timedelta


@dataclass(frozen=True)
class Schedule:
    authority: timedelta = timedelta(days=730)
    serving: timedelta = timedelta(days=30)
    overlap: float = 600
    """How long an old CA stays trusted once this replica has stopped using it."""
    period: float = 5
    """The time between checks, which also lets every API server see a new `caBundle`."""


@dataclass(frozen=True)
class Identity:
    """What a replica can present, in PEM."""

    authorities: tuple[bytes, ...]
    """What the API server must trust for it. Empty if something else sees to that."""
    chain: bytes
    key: bytes = field(repr=False)


class Rotation:
    """Replicas need not agree on a moment: each keeps a CA in the bundles while it uses it.

    A replica cannot know what the others use. So it removes only a CA that has expired, or that it
    has retired itself. It removes the latter once: a CA that comes back is in use elsewhere.
    """

    def __init__(self, overlap: float, clock: Callable[[], float]) -> None:
        self.serving: Identity | None = None
        self._overlap, self._clock = overlap, clock
        self._published: tuple[bytes, ...] | None = None
        self._last_needed: dict[bytes, float] = {}
        self._retired: set[bytes] = set()

    def bundle(
        self, present: Sequence[bytes], offered: Identity, expired: Container[bytes] = ()
    ) -> list[bytes]:
        """What a `caBundle` that holds `present` should hold."""
        if not offered.authorities:
            return list(present)
        kept = (one for one in present if one not in self._retired and one not in expired)
        return list(dict.fromkeys((*kept, *self._needed(offered))))

    def advance(self, offered: Identity) -> bool:
        """Every bundle was made to hold what `bundle` gave. Says whether to serve `offered` now.

        A CA must be found twice, since the first time it may have been written a moment before.
        """
        self._retire(offered)
        known = self.serving is not None and self.serving.authorities == offered.authorities
        trusted = known or not offered.authorities or self._published == offered.authorities
        self._published = offered.authorities
        if not trusted or offered == self.serving:
            return False
        self.serving = offered
        return True

    def withdraw(self) -> None:
        """A bundle could not be brought up to date."""
        self._published = None

    def _needed(self, offered: Identity) -> tuple[bytes, ...]:
        return (*(self.serving.authorities if self.serving else ()), *offered.authorities)

    def _retire(self, offered: Identity) -> None:
        now = self._clock()
        last = self._last_needed | dict.fromkeys(self._needed(offered), now)
        self._retired = {one for one in last if now - last[one] > self._overlap}
        self._last_needed = {one: last[one] for one in last if one not in self._retired}
