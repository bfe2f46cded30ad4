"""Compares a model with the schema that a cluster has for its kind."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pydantic.alias_generators import to_snake

from rayconcile.kube.kinds import Object
from rayconcile.model.resource import Resource
from rayconcile.model.schema import json_schema
from rayconcile.model.schema_keys import PRESERVE

_KEPT_ANYWAY = ("apiVersion", "kind", "metadata")


@dataclass
class Drift:
    lacking: list[str] = field(default_factory=list)
    """Paths of fields that the server drops."""
    differing: list[str] = field(default_factory=list)
    retyped: set[str] = field(default_factory=set)
    """Paths of the fields that `differing` names for their type."""
    respelt: list[str] = field(default_factory=list)
    """Paths of fields that the server has in snake_case alone."""


def drift_of(model: type[Resource], installed: Object) -> Drift:
    # Not the structural schema: a model whose CRD is written by hand may not have one.
    schema, drift = json_schema(model), Drift()
    definitions = schema.get("$defs", {})

    def members(wanted: Object) -> Iterator[Object]:
        if "$ref" in wanted:
            yield from members(definitions[wanted["$ref"].rpartition("/")[2]])
        elif union := wanted.get("anyOf") or wanted.get("oneOf"):
            yield from (one for member in union for one in members(member))
        elif wanted.get("type") != "null":
            yield wanted

    def compare(wanted: Object, held: Object, path: str) -> None:
        forms = list(members(wanted))
        if wanted_type := _other_type(forms, held):
            drift.retyped.add(path)
            drift.differing.append(f"{path} has the type {held['type']}, not {wanted_type}")
        elif refused := _refused_values(forms, held):
            drift.differing.append(f"{path} does not allow {', '.join(map(repr, refused))}")
        for form in forms:
            for key in ("items", "additionalProperties"):
                if isinstance(form.get(key), dict) and isinstance(held.get(key), dict):
                    compare(form[key], held[key], f"{path}[*]")
            for name, inner in form.get("properties", {}).items():
                compare_field(name, inner, held, path)

    def compare_field(name: str, wanted: Object, held: Object, path: str) -> None:
        known, place = held.get("properties", {}), f"{path}.{name}".removeprefix(".")
        if name in _KEPT_ANYWAY and (not path or held.get("x-kubernetes-embedded-resource")):
            return
        if name in known:
            compare(wanted, known[name], place)
        elif to_snake(name) in known:
            drift.respelt.append(place)
            compare(wanted, known[to_snake(name)], place)
        elif not (held.get(PRESERVE) or held.get("additionalProperties")):
            drift.lacking.append(place)

    compare(schema, installed, "")
    return drift


def _other_type(forms: list[Object], held: Object) -> str | None:
    types = {form.get("type") for form in forms}
    if "number" in types or "integer" in types:
        types |= {"number", "integer"}
    if "type" in held and None not in types and held["type"] not in types:
        return " or ".join(sorted({form["type"] for form in forms}))
    return None


def _refused_values(forms: list[Object], held: Object) -> list[object]:
    values = [form["const"] for form in forms if "const" in form]
    values += [value for form in forms for value in form.get("enum", ()) if value is not None]
    return [value for value in values if value not in held.get("enum", values)]
