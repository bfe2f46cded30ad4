"""Converts a fragment, which is a part of an object, with a converter written for whole objects.

To learn what an apply removes, the API server converts only the fields that some managers hold,
and keeps each field that comes back. So a fragment must yield its own fields, and no others.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rayconcile.api.webhooks import ConverterSpec
from rayconcile.kube import codec
from rayconcile.kube.kinds import Object
from rayconcile.model.schema_keys import PRESERVE
from rayconcile.webhook.calls import Failure
from rayconcile.webhook.refills import schema_of
from rayconcile.webhook.stand_ins import completed

_HEAD = ("apiVersion", "kind", "metadata")
_DIFFERS = object()


def may_be_fragment(obj: Object) -> bool:
    """A stored or new object has managedFields or a UID, and all that its managers hold."""
    meta = obj["metadata"]
    entries = meta.get("managedFields") or ()
    return not (entries or "uid" in meta) or any(
        entry.get("apiVersion") != obj["apiVersion"] or _lacks(obj, entry.get("fieldsV1") or {})
        for entry in entries
        if entry.get("operation") == "Apply"
    )


def convert_fragment(
    converter: ConverterSpec, obj: Object, convert: Callable[[Object], Object]
) -> Object | None:
    """For a fragment on which `convert` has failed. `None` if nothing can be made of it."""
    source, target = schema_of(converter.source_model), schema_of(converter.target_model)
    if source and not _is_incomplete(obj, source):
        return None
    with suppress(Failure):
        # What differs between two sets of stand-ins was made from them.
        first, second = (convert(completed(obj, source, variant)) for variant in (0, 1))
        common = _common(first, second)
        return {"metadata": {}} | ({} if common is _DIFFERS else common)
    # The converter takes a missing value apart, as `address.split(":")` does.
    body = {key: value for key, value in obj.items() if key not in (*_HEAD, "status")}
    # The server stores nothing that is incomplete, so only the names of these fields count.
    if body and not _is_incomplete(body, target):
        return None
    known: Object = _known({key: obj[key] for key in obj if key not in _HEAD}, target)
    if not all(key in known and codec.same(known[key], body[key]) for key in body):
        return None
    return known | {"metadata": obj["metadata"]}


def _lacks(value: Any, fields: Object) -> bool:
    return isinstance(value, dict) and any(
        name[2:] not in value or _lacks(value[name[2:]], inner)
        for name, inner in fields.items()
        if name.startswith("f:")
    )


def _is_incomplete(obj: Object, schema: Object) -> bool:
    return not codec.same(obj, completed(obj, schema, 0))


def _common(one: Any, other: Any) -> Any:
    if codec.same(one, other):
        return one
    if isinstance(one, dict) and isinstance(other, dict):
        pairs = ((key, _common(value, other[key])) for key, value in one.items() if key in other)
        return {key: value for key, value in pairs if value is not _DIFFERS} or _DIFFERS
    if isinstance(one, list) and isinstance(other, list):
        return [item for item in map(_common, one, other) if item is not _DIFFERS] or _DIFFERS
    return _DIFFERS


def _known(value: Any, schema: Object) -> Any:
    """Less the fields that the schema does not have."""
    if not isinstance(value, dict) or "properties" not in schema:
        return value
    fields = schema["properties"]
    return {
        key: _known(item, fields.get(key, {}))
        for key, item in value.items()
        if key in fields or schema.get(PRESERVE)
    }
