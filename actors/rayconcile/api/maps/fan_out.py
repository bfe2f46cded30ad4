"""One call of `ctx.map`. It lives on the run's event loop.

Calls start, and results are stored, from callbacks. So neither waits for the handler to ask for
the next result.
"""

import asyncio
import contextlib
import contextvars
import json
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from rayconcile.api.maps import batches
from rayconcile.api.maps.calls import Calls
from rayconcile.api.maps.checkpoint import Checkpoint
from rayconcile.api.tracking import Tracker
from rayconcile.errors import MapError, RayconcileError

_YIELD_EVERY = 500
"""Other runs share the loop."""


class _Entry(NamedTuple):
    key: Any
    value: Any
    id: str = ""
    failures: int = 0


class FanOut:
    def __init__(
        self,
        name: str,
        calls: Calls,
        items: Mapping[Any, Any],
        checkpoint: Checkpoint | None,
        retries: int,
        limit: int | None,
    ) -> None:
        self.name, self.total, self.done = name, len(items), 0
        self.failures: dict[Any, BaseException] = {}
        self._calls, self._items, self._checkpoint = calls, items, checkpoint
        self._retries, self._limit = retries, limit
        self._unstarted: Iterator[_Entry] = (_Entry(*item) for item in items.items())
        self._in_flight = 0
        self._ready: deque[tuple[Any, Any]] = deque()
        self._changed = asyncio.Event()
        self._error: BaseException | None = None
        self._is_open = True

    @property
    def running(self) -> int:
        return self._calls.running(self._in_flight) if self._is_open else 0

    async def results(self, tracker: Tracker) -> AsyncIterator[tuple[Any, Any]]:
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        try:
            with tracker.waking(lambda _: self._soon(self._changed.set)):
                stored = await self._load()
                self._fill()
                for count, pair in enumerate(stored, 1):
                    yield pair
                    await _give_way(count, tracker)
                while self._ready or self._in_flight or self._error:
                    await self._next_change(tracker)
                    if self._ready:
                        pair = self._ready.popleft()
                        self._fill()
                        yield pair
        finally:
            self.stop()
        checkpoint = self._checkpoint
        await self.close()
        if checkpoint is not None:
            await checkpoint.remove_unwanted()
        if self.failures:
            raise MapError(self.name, self.total, self.failures) from next(
                iter(self.failures.values())
            )

    def stop(self) -> None:
        if self._is_open:
            self._is_open = False
            self._calls.cancel()

    async def close(self) -> None:
        """Store what has been computed, also if the handler left the loop early."""
        self.stop()
        if not hasattr(self, "_loop"):
            raise RayconcileError(
                f"the ctx.map of {self.name} did nothing; loop over it: for key, result in ..."
            )
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is not None:
            await checkpoint.flush()

    async def _load(self) -> list[tuple[Any, Any]]:
        if self._checkpoint is None:
            return []
        entries = []
        for count, (key, value) in enumerate(self._items.items(), 1):
            entries.append(_Entry(key, value, batches.entry_id(key, value)))
            await _give_way(count)
        stored = await self._checkpoint.load({entry.id for entry in entries})
        self._unstarted = iter([entry for entry in entries if entry.id not in stored])
        found = [(entry.key, stored[entry.id]) for entry in entries if entry.id in stored]
        self.done = len(found)
        return found

    async def _next_change(self, tracker: Tracker) -> None:
        tracker.check()
        if not self._ready and self._error is None:
            self._changed.clear()
            await self._changed.wait()
            tracker.check()
        if self._error is not None:
            raise self._error

    def _fill(self) -> None:
        """Results that the handler has yet to take count too, so a slow one bounds memory."""
        limit = self._limit or self._calls.usual_limit
        while self._in_flight < limit and len(self._ready) < limit:
            if (entry := next(self._unstarted, None)) is None:
                return
            self._start(entry)

    def _start(self, entry: _Entry) -> None:
        future = self._calls.start(entry.value)
        self._in_flight += 1
        future.add_done_callback(lambda done: self._soon(self._arrive, entry, done))

    def _soon(self, function: Any, *arguments: Any) -> None:
        # In a test, the loop may close before a cancelled task answers.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *arguments, context=self._context)

    def _arrive(self, entry: _Entry, future: Future[Any]) -> None:
        self._in_flight -= 1
        self._changed.set()
        if not self._is_open or self._error is not None:
            return
        try:
            if (error := future.exception()) is None:
                self._accept(entry, future.result())
            elif entry.failures < self._retries:
                self._start(entry._replace(failures=entry.failures + 1))
            else:
                # Ray wraps what a task raises.
                cause = getattr(error, "cause", None)
                self.failures[entry.key] = cause if isinstance(cause, BaseException) else error
            self._fill()
        except BaseException as error:
            self._error = error

    def _accept(self, entry: _Entry, result: Any) -> None:
        if self._checkpoint is not None:
            if self._checkpoint.failure is not None:
                raise self._checkpoint.failure
            try:
                text = batches.result_text(result)
            except ValueError as error:
                self.failures[entry.key] = error
                return
            self._checkpoint.add(entry.id, text)
            # As a later run will read it: a tuple is a list, and a dict's keys are text.
            result = json.loads(text)
        self.done += 1
        self._ready.append((entry.key, result))


async def _give_way(count: int, tracker: Tracker | None = None) -> None:
    if tracker is not None:
        tracker.check()
    if count % _YIELD_EVERY == 0:
        await asyncio.sleep(0)
