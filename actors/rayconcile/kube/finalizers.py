"""Which field managers hold an object's finalizers, as its `managedFields` say."""

import functools
import json
from collections.abc import Collection
from typing import TypeAlias

from rayconcile.kube.kinds import Object

Holds: TypeAlias = frozenset[tuple[str, str]]
"""Pairs of a finalizer and a manager. Each finalizer that is present is paired with `PRESENT`."""
PRESENT = ""
_NONE: Holds = frozenset()
_LIST = "f:finalizers"


def holds_of(meta: Object) -> Holds:
    if not (names := meta.get("finalizers")):
        return _NONE
    pairs = [(name, PRESENT) for name in names]
    for entry in meta.get("managedFields") or ():
        if held := _held(entry):
            pairs += ((name, entry.get("manager", "")) for name in names if _field(name) in held)
    return _shared(frozenset(pairs))


def with_holders(
    obj: Object, name: str, add: Collection[str], remove: Collection[str], now: str
) -> list[Object]:
    """Its `managedFields`, with other holders for one finalizer. They hold finalizers alone."""
    entries, field = [], _field(name)
    fields: dict[str, Object] = {manager: {field: {}} for manager in add}
    fields |= {manager: {} for manager in remove}
    for entry in obj["metadata"].get("managedFields") or ():
        if entry.get("manager") in fields:
            fields[entry["manager"]] |= {one: {} for one in _held(entry) if one not in (".", field)}
        else:
            entries.append(entry)
    head = {"operation": "Update", "apiVersion": obj["apiVersion"], "fieldsType": "FieldsV1"}
    return entries + [
        {**head, "manager": manager, "time": now, "fieldsV1": {"f:metadata": {_LIST: held}}}
        for manager, held in fields.items()
        if held
    ]


def _held(entry: Object) -> Object:
    held: Object = (entry.get("fieldsV1") or {}).get("f:metadata", {}).get(_LIST, {})
    return held


@functools.lru_cache(256)
def _field(name: str) -> str:
    return f"v:{json.dumps(name)}"


@functools.lru_cache(256)
def _shared(holds: Holds) -> Holds:
    """Most objects of a kind have the same, and a store keeps one for each object."""
    return holds
