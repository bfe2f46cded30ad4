"""The threads that the author's code runs in, and whether any are left.

A thread cannot be ended. Once hung calls hold them all, only a new process serves again.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rayconcile.api.webhooks import SERVER_PATIENCE
from rayconcile.clock import Clock, now

Outcome = tuple[Any, BaseException | None]

_MOST_THREADS = 256
_CHECK_EVERY = 5.0


class NoThreadError(Exception):
    """The message names the webhook."""


class Threads:
    """One webhook's: a thread for each call. Use it on one event loop."""

    def __init__(self, title: str) -> None:
        self._title = title
        # Counted apart, so that hung calls take no thread from the others while the probes pass.
        self._awaited: set[Future[Outcome]] = set()
        self._abandoned: set[Future[Outcome]] = set()
        self._refused_with: int | None = None
        """How many threads it had when the system refused another."""

    @property
    def problem(self) -> str | None:
        held = self._held()
        if self._refused_with is not None and sum(held) >= self._refused_with:
            return self._refusal
        return self._full if max(held) >= _MOST_THREADS else None

    async def run(self, function: Callable[[], Any]) -> Outcome:
        """Raises `NoThreadError`. If it is cancelled, the function goes on."""
        self._abandoned = {call for call in self._abandoned if not call.done()}
        if max(len(self._awaited), len(self._abandoned)) >= _MOST_THREADS:
            raise NoThreadError(self._full)
        call: Future[Outcome] = Future()
        call.set_running_or_notify_cancel()

        def run() -> None:
            try:
                call.set_result((function(), None))
            except BaseException as error:
                call.set_result((None, error))

        # Not a pool's thread, which would keep the process from exiting while it hangs.
        thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self._refused_with = sum(self._held())
            raise NoThreadError(self._refusal) from None
        self._refused_with = None
        self._awaited.add(call)
        try:
            return await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            self._abandoned.add(call)
            raise
        finally:
            self._awaited.remove(call)

    def _held(self) -> tuple[int, int]:
        return len(self._awaited), sum(not call.done() for call in tuple(self._abandoned))

    @property
    def _full(self) -> str:
        return f"{self._title} has {_MOST_THREADS} calls that have not returned"

    @property
    def _refusal(self) -> str:
        return f"the system has no thread left for {self._title}"


class LoopThreads:
    """The event loop's own few, which async handlers share through `asyncio.to_thread`."""

    def __init__(self, clock: Clock = now) -> None:
        self._clock = clock
        self._asked_at: float | None = None

    @property
    def problem(self) -> str | None:
        if (asked_at := self._asked_at) is None or self._clock() - asked_at < SERVER_PATIENCE:
            return None
        return "calls of asyncio.to_thread that have not returned hold all of its threads"

    async def watch(self) -> None:
        while True:
            self._asked_at = self._clock()
            # A system that has no thread to give may have one at the next check.
            with contextlib.suppress(RuntimeError):
                await asyncio.to_thread(int)
            self._asked_at = None
            await asyncio.sleep(_CHECK_EVERY)
