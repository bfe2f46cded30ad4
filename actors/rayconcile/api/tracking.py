"""The Ray work that belongs to one run, and waits for it that the run's end interrupts."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from rayconcile.api.results import waiting_in
from rayconcile.errors import ConfigError, RunCancelled
from rayconcile.model.quantities import Shape, fits

SHORTEST_GRACE = 1.0
"""For the tasks of a lost term. That they get any also spares Ray starting a new process."""
current_tracker: ContextVar["Tracker | None"] = ContextVar("tracker", default=None)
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

    def submitter(self, function: Any) -> Callable[[Any], Any] | None:
        """What starts a task of `function` for one value. `None` if threads should do instead."""

    def nodes(self) -> Sequence[Mapping[str, float]]:
        """The resources of each live node. It may block."""

    def end(self, work: Sequence[Any], grace: Callable[[], float]) -> Future[None]:
        """Returns at once. The future is done when the work has stopped, or is given up on.

        `grace` says how long an interrupted task has to clean up. It may shrink meanwhile.
        """


class Map(Protocol):
    """A `ctx.map` of the run."""

    name: str
    total: int
    done: int
    failures: dict[Any, BaseException]

    @property
    def running(self) -> int: ...
    async def close(self) -> None: ...


@dataclass
class Request:
    """The resources that some of a run's tasks ask for."""

    task: str
    shape: Shape
    newest: int
    """The `id` of the newest such task's reference."""
    capacity: int | None = None
    """How many of them the cluster could hold, once that is known."""

    def measure(self, nodes: Sequence[Mapping[str, float]]) -> None:
        self.capacity = sum(fits(self.shape, node) for node in nodes)


class Tracker:
    """Any thread may call it."""

    def __init__(
        self,
        ray: RayWork | None,
        grace: Callable[[], float] = lambda: SHORTEST_GRACE,
        on_first_work: Callable[["Tracker"], object] | None = None,
    ) -> None:
        self.endings: list[Future[None]] = []
        self.maps: list[Map] = []
        self.checkpoints: set[str] = set()
        self._ray, self._grace = ray, grace
        self._on_first_work = on_first_work
        self._requests: dict[Shape, Request] = {}
        self._work: dict[int, Any] = {}
        self._waiters: list[Callable[[_Done], object]] = []
        self._stopped: str | None = None
        self._lock = threading.RLock()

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
        self._note_work()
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
            self._end(work)

    @property
    def is_stopped(self) -> bool:
        return self._stopped is not None

    def check(self) -> None:
        if self._stopped is not None:
            raise RunCancelled(self._stopped)

    def end(self, work: Sequence[Any]) -> None:
        """End a part of what is tracked."""
        with self._lock:
            self._end([one for one in work if self._work.pop(id(one), None) is not None])

    def release(self, reference: Any) -> None:
        """Ray keeps a result for as long as anything holds its reference."""
        with self._lock:
            self._work.pop(id(reference), None)

    def add_map(self, fan_out: Map) -> None:
        self.maps.append(fan_out)
        self._note_work()

    def submitter(self, function: Any) -> Callable[[Any], Any] | None:
        return self._ray.submitter(function) if self._ray else None

    def result(self, reference: Any) -> Future[Any]:
        assert self._ray is not None
        return self._ray.result(reference)

    def nodes(self) -> Sequence[Mapping[str, float]]:
        return self._ray.nodes() if self._ray else ()

    def note_request(self, reference: object, task: str, shape: Shape) -> None:
        """For each task that the run submits. One that asks for nothing always fits."""
        if shape:
            request = self._requests.setdefault(shape, Request(task, shape, 0))
            request.task, request.newest = task, id(reference)

    def request_of(self, newest: object) -> Request | None:
        return next((r for r in list(self._requests.values()) if r.newest == id(newest)), None)

    def open_requests(self) -> list[Request]:
        """If the newest task of a shape has ended, that shape fits."""
        return [one for one in list(self._requests.values()) if one.newest in self._work]

    def _note_work(self) -> None:
        with self._lock:
            call, self._on_first_work = self._on_first_work, None
        if call is not None:
            call(self)

    def _end(self, work: Sequence[Any]) -> None:
        if work and self._ray is not None:
            self.endings.append(self._ray.end(work, self._grace))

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
    def waking(self, wake: Callable[[_Done], object]) -> Iterator[None]:
        """`wake` is called with `None` if the run stops."""
        with self._lock:
            self.check()
            self._waiters.append(wake)
        try:
            yield
        finally:
            with self._lock:
                self._waiters.remove(wake)

    @contextlib.contextmanager
    def _watching(self, references: list[Any], wake: Callable[[_Done], object]) -> Iterator[None]:
        with self.waking(wake):
            for index, reference in enumerate(references):
                self.result(reference).add_done_callback(_with_position(index, wake))
            yield

    def _take(self, references: list[Any], done: _Done) -> tuple[int, Any]:
        if done is None or self._stopped is not None:
            raise RunCancelled(self._stopped)
        index, future = done
        self.release(references[index])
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
