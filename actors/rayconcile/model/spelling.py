"""Remembers a field that was read under another key than its usual one, such as `pg_hba`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, BaseModel, RootModel
from pydantic.fields import FieldInfo

from rayconcile.model.wire import SPELLINGS, camel_case, wire_name


def other_keys(name: str, field: FieldInfo) -> list[str]:
    """The keys that a field is also read under, in the order they are tried."""
    read = field.validation_alias
    choices = read.choices if isinstance(read, AliasChoices) else []
    keys = [key for key in (*choices, name) if isinstance(key, str)]
    return [key for key in keys if key != wire_name(name, field)]


def remember_spellings(value: Any, wire: Any) -> None:
    """`value` was read from `wire`."""
    if value is wire:
        # Free-form data holds no model, and may nest deeper than the stack allows.
        return
    if isinstance(value, RootModel):
        remember_spellings(value.root, wire)
    elif isinstance(wire, list) and isinstance(value, list | tuple | set | frozenset):
        if isinstance(value, set | frozenset) or len(value) != len(wire):
            # They cannot be paired, but the items of one list share a schema.
            shared = {k: v for item in wire if isinstance(item, dict) for k, v in item.items()}
            wire = [shared] * len(value)
        for item, source in zip(value, wire, strict=True):
            remember_spellings(item, source)
    elif isinstance(wire, dict) and isinstance(value, Mapping):
        for item, source in zip(value.values(), wire.values(), strict=False):
            remember_spellings(item, source)
    elif isinstance(wire, dict):
        for name, keys in _keys_by_field(value).items():
            if (key := next((key for key in keys if key in wire), None)) is None:
                continue
            if key != keys[0] and hasattr(value, "__dict__"):
                # Pydantic copies and pickles this entry, but neither compares nor shows it.
                vars(value)[SPELLINGS] = vars(value).get(SPELLINGS, {}) | {name: key}
            remember_spellings(getattr(value, name, None), wire[key])


def _keys_by_field(value: Any) -> dict[str, list[str]]:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        return {name: [wire_name(name, field), *other_keys(name, field)] for name, field in fields}
    if dataclasses.is_dataclass(value):
        return {one.name: [camel_case(one.name), one.name] for one in dataclasses.fields(value)}
    return {}
