"""Lets a server-side apply remove a field across versions.

The API server converts the object less the fields that the applier has dropped, and keeps each
field that comes back. A typed converter would bring them all back, as defaults. What is left out
here reads the same without, so no value can change by it.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypeAlias

from pydantic import BaseModel

from rayconcile.api.webhooks import ConverterSpec
from rayconcile.errors import ConfigError
from rayconcile.kube import codec
from rayconcile.kube.kinds import Object
from rayconcile.model.resource import Resource
from rayconcile.model.schema import structural_schema, subschemas
from rayconcile.model.schema_keys import PRESERVE
from rayconcile.webhook.stand_ins import completed

_Field: TypeAlias = tuple[Object, str, Object]
"""The dict that may hold a field, its key and its schema."""


def without_refills(converter: ConverterSpec, given: Object, result: Object) -> Object:
    model = converter.target_model
    if model is None:
        return result
    for holder, key, field in _fields(result, schema_of(model)):
        # A dict that a converter builds has `None` for what it was not given. The server drops it.
        if holder.get(key, "") is None and not field.get("nullable") and "type" in field:
            del holder[key]
    source = converter.source_model
    # A missing `spec` lacks its defaults too.
    fields = list(_optional_fields(completed(given, schema_of(source), 0), source))
    # The server fills in every default of a whole object, so one that lacks any is a fragment.
    defaults = any("default" in field and key not in holder for holder, key, field in fields)
    empties = not any(
        key in holder and _is_empty(holder[key], field) for holder, key, field in fields
    )
    if not (defaults or empties):
        return result
    whole, removed = codec.dumps(result), False
    for holder, key, field in _optional_fields(result, model):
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
    less, more = (model.from_wire(one, lenient=True) for one in (result, kept))
    return result if _equal(less, more) else kept


@lru_cache(maxsize=512)
def schema_of(model: type[Resource] | None) -> Object:
    try:
        schema = structural_schema(model) if model else {}
    except ConfigError:
        return {}
    # A Resource reads unknown fields, but its CRD has none.
    return {key: value for key, value in schema.items() if key != PRESERVE}


def _optional_fields(obj: Object, model: type[Resource] | None) -> Iterator[_Field]:
    schema = schema_of(model)
    fields = schema.get("properties", {}).items()
    body = {key: field for key, field in fields if key not in ("metadata", "status")}
    return _fields(obj, schema | {"properties": body}, required=False)


def _fields(value: Any, schema: Object, required: bool = True) -> Iterator[_Field]:
    """The innermost come first."""
    if isinstance(value, dict) and "properties" in schema:
        for key, field in schema["properties"].items():
            yield from _fields(value.get(key), field, required)
            if required or key not in schema.get("required", ()):
                yield value, key, field
    elif isinstance(value, dict | list) and (inner := subschemas(schema).get("[*]")):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _fields(item, inner, required)


def _equal(one: Any, other: Any) -> bool:
    """As `==`, at any depth, and whichever fields were set."""
    pending = [(one, other)]
    while pending:
        a, b = (dict(side) if isinstance(side, BaseModel) else side for side in pending.pop())
        if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
            pending += [(value, b[key]) for key, value in a.items()]
        elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            pending += zip(a, b, strict=True)
        elif a != b:
            return False
    return True


def _is_empty(value: Any, field: Object) -> bool:
    """A list or dict as a default factory makes it. An empty model may mean "switched on"."""
    return value in ([], {}) and "default" not in field and "properties" not in field
