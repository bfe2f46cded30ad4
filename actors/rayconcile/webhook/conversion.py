"""Takes an object from one version of its kind to another."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from rayconcile.api.plan import Plan
from rayconcile.api.versions import versioned_kinds
from rayconcile.api.webhooks import ConverterSpec
from rayconcile.kube import codec
from rayconcile.kube.kinds import Object
from rayconcile.model.resource import Resource, status_models
from rayconcile.model.wire import to_wire
from rayconcile.webhook.calls import Failure, failure_of
from rayconcile.webhook.fragments import convert_fragment, may_be_fragment
from rayconcile.webhook.refills import without_refills
from rayconcile.webhook.reviews import kind_in


class Conversions:
    def __init__(self, plan: Plan, refills: bool = False) -> None:
        """With `refills`, a result keeps the defaults that its source did not have."""
        self._refills = refills
        self._routes = {
            (source, target.api_version): route
            for versions in versioned_kinds(plan)
            for source in versions.models
            for target in versions.models
            if (route := versions.route(source, target)) is not None
        }

    def convert(self, obj: Object, api_version: str) -> Object:
        """Raises `Failure`. `obj` is left as it is."""
        source = kind_in(obj)
        if (route := self._routes.get((source, api_version))) is None:
            raise Failure(f"no converter leads from {source} to {api_version[:100]}")
        for target, converter in route:
            obj = self._step(converter, obj) if converter else obj
            obj = obj | {"apiVersion": target.api_version, "kind": target.name}
        return obj

    def _step(self, converter: ConverterSpec, obj: Object) -> Object:
        call = partial(_call, converter, self._refills)
        try:
            return call(obj)
        except Failure as failure:
            if failure.cause is None or not may_be_fragment(obj):
                raise
            if (result := convert_fragment(converter, obj, call)) is not None:
                return result
            advice = "A server-side apply converts parts of an object, so any field may be missing"
            raise Failure(f"{failure}. {advice}", failure.cause) from None


def _call(converter: ConverterSpec, refills: bool, obj: Object) -> Object:
    model, meta = converter.source_model, obj["metadata"]
    name = "/".join(map(str, filter(None, (meta.get("namespace"), meta.get("name")))))
    try:
        # Leniently, since one object that cannot be converted fails every list of its kind.
        given: Any = model.from_wire(obj, lenient=True) if model else codec.loads(codec.dumps(obj))
        result = _as_wire(converter, converter.handler(given))
        result = result if refills else without_refills(converter, obj, result)
        _carry_conditions(model, obj, result)
        edited = to_wire(given.metadata if model else given["metadata"])
        result["metadata"] = _metadata(meta, edited, result.get("metadata") or {})
    except Failure:
        raise
    except Exception as error:
        raise failure_of(f"{converter.title}, given {name or 'no name'},", error) from None
    return {"status": obj["status"]} | result if "status" in obj else result


def _carry_conditions(model: type[Resource] | None, obj: Object, result: Object) -> None:
    """Every generated CRD has conditions, so a status may hold some that its model never names."""
    statuses = status_models(model) if model else []
    if not statuses or any("conditions" in status.model_fields for status in statuses):
        return
    conditions = (obj.get("status") or {}).get("conditions")
    if conditions and isinstance(result.get("status"), dict):
        result["status"].setdefault("conditions", conditions)


def _as_wire(converter: ConverterSpec, result: object) -> Object:
    fits = isinstance(result, Resource) and getattr(result, "__kind__", None) == converter.target
    if not (fits or isinstance(result, Mapping)):
        wanted = f"a {converter.target_model.__name__} or " if converter.target_model else ""
        raise Failure(
            f"{converter.title} returned a {type(result).__name__}; it must return {wanted}a dict"
        )
    wire: Object = to_wire(result)
    if isinstance(result, Resource) and "status" not in result.model_fields_set:
        # A model's default status is not one that the converter returned.
        wire.pop("status", None)
    return wire


def _metadata(stored: Object, edited: Object, returned: Object) -> Object:
    """The server lets a conversion change labels and annotations, and nothing else."""
    # With a name it is a copy of the whole, from which something may have been removed.
    base = {} if returned.get("name") else edited
    result = dict(stored)
    for key in ("labels", "annotations"):
        result.pop(key, None)
        if values := (base.get(key) or {}) | (returned.get(key) or {}):
            result[key] = values
    return result
