"""Says where an object is in the author's modules, so that another process can find its own.

Pickle knows only names at the top of a module. An address also reaches a lambda that was given to
a decorator, or the function inside a `@ray.remote`.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

from ray.actor import ActorClass
from ray.remote_function import RemoteFunction

from rayconcile.api.operator import Operator
from rayconcile.backends.ray import internals
from rayconcile.errors import ConfigError

_CONTAINERS = (list, tuple, dict)
_PLAIN = (type(None), bool, int, float, str, bytes, set, frozenset, *_CONTAINERS)


class Address(NamedTuple):
    module: str
    steps: tuple[Any, ...]
    label: str
    """What was there in the process that gave the address."""

    def find(self, module: ModuleType) -> Any:
        found: Any = module
        try:
            for step in self.steps:
                found = _parts(found)[step]
            if _label(found) == self.label:
                return found
        except KeyError:
            pass
        raise ConfigError(
            f"{module.__file__} does not define {self.label} at "
            f"{'.'.join(map(str, self.steps))} here, as it did in the driver; "
            "make its top level declare the same things on every Ray node"
        )


class Addresses:
    """Of the author's objects. Plain data and Rayconcile's own objects have none: they are copied,
    and so keep what the config file and the flags made of them.
    """

    def __init__(self, owns: Callable[[str], bool], modules: Iterable[ModuleType]) -> None:
        self._owns = owns
        # Each object is kept, so that its id stays its own.
        self._seen: dict[int, tuple[object, Address | None]] = {}
        variables = [(module, *item) for module in modules for item in list(vars(module).items())]
        # A controller's name is a better guide than a variable, which a loop may have set last.
        variables.sort(key=lambda variable: not issubclass(type(variable[2]), Operator))
        for module, name, value in variables:
            if type(value) not in _CONTAINERS and not name.startswith("__"):
                self._visit(value, module.__name__, (name,))

    def of(self, value: object) -> Address | None:
        return self._seen.get(id(value), (None, None))[1]

    def _visit(self, value: Any, module: str, steps: tuple[Any, ...]) -> None:
        # By `type`, since `isinstance` would wake a lazy object.
        kind = type(value)
        if id(value) in self._seen or issubclass(kind, ModuleType):
            return
        if issubclass(kind, type) and not self._owns(value.__module__):
            return
        copied = kind in _PLAIN or _is_ours(kind)
        address = None if copied else Address(module, steps, _label(value))
        self._seen[id(value)] = (value, address)
        for step, part in _parts(value).items():
            # A class's tables, such as pydantic's, go wherever the class does.
            if not (issubclass(kind, type) and type(part) in _CONTAINERS):
                self._visit(part, module, (*steps, step))


def _parts(value: Any) -> dict[Any, Any]:
    kind = type(value)
    if kind is dict:
        return dict(value)
    if kind in _CONTAINERS:
        names = [getattr(one, "name", None) if _is_ours(type(one)) else None for one in value]
        counts = Counter(names)
        return {
            name if name and counts[name] == 1 else index: one
            for index, (name, one) in enumerate(zip(names, value, strict=True))
        }
    if issubclass(kind, RemoteFunction):
        return {"function": internals.function_of(value)}
    if issubclass(kind, ActorClass):
        return {"class": internals.class_of(value)}
    if kind in (staticmethod, classmethod):
        return {"function": value.__func__}
    if issubclass(kind, type | ModuleType):
        return dict(vars(value))
    if _is_ours(kind) and dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    return dict(getattr(value, "__dict__", {})) if _is_ours(kind) else {}


def _is_ours(kind: type) -> bool:
    return not issubclass(kind, type) and kind.__module__.startswith("rayconcile.")


def _label(value: Any) -> str:
    named = issubclass(type(value), type) or type(value) is type(_label)
    return str(value.__qualname__) if named else f"a {type(value).__qualname__}"
