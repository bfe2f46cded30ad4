"""The Ray work that belongs to one run, and waits for it that the run's end interrupts."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeAlias, TypeVar

from rayconcile.api.results import waiting_in
from rayconcile.errors import ConfigError, RunCancelled

T = TypeVar("T")
_Done: TypeAlias = tuple[int, Future[Any]] | None
"""The position of a result that has come, or `None` when the run has stopped."""

_NO_RAY = (
    "Ray work needs Ray, and this operator runs without it; "
    "use runtime='ray', or leave out --runtime local"
)


class RayWork(Protocol):
    """What tracking needs of Ray. Any thread may call it."""

    def adopt(self, work: object) -> bool:
        """Whether it is something that `end` can end. If so, `end` will be called for it."""

    def is_reference(self, value: object) -> bool: ...
    def result(self, reference: Any) -> Future[Any]: ...

    def end(self, work: Sequence[Any]) -> Future[None]:
        """Returns at once. The future is done when the work has stopped, or is given up on."""


class Tracker:
    """Any thread may call it."""

    def __init__(self, ray: RayWork | None) -> None:
        self.endings: list[Future[None]] = []
        self._ray = ray
        self._work: dict[int, Any] = {}
        self._waiters: list[Callable[[_Done], object]] = []
        self._stopped: str | None = None
        self._lock = threading.Lock()

    def track(self, work: T) -> T:
        if self._ray is None:
            raise ConfigError(_NO_RAY)
        given = list(work) if isinstance(work, list | tuple | set | frozenset) else [work]
        strangers = []
        adopted = {}
        for one in given:
            if self._ray.adopt(one):
                adopted[id(one)] = one
            else:
                strangers.append(one)
        with self._lock:
            self._work |= adopted
        if self._stopped is not None:
            self.stop(self._stopped)
            raise RunCancelled(self._stopped)
        if strangers:
            raise TypeError(
                f"a run cannot track a {type(strangers[0]).__name__}; give what `.remote()` "
                "returns, a placement group, or a list of them"
            )
        return work

    def stop(self, reason: str) -> None:
        """End all that is tracked, now and from now on. It does not block."""
        with self._lock:
            self._stopped = self._stopped or reason
            work, self._work = list(self._work.values()), {}
            for wake in self._waiters:
                wake(None)
            if work and self._ray is not None:
                self.endings.append(self._ray.end(work))

    def references(self, given: Any) -> list[Any]:
        """Track what is to be waited for. A generator is tracked as it goes, since it may raise."""
        if self._ray is None:
            raise ConfigError(_NO_RAY)
        if not isinstance(given, list | tuple | set | frozenset):
            several = isinstance(given, Iterator) and not self._ray.adopt(given)
            references = [self.track(one) for one in (given if several else [given])]
        else:
            references = self.track(list(given))
        for one in references:
            if not self._ray.is_reference(one):
                raise TypeError(
                    f"{type(one).__name__} has no result to wait for; give ObjectRefs, "
                    "which `.remote()` of a function or of an actor's method returns"
                )
        return references

    def is_one(self, given: object) -> bool:
        return self._ray is not None and self._ray.is_reference(given)

    async def arrivals(self, references: list[Any]) -> AsyncIterator[tuple[int, Any]]:
        """Each result with its position, as it comes."""
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[_Done]()

        def deliver(done: _Done) -> None:
            # In a test, the loop may close before a cancelled task answers.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(inbox.put_nowait, done)

        with self._watching(references, deliver):
            for _ in range(len(references)):
                yield self._take(references, await inbox.get())

    def blocking_arrivals(self, references: list[Any]) -> Iterator[tuple[int, Any]]:
        """It needs no event loop, so a blocked one does not keep it from being interrupted."""
        inbox = queue.SimpleQueue[_Done]()
        with self._watching(references, inbox.put):
            for _ in range(len(references)):
                yield self._take(references, inbox.get())

    @contextlib.contextmanager
    def _watching(self, references: list[Any], wake: Callable[[_Done], object]) -> Iterator[None]:
        assert self._ray is not None
        with self._lock:
            if self._stopped is not None:
                raise RunCancelled(self._stopped)
            self._waiters.append(wake)
        try:
            for index, reference in enumerate(references):
                self._ray.result(reference).add_done_callback(_with_position(index, wake))
            yield
        finally:
            with self._lock:
                self._waiters.remove(wake)

    def _take(self, references: list[Any], done: _Done) -> tuple[int, Any]:
        if done is None or self._stopped is not None:
            raise RunCancelled(self._stopped)
        index, future = done
        # Ray keeps a result for as long as anything holds its reference.
        with self._lock:
            self._work.pop(id(references[index]), None)
        references[index] = None
        # Ray wraps it in an `Exception`, which a handler might catch.
        if waiting := waiting_in(getattr(future.exception(), "cause", None)):
            raise waiting
        return index, future.result()


def in_order(arrivals: Iterable[tuple[int, Any]], one: bool) -> Any:
    results = [result for _, result in sorted(arrivals, key=lambda arrival: arrival[0])]
    return results[0] if one else results


def _with_position(index: int, wake: Callable[[_Done], object]) -> Callable[[Future[Any]], object]:
    return lambda future: wake((index, future))
