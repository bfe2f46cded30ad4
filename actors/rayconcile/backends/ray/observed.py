"""Lets `rayconcile chaos` and tracing see the Ray work that a run starts, tracked or not."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol

from rayconcile.backends.ray import internals
from rayconcile.observe import tracing


class Observer(Protocol):
    """It travels with each task."""

    def task(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Surrounds a task, in the process that runs it."""

    def call(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Lasts from a call of an actor's method until its answer, in the caller's process."""


_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@dataclass(frozen=True)
class _Observers:
    """What travels with one task."""

    observer: Observer | None
    parent: tracing.Parent | None

    @classmethod
    def now(cls) -> "_Observers | None":
        observer, parent = _observer.get(), tracing.current_parent()
        return cls(observer, parent) if observer or parent else None

    @contextlib.contextmanager
    def task(self, name: str) -> Iterator[None]:
        install()
        with contextlib.ExitStack() as stack:
            if self.parent is not None:
                stack.enter_context(self.parent.task(name))
            if self.observer is not None:
                stack.enter_context(observing(self.observer))
                stack.enter_context(self.observer.task(name))
            yield

    def call(self, name: str) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for one in filter(None, (self.parent, self.observer)):
            stack.enter_context(one.call(name))
        return stack


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """It sees what the block submits, and what those tasks submit in turn."""
    install()
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


@functools.cache
def install() -> None:
    internals.before_each_task(_observed)
    internals.after_each_actor_call(_observe)


def _observed(call: internals.TaskCall) -> internals.TaskCall:
    if (observer := _Observers.now()) is None or call.name.startswith("rayconcile."):
        return call
    return replace(call, remote=_twin(call.remote), args=(observer, *call.args))


def _observe(call: internals.ActorCall) -> None:
    observer, answer = _Observers.now(), call.answer
    if observer is not None and answer and not call.module.startswith("rayconcile."):
        last = answer[-1] if isinstance(answer, list) else answer
        pending = observer.call(f"{call.actor}.{call.method}")
        final = last.completed() if hasattr(last, "completed") else last
        final.future().add_done_callback(lambda _: pending.close())


@functools.cache
def _twin(remote: Any) -> Any:
    return internals.with_function(remote, _surrounded(internals.function_of(remote)))


def _surrounded(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__

    def returns(observer: _Observers, /, *args: Any, **kwargs: Any) -> Any:
        with observer.task(name):
            return function(*args, **kwargs)

    def yields(observer: _Observers, /, *args: Any, **kwargs: Any) -> Any:
        with observer.task(name):
            yield from function(*args, **kwargs)

    chosen = yields if inspect.isgeneratorfunction(function) else returns
    # Ray names a task, and its errors, by these.
    for attribute in ("__module__", "__name__", "__qualname__"):
        setattr(chosen, attribute, getattr(function, attribute))
    return chosen
