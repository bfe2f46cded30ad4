"""A server-side apply, done here for an object whose planned state the server does not have.

The object's `managedFields` tell which lists have keys, and which maps are atomic.
"""

import json
from typing import Any

from rayconcile.children.fields import applied_by, held_by, minus, union
from rayconcile.kube.kinds import Object
from rayconcile.model.diff import without_bookkeeping


def applied(current: Object, manifest: Object, manager: str) -> Object:
    mine, shape = applied_by(current, manager), dict[str, Any]()
    entries = current["metadata"].get("managedFields") or []
    for entry in entries:
        shape = union(shape, held_by(entry))
    manifest = without_bookkeeping(manifest)
    fields, others = _fields(manifest, shape), [one for one in entries if one is not mine]
    dropped = minus(held_by(mine), fields)
    for entry in others:
        dropped = minus(dropped, held_by(entry))
    after: Object = _overlaid(_without(current, dropped), manifest, shape)
    fields = minus(fields, _NOBODYS)
    entry = {"manager": manager, "operation": "Apply", "apiVersion": manifest["apiVersion"]}
    after["metadata"]["managedFields"] = [*others, entry | {"fieldsV1": fields}]
    return after


_NOBODYS: Object = {
    "f:apiVersion": {},
    "f:kind": {},
    "f:metadata": {"f:name": {}, "f:namespace": {}},
}


def _label(item: Any, shape: Object) -> str | None:
    """How `managedFields` names this item of a list. `None` if the list is atomic."""
    if any(label.startswith("v:") for label in shape):
        return f"v:{json.dumps(item)}"
    keys = {label: json.loads(label[2:]) for label in shape if label.startswith("k:")}
    if not keys or not isinstance(item, dict):
        return None
    # A manifest may leave out a key that the server defaults, such as a port's protocol.
    own = next(iter(keys.values()))
    same = (label for label, key in keys.items() if key.items() <= (key | item).items())
    made = {name: item.get(name, default) for name, default in own.items()}
    return next(same, None) or f"k:{json.dumps(made, separators=(',', ':'))}"


def _fields(value: Any, shape: Object | None) -> Object:
    if isinstance(value, dict) and shape != {}:
        known = shape or {}
        return {f"f:{key}": _fields(item, known.get(f"f:{key}")) for key, item in value.items()}
    fields: Object = {}
    for item in value if isinstance(value, list) and shape else ():
        if shape and (label := _label(item, shape)):
            inner = _fields(item, shape.get(label) or None)
            fields[label] = {".": {}, **inner} if inner else {}
    return fields


def _without(value: Any, dropped: Object) -> Any:
    if isinstance(value, list):
        items = ((item, dropped.get(_label(item, dropped) or "")) for item in value)
        return [
            item if gone is None else _without(item, gone)
            for item, gone in items
            if gone is None or (gone and "." not in gone)
        ]
    if not isinstance(value, dict):
        return value
    rest = {}
    for key, item in value.items():
        if (gone := dropped.get(f"f:{key}")) is None:
            rest[key] = item
        elif gone and (inner := _without(item, gone)):
            rest[key] = inner
    return rest


def _overlaid(live: Any, wanted: Any, shape: Object | None) -> Any:
    if isinstance(live, dict) and isinstance(wanted, dict) and shape != {}:
        known = shape or {}
        new = {
            key: _overlaid(live.get(key), item, known.get(f"f:{key}"))
            for key, item in wanted.items()
        }
        return {key: item for key, item in (live | new).items() if item is not None}
    if not (isinstance(live, list) and isinstance(wanted, list) and shape):
        return wanted
    items = {_label(item, shape): item for item in live}
    for item in wanted:
        if (label := _label(item, shape)) is None:
            return wanted
        items[label] = _overlaid(items.get(label), item, shape.get(label) or None)
    return list(items.values())


def merge_patch_between(before: Object, after: Object) -> Object:
    patch: Object = {key: None for key in before if key not in after}
    for key, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            patch |= {key: inner} if (inner := merge_patch_between(before[key], value)) else {}
        elif key not in before or json.dumps(before[key]) != json.dumps(value):
            patch[key] = value
    return patch
