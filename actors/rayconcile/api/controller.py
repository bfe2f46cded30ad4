"""What `@operator.controller` returns: the handler, still callable, with a place for its hooks."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast, overload

from rayconcile.api.plan import ControllerSpec, Enqueue, Finalizer, Handler, Plan
from rayconcile.api.results import Result
from rayconcile.errors import ConfigError
from rayconcile.kube.selectors import check_label_key

P = ParamSpec("P")
R = TypeVar("R")
Given = TypeVar("Given")
Reconciles = TypeVar("Reconciles")
Returned = TypeVar("Returned", bound=Result | Awaitable[Result])
H = TypeVar("H", bound=Handler)
S = TypeVar("S", bound=Callable[[Enqueue], Awaitable[None]])


class Method(functools.partial[Any]):
    """A hook that is a method of a class handler, so it needs the process's instance of `owner`.

    `None` stands for `self`, so that its signature is that of any other hook.
    """

    owner: type


class Controller(Generic[P, R]):
    def __init__(self, handler: Callable[P, R], spec: ControllerSpec, operator: str) -> None:
        functools.update_wrapper(self, handler, updated=())
        self._handler = handler
        self._spec = spec
        self._operator = operator
        for index, finalizer in enumerate(spec.finalizers):
            if _is_method(finalizer.handler, handler):
                method = Method(finalizer.handler, None)
                method.owner = cast(type, handler)
                spec.finalizers[index] = replace(finalizer, handler=method)
                if not hasattr(self, name := finalizer.handler.__name__):
                    setattr(self, name, method)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._handler(*args, **kwargs)

    @overload
    def finalizer(self, hook: H, /) -> H: ...
    @overload
    def finalizer(self, /, *, name: str) -> Callable[[H], H]: ...
    def finalizer(self, hook: Handler | None = None, /, *, name: str | None = None) -> Any:
        """Run `hook` before an object may go. The finalizer is attached and released for you.

        Its name is stored on objects, and is `<operator>.rayconcile.io/<controller>` by default.
        Give the old `name` when you rename either.
        """
        if hook is not None and not callable(hook):
            raise ConfigError(f"a finalizer's name is a keyword; write finalizer(name={hook!r})")
        stored = finalizer_name(self._operator, self._spec.name, name)

        def add(handler: H) -> H:
            self._spec.finalizers.append(Finalizer(stored, handler))
            return handler

        return add if hook is None else add(hook)

    def deleted(self, hook: H, /) -> H:
        """Run `hook` after an object is gone, or has left this controller's selector."""
        self._spec.deleted.append(hook)
        return hook

    def source(self, hook: S, /) -> S:
        """Run `async def hook(enqueue)` for as long as the replica lives, to report outside events.

        `await enqueue(name, namespace)` says whether the object was accepted.
        """
        self._spec.sources.append(hook)
        return hook


class Decorator(Protocol[Given]):
    """What `operator.controller(...)` returns. Its handler takes that kind's model."""

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, handler: type[Reconciles], /
    ) -> Controller[..., Reconciles]: ...
    @overload
    def __call__(
        self, handler: Callable[Concatenate[Given, P], Returned], /
    ) -> Controller[Concatenate[Given, P], Returned]: ...


def claim_methods(plan: Plan, spec: ControllerSpec) -> None:
    """A finalizer goes to its kind's first controller, unless it is a method of a later one."""
    for other in plan.controllers:
        if other is not spec and other.kind == spec.kind:
            own = [one for one in other.finalizers if _is_method(one.handler, spec.handler)]
            other.finalizers[:] = [one for one in other.finalizers if one not in own]
            spec.finalizers += own


def _is_method(hook: Handler, handler: object) -> bool:
    if not isinstance(handler, type) or not inspect.isfunction(hook):
        return False
    takes_self = len(inspect.signature(hook).parameters) > 2
    return takes_self and any(hook in vars(cls).values() for cls in handler.__mro__)


def finalizer_name(operator: str, owner: str, chosen: str | None) -> str:
    name = chosen or f"{operator}.rayconcile.io/{owner.strip('_')}"
    try:
        check_label_key(name)
    except ConfigError as error:
        raise ConfigError(f"{name!r} cannot name a finalizer: {error}") from None
    if "/" not in name:
        raise ConfigError(f"the finalizer {name!r} needs a domain, as in 'example.com/{name}'")
    return name


def spec_of(controller: Controller[..., Any]) -> ControllerSpec:
    return controller._spec
