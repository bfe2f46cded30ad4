"""Tells a `default_factory` that always gives one value from one that does not."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import Any

from rayconcile.model.wire import to_wire

_CALLS = 32
_OUTSIDE = {
    *("now", "utcnow", "today", "time", "time_ns", "random", "secrets", "uuid"),
    *("os", "posix", "environ", "getenv", "socket", "_socket", "platform", "getpass"),
}
"""Names and modules that read a clock, chance or the machine. Repeated calls may not show that."""


def constant_of(factory: Callable[..., Any]) -> Any:
    """Its value as on the wire, or `None` if that may differ from call to call."""
    if _OUTSIDE & set(_names(factory, set())):
        return None
    try:
        first, *others = (to_wire(factory()) for _ in range(_CALLS))
    except Exception:
        # It takes the other fields, or works only where the operator runs.
        return None
    return first if all(other == first for other in others) else None


def _names(value: Any, seen: set[int]) -> Iterator[str]:
    """Its own name and module, and those of whatever its code refers to."""
    if id(value) in seen or not (callable(value) or inspect.ismodule(value)):
        return
    seen.add(id(value))
    yield from (str(getattr(value, key, "")) for key in ("__name__", "__module__"))
    if isinstance(value, partial):
        yield from _names(value.func, seen)
    elif inspect.isfunction(function := getattr(value, "__func__", value)):
        used = set(_used(function.__code__))
        referred = [function.__globals__.get(name) for name in used]
        referred += inspect.getclosurevars(function).nonlocals.values()
        yield from used
        yield from (name for one in referred for name in _names(one, seen))


def _used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for one in code.co_consts if inspect.iscode(one) for name in _used(one))
