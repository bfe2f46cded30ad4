"""Where a map's calls run: as tracked Ray tasks, or in threads where there is no Ray."""

import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from rayconcile.api.tracking import Request, Tracker
from rayconcile.errors import ConfigError

_FEWEST_TASKS = 32
_THREADS = 4
"""More that compute would delay the renewal of the Lease."""


class Calls(Protocol):
    @property
    def usual_limit(self) -> int:
        """How many to keep in flight, unless the author says."""

    def running(self, in_flight: int) -> int: ...
    def start(self, value: Any) -> Future[Any]: ...
    def cancel(self) -> None: ...


def calls_of(function: Any, tracker: Tracker) -> Calls:
    if not (callable(function) or hasattr(function, "remote")):
        raise TypeError(f"ctx.map takes a function first, not a {type(function).__name__}")
    if inspect.iscoroutinefunction(function):
        raise TypeError("ctx.map takes a plain def or a Ray function, not an async def")
    if (submit := tracker.submitter(function)) is not None:
        return _Tasks(submit, tracker)
    if not hasattr(function, "remote"):
        return _Threads(function)
    if (plain := inspect.unwrap(function.remote)) is function.remote:
        raise ConfigError(
            "without Ray, ctx.map takes a function, with or without @ray.remote; "
            "an actor's method or `.options()` needs runtime='ray'"
        )
    return _Threads(plain)


def name_of(function: Any) -> str:
    inner = inspect.unwrap(getattr(function, "remote", getattr(function, "func", function)))
    name: str = getattr(inner, "__name__", "remote")
    return "map" if name == "remote" else name


class _Tasks:
    def __init__(self, submit: Callable[[Any], Any], tracker: Tracker) -> None:
        self._submit, self._tracker = submit, tracker
        self._references: dict[Future[Any], Any] = {}
        self._request: Request | None = None

    @property
    def usual_limit(self) -> int:
        # Twice, so that Ray has the next task at hand, and its autoscaler sees a demand.
        return max(_FEWEST_TASKS, 2 * self._capacity(0))

    def running(self, in_flight: int) -> int:
        """Ray does not tell a task's owner when it starts, so this is as many as fit."""
        return min(in_flight, self._capacity(in_flight))

    def start(self, value: Any) -> Future[Any]:
        [reference] = self._tracker.references([self._submit(value)])
        self._request = self._request or self._tracker.request_of(reference)
        future = self._tracker.result(reference)
        self._references[future] = reference
        future.add_done_callback(self._forget)
        return future

    def cancel(self) -> None:
        self._tracker.end(list(self._references.values()))

    def _forget(self, future: Future[Any]) -> None:
        self._tracker.release(self._references.pop(future))

    def _capacity(self, otherwise: int) -> int:
        known = self._request.capacity if self._request else None
        return otherwise if known is None else known


class _Threads:
    usual_limit = _THREADS

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def running(self, in_flight: int) -> int:
        return in_flight

    def start(self, value: Any) -> Future[Any]:
        future = Future[Any]()

        def call() -> None:
            try:
                future.set_result(self._function(value))
            except BaseException as error:
                future.set_exception(error)

        # Not a pool, whose threads would keep the process from ending.
        threading.Thread(target=contextvars.copy_context().run, args=[call], daemon=True).start()
        return future

    def cancel(self) -> None:
        """A thread cannot be stopped. Its result is dropped."""
