"""The names that an object refers to, and the values that an index files it under."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from rayconcile.errors import ConfigError
from rayconcile.kube.kinds import Kind, Object
from rayconcile.model.resource import Model, read_as

_STEP = r"[-\w]+(?:\[\*?\])?"
_PATH = re.compile(rf"\.?({_STEP}(?:\.{_STEP})*)", re.ASCII)


@dataclass(frozen=True)
class IndexSpec:
    kind: Kind
    name: str
    function: Callable[[Any], Any]
    model: Model | None

    def values_of(self, obj: Object) -> list[str]:
        view = read_as(self.model, obj, lenient=True)
        return [index_value(value) for value in several(self.function(view))]

    def files(self, obj: Object, value: str) -> bool:
        """An object on which the function fails is filed under nothing."""
        try:
            return value in self.values_of(obj)
        except Exception:
            return False


def index_named(indexes: Iterable[IndexSpec], kind: Kind, name: str) -> IndexSpec:
    known = {index.name: index for index in indexes if index.kind == kind}
    if name not in known:
        others = f", or use one of {', '.join(known)}" if known else ""
        raise ConfigError(f"{kind} has no index {name!r}; declare it with operator.index{others}")
    return known[name]


def index_value(value: object) -> str:
    """An enum is filed under its value, and a number under its digits."""
    return str(getattr(value, "value", value))


def several(values: Any) -> list[Any]:
    """Forgives a lone value where a list belongs, and leaves out `None`."""
    lone = isinstance(values, str | Mapping | BaseModel) or not isinstance(values, Iterable)
    return [value for value in ([values] if lone else values) if value is not None]


def check_path(text: str) -> str:
    if (
        match := _PATH.fullmatch(text.strip().removeprefix("{{").removesuffix("}}").strip())
    ) is None:
        raise ValueError(f"is {text!r}; give a field such as spec.secretName")
    return re.sub(r"\[\*?\]", "", match[1])


def at_path(obj: Object, path: str) -> list[Any]:
    """A list on the way stands for each of its items."""
    found: list[Any] = [obj]
    for step in path.split("."):
        found = [one for at in found if isinstance(at, dict) for one in several(at.get(step))]
    return found


def reference_texts(references: Iterable[Any]) -> Iterator[str]:
    """Each is `name`, `namespace/name`, or something with a name and perhaps a namespace."""
    for reference in references:
        if not isinstance(reference, str):
            fields = reference if isinstance(reference, Mapping) else vars(reference)
            reference = "/".join(filter(None, (fields.get("namespace"), fields["name"])))
        if reference:
            yield reference
