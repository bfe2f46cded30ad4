"""Reads objects into the models of the `kubernetes` package, and checks dicts against them.

Those models forbid unknown fields and require others, and a newer server may break either rule. So
a read validates nothing: a missing field is `None`, and an unknown one is kept for `to_wire`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from rayconcile.kube.built_in import client_class, kind_of_class
from rayconcile.kube.kinds import Kind, Object
from rayconcile.model.wire import UNKNOWN_FIELDS, is_client_class

M = TypeVar("M", bound=BaseModel)


class _Field(NamedTuple):
    name: str
    is_map: bool
    item: Any
    """The class of its value, or of each item of a list or map. `None` is plain JSON."""


def client_kind(model: type) -> Kind | None:
    generated = (one for one in model.__mro__ if one.__module__.startswith("kubernetes."))
    first = next(generated, None)
    return kind_of_class(first.__name__) if first and is_client_class(first) else None


def read_client_model(model: type[M], obj: Object) -> M:
    """It shares free-form values with `obj`."""
    fields, values, unknown = _fields(model), dict[str, Any](), dict[str, Any]()
    for key, value in obj.items():
        if (field := fields.get(key)) is None:
            unknown[key] = value
        elif field.is_map and isinstance(value, dict):
            values[field.name] = {name: _read(field.item, item) for name, item in value.items()}
        else:
            values[field.name] = _read(field.item, value)
    instance = model.model_construct(set(values), **dict.fromkeys(_required(model)) | values)
    if unknown:
        vars(instance)[UNKNOWN_FIELDS] = unknown
    return instance


def unknown_fields(model: Any, value: Any, path: str = "") -> Iterator[tuple[str, list[str]]]:
    """The path of each field that the model lacks, with the names that it has there."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from unknown_fields(model, item, f"{path}[{index}]")
    elif isinstance(value, dict) and is_client_class(model):
        fields = _fields(model)
        for key, item in value.items():
            if (field := fields.get(key)) is None:
                yield f"{path}.{key}".lstrip("."), list(fields)
            elif not field.is_map:
                yield from unknown_fields(field.item, item, f"{path}.{key}")


def _read(kind: Any, value: Any) -> Any:
    if isinstance(value, list):
        return [_read(kind, item) for item in value]
    if kind is datetime:
        with suppress(TypeError, ValueError):
            return datetime.fromisoformat(value)
    elif kind is not None and isinstance(value, dict):
        return read_client_model(kind, value)
    return value


@lru_cache(maxsize=1024)
def _fields(model: Any) -> dict[str, _Field]:
    """By key on the wire."""
    declared = getattr(model, "model_fields", {})
    # A field such as `from` has one name in `attribute_map`, and another for pydantic.
    names = {field.serialization_alias: name for name, field in declared.items()}
    fields = {}
    for name, key in model.attribute_map.items():
        outer, *_, inner = re.findall(r"\w+", model.openapi_types[name]) * 2
        item = datetime if inner == "datetime" else client_class(inner)
        fields[key] = _Field(names.get(key, name), outer.lower() == "dict", item)
    return fields


@lru_cache(maxsize=1024)
def _required(model: type[BaseModel]) -> list[str]:
    return [name for name, field in model.model_fields.items() if field.is_required()]
