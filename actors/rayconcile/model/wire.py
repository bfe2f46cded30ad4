"""Whatever an author hands over as a manifest, patch or status, turned into plain JSON data."""

import copy
import dataclasses
import inspect
import math
import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import AliasChoices, AnyUrl, BaseModel, RootModel, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, to_jsonable_python

from rayconcile.kube import codec
from rayconcile.model.durations import write_duration

SPELLINGS = "_rayconcile_spellings"
"""In an instance's `__dict__`: the key that a field was read under, where that is unusual."""
UNKNOWN_FIELDS = "_rayconcile_unknown"
"""In the `__dict__` of a model of the `kubernetes` package: what the class has no field for."""

_WORD_BREAK = re.compile(r"(?<=[^_])_+([^_]|$)")
_FOREIGN = "\0foreign"
_DUMPED_LEVELS = 64
_TEXTUAL = (
    *(date, time, Decimal, UUID, PurePath, AnyUrl),
    *(IPv4Address, IPv4Network, IPv6Address, IPv6Network),
)


@lru_cache(maxsize=4096)
def camel_case(name: str) -> str:
    """`ready_replicas` gives `readyReplicas`, `from_` gives `from`, and `podIP` stays."""
    return _WORD_BREAK.sub(lambda match: match[1].upper(), name)


def wire_name(name: str, field: FieldInfo) -> str:
    """A model field's key on the wire: its alias if it has one, else its name in camelCase."""
    read = field.validation_alias
    choices = read.choices if isinstance(read, AliasChoices) else [read]
    aliases = (field.serialization_alias, field.alias, *choices)
    return next((alias for alias in aliases if isinstance(alias, str)), None) or camel_case(name)


def key_on_wire(model: BaseModel, name: str) -> str:
    """The key that this instance's field was read under, or else its `wire_name`."""
    spelt: str | None = vars(model).get(SPELLINGS, {}).get(name)
    return spelt or wire_name(name, type(model).model_fields[name])


def to_wire(value: object) -> Any:
    """A JSON-ready copy. Fields of models and dataclasses become camelCase; dict keys stay."""
    return _convert(value, "")


def _convert(value: Any, path: str) -> Any:
    if value is None or type(value) in (str, int, bool):
        return value
    try:
        if isinstance(value, Mapping):
            return {
                _key(key, path): item if type(item) is str else _convert(item, f"{path}.{key}")
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [_convert(item, f"{path}[{index}]") for index, item in enumerate(value)]
    except RecursionError:
        # Only free-form data nests deeper than the stack allows, and that is JSON already.
        return codec.loads(codec.dumps(value))
    if isinstance(value, set | frozenset):
        return _ordered([_convert(item, path) for item in value])
    if is_client_class(type(value)):
        known = ((key, getattr(value, name)) for name, key in value.attribute_map.items())
        fields = (*known, *vars(value).get(UNKNOWN_FIELDS, {}).items())
        return {key: _convert(item, f"{path}.{key}") for key, item in fields if item is not None}
    if isinstance(value, BaseModel):
        return _respell(value, _dump(value, path), path)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        kept = (
            field.name
            for field in dataclasses.fields(value)
            if getattr(value, field.name) is not None or field.default is not None
        )
        spelt = getattr(value, SPELLINGS, {})
        keys = {name: spelt.get(name) or camel_case(name) for name in kept}
        return _convert({key: getattr(value, name) for name, key in keys.items()}, path)
    return _scalar(value, path)


def _scalar(value: object, path: str) -> Any:
    if isinstance(value, Enum):
        return _convert(value.value, path)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, datetime):
        # The server insists on a zone. A naive time is local, as `datetime.now()` gives it.
        return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
    if isinstance(value, timedelta):
        return write_duration(value)
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if isinstance(value, _TEXTUAL):
        return to_jsonable_python(value)
    if inspect.isawaitable(value):
        remedy = "did you forget an `await`?"
    elif isinstance(value, bytes | bytearray):
        remedy = "Kubernetes holds bytes as text: use base64.b64encode(data).decode()"
    elif isinstance(value, float):
        remedy = "JSON has no NaN or infinity"
    else:
        remedy = "use dicts, lists, strings, numbers, dataclasses or pydantic models"
    raise TypeError(f"cannot send a {type(value).__name__}{_at(path)} to the API server; {remedy}")


def _key(key: object, path: str) -> str:
    if type(key) is str:
        return key
    plain = _convert(key, path)
    if type(plain) not in (str, int):
        raise TypeError(f"a key{_at(path)} is a {type(key).__name__}; keys must be strings")
    return str(plain)


def _at(path: str) -> str:
    return f" at {path.lstrip('.')}" if path else ""


def is_client_class(cls: object) -> bool:
    """Whether it is a model of the `kubernetes` package, told without the cost of importing it."""
    return hasattr(cls, "attribute_map") and hasattr(cls, "openapi_types")


def _ordered(items: list[Any]) -> list[Any]:
    # A set's order differs between processes, which would look like a change on every run.
    return sorted(items, key=repr)


def _dump(model: BaseModel, path: str) -> Any:
    try:
        try:
            return _pydantic_dump(model)
        except ValueError:
            # Pydantic stops at 255 levels, and a free-form field may be deeper.
            return _pydantic_dump(_cut(model, _DUMPED_LEVELS))
    except (PydanticSerializationError, UnicodeDecodeError) as error:
        name = type(model).__name__
        raise TypeError(f"cannot send the {name}{_at(path)} to the API server: {error}") from None


def _pydantic_dump(model: BaseModel) -> Any:
    # Types that pydantic does not know are left for `_respell`, which knows their path.
    return model.model_dump(
        mode="json", by_alias=False, round_trip=True, warnings=False, fallback=lambda _: _FOREIGN
    )


def _cut(value: Any, levels: int) -> Any:
    """A copy in which a dict or list below these levels is of a type unknown to pydantic."""
    if isinstance(value, dict | list) and levels <= 0:
        return object()
    if isinstance(value, dict):
        return {key: _cut(item, levels - 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_cut(item, levels - 1) for item in value)
    if isinstance(value, BaseModel) or (
        dataclasses.is_dataclass(value) and hasattr(value, "__dict__")
    ):
        value = copy.copy(value)
        for fields in (vars(value), getattr(value, "__pydantic_extra__", None) or {}):
            fields.update(_cut(fields, max(levels, 1)))
    return value


def _respell(value: Any, dumped: Any, path: str) -> Any:
    """Rename the keys of pydantic's own dump, so that the author's serializers still apply."""
    if isinstance(value, RootModel):
        return _respell(value.root, dumped, path)
    if dumped == _FOREIGN or is_client_class(type(value)):
        return _convert(value, path)
    if isinstance(dumped, dict):
        if isinstance(value, BaseModel):
            return _respell_model(value, dumped, path)
        if dataclasses.is_dataclass(value):
            return _convert(value, path)
        if isinstance(value, Mapping) and len(value) == len(dumped):
            return {
                key: _respell(value.get(key, item), plain, f"{path}.{key}")
                for item, (key, plain) in zip(value.values(), dumped.items(), strict=True)
            }
    elif isinstance(dumped, list):
        if isinstance(value, list | tuple | set | frozenset) and len(value) == len(dumped):
            pairs = enumerate(zip(value, dumped, strict=True))
            items = [_respell(item, plain, f"{path}[{index}]") for index, (item, plain) in pairs]
            return items if isinstance(value, list | tuple) else _ordered(items)
    elif isinstance(value, SecretStr | datetime | timedelta) and dumped == to_jsonable_python(
        value
    ):
        return _scalar(value, path)
    return dumped


def _respell_model(model: BaseModel, dumped: dict[str, Any], path: str) -> dict[str, Any]:
    fields, unknown = type(model).model_fields, model.__pydantic_extra__ or {}
    wire, spelt = {}, vars(model).get(SPELLINGS, {})
    for name, plain in dumped.items():
        if name not in fields:
            wire[name] = plain
            continue
        field, value = fields[name], getattr(model, name, None)
        key = spelt.get(name) or wire_name(name, field)
        item = _convert(value, path) if name in unknown else _respell(value, plain, f"{path}.{key}")
        # What says no more than its absence is left out, or an apply would come to own it.
        if item is None and field.default is None:
            continue
        if item in (None, "", [], {}) and name not in model.model_fields_set:
            continue
        wire[key] = item
    for key, value in unknown.items():
        if key not in wire or key not in fields:
            wire[key] = _convert(value, f"{path}.{key}")
    return wire
