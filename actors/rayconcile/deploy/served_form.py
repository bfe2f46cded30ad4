"""What the API server makes of a stored object each time that it reads one.

It drops the fields that the CRD lacks, and the nulls that it forbids. Then it fills in defaults.
"""

from collections.abc import Iterator
from typing import Any

from rayconcile.kube.kinds import Object
from rayconcile.model.schema_keys import PRESERVE

_EMBEDDED = "x-kubernetes-embedded-resource"
_HEADER = ("apiVersion", "kind", "metadata")


def as_served(obj: Object, schema: Object) -> Object:
    """It shares values with both arguments, and changes neither."""
    served: Object = served_value(obj, schema | {_EMBEDDED: True})
    return served


def dropped_fields(obj: Object, schema: Object) -> Iterator[tuple[str, Any]]:
    """The path and value of each field that the schema has no room for."""
    return _dropped(obj, schema | {_EMBEDDED: True}, "")


def served_value(value: Any, schema: Object) -> Any:
    if isinstance(value, list) and "items" in schema:
        return [served_value(item, schema["items"]) for item in value]
    if not isinstance(value, dict):
        return value
    served = {}
    for name, item in value.items():
        if (inner := _schema_of(name, schema)) is None:
            if _is_kept(name, schema):
                served[name] = item
        elif item is not None or inner.get("nullable"):
            served[name] = served_value(item, inner)
    for name, inner in schema.get("properties", {}).items():
        if name not in served and "default" in inner:
            served[name] = served_value(inner["default"], inner)
    return served


def field_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _dropped(value: Any, schema: Object, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and "items" in schema:
        for item in value:
            yield from _dropped(item, schema["items"], f"{path}[*]")
    for name, item in value.items() if isinstance(value, dict) else ():
        if (inner := _schema_of(name, schema)) is not None:
            place = field_path(path, name) if "properties" in schema else f"{path}[*]"
            yield from _dropped(item, inner, place)
        elif not _is_kept(name, schema):
            yield field_path(path, name), item


def _schema_of(name: str, schema: Object) -> Object | None:
    if name in _HEADER and schema.get(_EMBEDDED):
        return None
    inner = schema.get("properties", {}).get(name, schema.get("additionalProperties"))
    return inner if isinstance(inner, dict) else None


def _is_kept(name: str, schema: Object) -> bool:
    return bool(schema.get(PRESERVE) or (name in _HEADER and schema.get(_EMBEDDED)))
