"""Where a map's calls run: as tracked Ray tasks, or in threads where there is no Ray."""

import contextvars
import functools
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, cast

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
    inner = function.func if isinstance(function, functools.partial) else function
    if not (callable(inner) or hasattr(inner, "remote")):
        raise TypeError(f"ctx.map takes a function first, not a {type(function).__name__}")
    if inspect.iscoroutinefunction(inner):
        raise TypeError("ctx.map takes a plain def or a Ray function, not an async def")
    if _is_submission(inner):
        raise TypeError("ctx.map submits the tasks itself; leave out the function's `.remote`")
    if not hasattr(inner, "remote"):
        submit = tracker.submitter(function)
        return _Threads(function) if submit is None else _Tasks(submit, tracker)
    if (submit := tracker.submitter(inner)) is not None:
        return _Tasks(_bound_like(function, submit), tracker)
    if not inspect.isfunction(inner.remote):
        raise ConfigError(
            "without Ray, ctx.map takes a function, with or without @ray.remote; "
            "an actor's method or `.options()` needs runtime='ray'"
        )
    # One layer only, since the author's own decorators are below it.
    return _Threads(_bound_like(function, cast(Any, inner.remote).__wrapped__))


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    name: str = getattr(getattr(function, "remote", function), "__name__", "remote")
    return "map" if name == "remote" else name


def _is_submission(function: Any) -> bool:
    """Ray gives `train.remote` the name and the module of `train`, but not its globals."""
    home = getattr(function, "__globals__", {}).get("__name__")
    return home in ("ray.remote_function", "ray.actor")


def _bound_like(partial: Any, function: Callable[..., Any]) -> Callable[[Any], Any]:
    if not isinstance(partial, functools.partial):
        return function
    return functools.partial(function, *partial.args, **partial.keywords)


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
