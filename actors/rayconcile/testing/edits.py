"""Patches and applies on plain dicts, for the recorder, which has no API server to do them."""

import copy
from typing import Any

from rayconcile.errors import ApiError
from rayconcile.kube.codec import same
from rayconcile.kube.kinds import Object

_UNOWNED = ("name", "namespace", "uid", "resourceVersion", "generation", "managedFields")


def merge_patch(target: Any, patch: Any) -> Any:
    """RFC 7386."""
    if not isinstance(patch, dict):
        return copy.deepcopy(patch)
    merged = dict(target) if isinstance(target, dict) else {}
    for name, value in patch.items():
        if value is None:
            merged.pop(name, None)
        else:
            merged[name] = merge_patch(merged.get(name), value)
    return merged


def fields_in(obj: Object) -> Object:
    """Its fields, as `managedFields` names them. A list is one field, except that of owners."""

    def tree(value: Any) -> Object:
        return {f"f:{k}": tree(v) for k, v in value.items()} if isinstance(value, dict) else {}

    meta = {k: v for k, v in (obj.get("metadata") or {}).items() if k not in _UNOWNED}
    fields = tree({k: v for k, v in obj.items() if k not in ("apiVersion", "kind", "metadata")})
    if meta:
        fields["f:metadata"] = tree(meta)
    if owners := meta.get("ownerReferences"):
        keys: Object = {f'k:{{"uid":"{owner.get("uid")}"}}': {} for owner in owners}
        fields["f:metadata"]["f:ownerReferences"] = keys
    return fields


def without(live: Object, fields: Object) -> Object:
    """`live`, less these managed fields."""
    rest = {}
    for name, value in live.items():
        if f"f:{name}" not in fields:
            rest[name] = value
        elif isinstance(value, dict) and (inner := without(value, fields[f"f:{name}"])):
            rest[name] = inner
    return rest


def overlaid(live: Any, manifest: Any) -> Any:
    """What an apply adds. Lists are replaced, and `None` is a value like any other."""
    if not (isinstance(live, dict) and isinstance(manifest, dict)):
        return copy.deepcopy(manifest)
    return live | {name: overlaid(live.get(name), value) for name, value in manifest.items()}


def changes(before: Object, after: Object) -> Object:
    """The fields that `after` adds or changes."""
    changed: Object = {}
    for name, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(name), dict):
            changed |= {name: inner} if (inner := changes(before[name], value)) else {}
        elif name not in before or not same(before[name], value):
            changed[name] = value
    return changed


def json_patch(target: Object, patch: list[Object]) -> Object:
    """RFC 6902. Like the API server, it answers a step that fails with 422."""
    root = {"": copy.deepcopy(target)}
    for number, step in enumerate(copy.deepcopy(patch), start=1):
        try:
            _perform(root, step)
        except (LookupError, TypeError, ValueError, AttributeError):
            # Not the step itself, whose value may be a Secret's.
            where = f"step {number}, on {step.get('path')!r}"
            raise ApiError(422, "Invalid", f"the JSON patch failed at {where}") from None
    return root[""]


def _perform(root: Object, step: Object) -> None:
    operation = step["op"]
    if operation in ("move", "copy"):
        holder, key = _locate(root, step["from"])
        value = holder.pop(key) if operation == "move" else copy.deepcopy(holder[key])
        step, operation = {**step, "value": value}, "add"
    holder, key = _locate(root, step["path"])
    if operation == "test":
        if not same(holder.get(key) if isinstance(holder, dict) else holder[key], step["value"]):
            raise ValueError("the test failed")
    elif operation not in ("add", "remove", "replace"):
        raise ValueError("no such operation")
    if operation in ("remove", "replace"):
        del holder[key]
    if operation in ("add", "replace") and isinstance(holder, list):
        holder.insert(key, step["value"])
    elif operation in ("add", "replace"):
        holder[key] = step["value"]


def _locate(root: Object, pointer: str) -> tuple[Any, Any]:
    holder: Any = None
    key: Any = None
    for part in pointer.split("/"):
        holder = root if holder is None else holder[key]
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(holder, list):
            key = len(holder) if key == "-" else range(len(holder) + 1)[int(key)]
    return holder, key
