"""Lets `rayconcile chaos` and tracing see the Ray work that a run starts, tracked or not.

Ray has no hook for this, so its two ways of submitting work are replaced, and only for those two.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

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
    from ray.actor import ActorHandle
    from ray.remote_function import RemoteFunction

    functions: Any = RemoteFunction
    actors: Any = ActorHandle
    submit, call_method = functions._remote, actors._actor_method_call

    @functools.cache
    def twin(remote: Any) -> Any:
        options = dict(remote._default_options)
        return functions(remote._language, _surrounded(remote._function), None, options)

    def submitted(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        observer = _Observers.now()
        if observer is not None and not self._function_name.startswith("rayconcile."):
            self, args = twin(self), (observer, *(args or ()))
        return submit(self, args, kwargs, **options)

    def called(self: Any, method_name: str, *args: Any, **options: Any) -> Any:
        answer = call_method(self, method_name, *args, **options)
        observer, actor = _Observers.now(), self._ray_actor_creation_function_descriptor
        if observer is not None and answer and not actor.module_name.startswith("rayconcile."):
            last = answer[-1] if isinstance(answer, list) else answer
            pending = observer.call(f"{actor.class_name}.{method_name}")
            final = last.completed() if hasattr(last, "completed") else last
            final.future().add_done_callback(lambda _: pending.close())
        return answer

    functions._remote, actors._actor_method_call = submitted, called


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
