"""What a run has asked for and not yet sent."""

import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from rayconcile.api.conditions import condition
from rayconcile.api.results import Result, Waiting
from rayconcile.errors import RayconcileError
from rayconcile.kube.kinds import Kind, Object

R = TypeVar("R")
Awaited: TypeAlias = Coroutine[Any, Any, R]
MOST_EVENTS = 25


@dataclass(frozen=True)
class RecordedEvent:
    reason: str
    message: str
    warning: bool


def within_limit(events: list[RecordedEvent]) -> dict[RecordedEvent, int]:
    """The distinct Events to post at once, with their counts. Warnings are kept first."""
    counts = Counter(events)
    kept = set(sorted(counts, key=lambda event: not event.warning)[:MOST_EVENTS])
    return {event: count for event, count in counts.items() if event in kept}


@dataclass(eq=False)
class Unfinished:
    """An apply that failed, or has yet to end."""

    manifest: Object | None = None
    error: Exception | None = None


class Buffer:
    def __init__(self) -> None:
        self.status: Object = {}
        self.conditions: dict[str, Object] = {}
        self.has_own_ready = False
        self.events: list[RecordedEvent] = []
        self.unfinished: dict[Unfinished, None] = {}
        self._kept: dict[tuple[str, str, str | None], set[str | None]] = {}
        self._calls: list[tuple[str, Awaited[Any]]] = []

    def ready_after(self, result: Result, scrub: Callable[[str], str] = str) -> None:
        """A `Requeue` says neither that the object is ready, nor that it is not."""
        if result is None:
            self._set_ready(True, "Reconciled", "")
        elif isinstance(result, Waiting):
            self._set_ready(False, result.reason, scrub(result.message))

    def ready_after_error(self, reason: str, message: str) -> None:
        self._set_ready(False, reason, message)

    def _set_ready(self, status: bool, reason: str, message: str) -> None:
        if not self.has_own_ready:
            self.conditions["Ready"] = condition("Ready", status, reason, message)

    def keep(self, kind: Kind, name: str | None, namespace: str | None) -> None:
        """`None` is any."""
        self._kept.setdefault((kind.group, kind.name, name), set()).add(namespace)

    def keeps(self, kind: Kind, name: str | None, namespace: str | None) -> bool:
        keys = ((kind.group, kind.name, one) for one in (name, None))
        where = {one for key in keys for one in self._kept.get(key, ())}
        return bool(where & {namespace, None} if namespace else where)

    def holding_back(self) -> Iterator[Unfinished]:
        """The applies for which nothing may be pruned."""
        for one in self.unfinished:
            if self._kept and one.error is not None and one.manifest is not None:
                meta = one.manifest["metadata"]
                if self.keeps(Kind.of(one.manifest), meta.get("name"), meta.get("namespace")):
                    continue
            yield one

    async def flush_status(
        self, write: Callable[[Object, dict[str, Object]], Awaitable[None]]
    ) -> None:
        fields, conditions = self.status, self.conditions
        if not fields and not conditions:
            return
        self.status, self.conditions = {}, {}
        try:
            await write(fields, conditions)
        except BaseException:
            self.status, self.conditions = fields | self.status, conditions | self.conditions
            raise

    async def flush_events(self, post: Callable[[list[RecordedEvent]], Awaitable[None]]) -> None:
        events, self.events = self.events, []
        try:
            if events:
                await post(events)
        finally:
            self.events[:0] = events

    def expect_await(self, name: str, call: Awaited[R]) -> Awaited[R]:
        if len(self._calls) % 1024 == 1023:
            self._calls = self._never_started()
        self._calls.append((name, call))
        return call

    def check_awaited(self) -> None:
        """Python only warns of a forgotten `await`, and the run would seem to succeed."""
        forgotten, self._calls = self._never_started(), []
        for _, call in forgotten:
            call.close()
        if forgotten:
            name = forgotten[0][0]
            raise RayconcileError(f"ctx.{name}(...) did nothing; write `await ctx.{name}(...)`")

    def _never_started(self) -> list[tuple[str, Awaited[Any]]]:
        state = inspect.getcoroutinestate
        return [entry for entry in self._calls if state(entry[1]) == inspect.CORO_CREATED]
