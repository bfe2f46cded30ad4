"""Lets a server-side apply remove a field across versions.

The API server converts the object less the fields that the applier has dropped, and keeps each
field that comes back. A typed converter would bring them all back, as defaults. What is left out
here reads the same without, so no value can change by it.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from rayconcile.api.webhooks import ConverterSpec
from rayconcile.errors import ConfigError
from rayconcile.kube import codec
from rayconcile.kube.kinds import Object
from rayconcile.model.resource import Resource
from rayconcile.model.schema import structural_schema, subschemas


def without_refills(converter: ConverterSpec, given: Object, result: Object) -> Object:
    if "uid" not in given["metadata"]:
        return result
    fields = list(_optional_fields(given, _schema(converter.source_model)))
    # The server fills in every default of a whole object, so one that lacks any is a fragment.
    defaults = any("default" in field and key not in holder for holder, key, field in fields)
    empties = not any(
        key in holder and _is_empty(holder[key], field) for holder, key, field in fields
    )
    model = converter.target_model
    if model is None or not (defaults or empties):
        return result
    whole, removed = codec.dumps(result), False
    for holder, key, field in _optional_fields(result, _schema(model)):
        if key not in holder:
            continue
        if (defaults and "default" in field and codec.same(holder[key], field["default"])) or (
            empties and _is_empty(holder[key], field)
        ):
            del holder[key]
            removed = True
    if not removed:
        return result
    # The schema does not show what an absent list reads as: it may be `None`, or have items.
    kept: Object = codec.loads(whole)
    less, more = (vars(model.from_wire(one, lenient=True)) for one in (result, kept))
    return result if less == more else kept


@lru_cache(maxsize=512)
def _schema(model: type[Resource] | None) -> Object:
    try:
        schema = structural_schema(model) if model else {}
    except ConfigError:
        return {}
    fields = schema.get("properties", {}).items()
    return schema | {"properties": {k: v for k, v in fields if k not in ("metadata", "status")}}


def _optional_fields(value: Any, schema: Object) -> Iterator[tuple[Object, str, Object]]:
    """Each as the dict that may hold it, its key and its schema. The innermost come first."""
    if isinstance(value, dict) and "properties" in schema:
        for key, field in schema["properties"].items():
            yield from _optional_fields(value.get(key), field)
            if key not in schema.get("required", ()):
                yield value, key, field
    elif isinstance(value, dict | list) and (inner := subschemas(schema).get("[*]")):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _optional_fields(item, inner)


def _is_empty(value: Any, field: Object) -> bool:
    """A list or dict as a default factory makes it. An empty model may mean "switched on"."""
    return value in ([], {}) and "default" not in field and "properties" not in field
