"""Wakes many of a controller's objects, in slices."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator

from rayconcile.watch.slices import Slicer
from rayconcile.watch.subscription import Subscription

_BROADCAST_DELAY = 0.05
"""A burst of changes costs one pass."""
_MOST_REASONS = 3


class Passes:
    def __init__(self, subscription: Subscription, slicer: Slicer) -> None:
        self._subscription, self._slicer = subscription, slicer
        self._passes: deque[Iterator[object]] = deque()
        self._task: asyncio.Task[None] | None = None
        self._reasons: dict[str, str] = {}
        """Those of the broadcast that is pending."""
        self._broadcast: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return not self._passes and self._broadcast is None

    def wake(self, uids: Iterable[str], reason: str, backlog: bool = False) -> None:
        self.start(self._subscription.wake(uid, reason, backlog) for uid in list(uids))

    def broadcast(self, reason: str) -> None:
        def send() -> None:
            self._broadcast = None
            # Passes must not pile up behind one that takes longer than the changes do.
            if self._passes:
                return self.broadcast(reason)
            reasons, self._reasons = list(self._reasons.values()), {}
            uids, wake = list(self._subscription.members), self._subscription.wake
            self.start(wake(uid, one, True) for uid in uids for one in reasons)

        # The next term begins with a pass of its own.
        if not self._subscription.active:
            return
        if len(self._reasons) < _MOST_REASONS:
            self._reasons.setdefault(reason, reason)
        if self._broadcast is None:
            self._broadcast = asyncio.get_running_loop().call_later(_BROADCAST_DELAY, send)

    def start(self, steps: Iterator[object]) -> None:
        """Take what steps fit in this turn, and the rest in later ones."""
        self._passes.appendleft(steps)
        self._advance()
        if self._passes and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._finish())

    def cancel(self) -> None:
        self._passes.clear()
        self._reasons.clear()
        if self._broadcast is not None:
            self._broadcast.cancel()
            self._broadcast = None

    def _advance(self) -> None:
        while self._passes:
            for _ in self._passes[0]:
                if self._slicer.is_spent():
                    return
            self._passes.popleft()

    async def _finish(self) -> None:
        while self._passes:
            await self._slicer.pause()
            self._advance()
