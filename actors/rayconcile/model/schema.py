"""A model's JSON Schema, narrowed to the structural schemas that a CRD allows."""

import re
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, NoDefault
from pydantic_core import core_schema

from rayconcile.errors import ConfigError
from rayconcile.kube.kinds import Object
from rayconcile.model import durations
from rayconcile.model.immutable import freeze, has_cel_type
from rayconcile.model.metadata import ObjectMeta
from rayconcile.model.patterns import pattern_fault
from rayconcile.model.reading import wire_schema
from rayconcile.model.resource import Resource
from rayconcile.model.rule import RULES
from rayconcile.model.schema_keys import FACTORY, PRESERVE
from rayconcile.model.tagged import merged, tag_of
from rayconcile.model.wire import to_wire, wire_name

_INT_OR_STRING = "x-kubernetes-int-or-string"
_UNSUPPORTED = "x-unsupported"
_UNENFORCED = "x-unenforced"
_FROZEN = "x-frozen"
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of", "max_digits", "decimal_places", "now_op")
_LIBRARIES = ("pydantic", "pydantic_core", "rayconcile", "kubernetes", "builtins")
_NOTES = ("description", "default")
_LIMITS = (
    *("minimum", "maximum", "multipleOf", "minLength", "maxLength", "pattern", "enum"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
)
# The formats that the server reads as pydantic does. Its "duration", for one, is Go's.
_FORMATS = {
    **{name: name for name in ("date-time", "date", "uuid", "ipv4", "ipv6", "uri", "email")},
    **{name: name for name in ("int32", "int64", "hostname", "cidr", "byte")},
    "base64": "byte",
    "uuid4": "uuid",
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_ESCAPE_HATCH = "or type it as Any or dict[str, Any], which the server does not check"


@dataclass(frozen=True)
class Unenforced:
    """A rule of a model that its CRD cannot state."""

    path: str
    rule: str
    by_model: bool = True
    """Whether reading an object into the model checks it."""


def json_schema(model: type[Resource]) -> Object:
    """With each field under its name on the wire."""
    return _Generator().generate(wire_schema(model))


def structural_schema(
    model: type[Resource], unenforced: list[Unenforced] | None = None, factories: bool = False
) -> Object:
    """Raises `ConfigError`, naming the field, for what a CRD cannot express.

    With `factories`, fields have the key `FACTORY`, which the caller must take out.
    """
    schema = json_schema(model)
    found = [] if unenforced is None else unenforced
    return _narrow(schema, _Place(model.__name__, schema.get("$defs", {}), found, factories))


def subschemas(schema: Object) -> dict[str, Object]:
    """The schemas directly inside a structural one, by their step in a path."""
    inner = {f".{name}": one for name, one in schema.get("properties", {}).items()}
    item = schema.get("items") or schema.get("additionalProperties")
    return inner | ({"[*]": item} if isinstance(item, dict) else {})


def without_descriptions(schema: Object, below: int = 0) -> Object:
    """A copy in which only the first `below` levels are described."""
    result = {key: value for key, value in schema.items() if key != "description" or below > 0}
    for step, inner in subschemas(schema).items():
        bare = without_descriptions(inner, below - 1)
        if step == "[*]":
            result["items" if "items" in schema else "additionalProperties"] = bare
        else:
            result["properties"] = result["properties"] | {step[1:]: bare}
    return result


class _Generator(GenerateJsonSchema):
    def sort(self, value: Object, parent_key: str | None = None) -> Object:
        return value

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Object:
        return {_UNSUPPORTED: getattr(schema.get("cls"), "__name__", schema["type"])}

    def model_schema(self, schema: core_schema.ModelSchema) -> Object:
        if issubclass(schema["cls"], ObjectMeta):
            return {"type": "object"}
        result = super().model_schema(schema)
        for name, declared in schema["cls"].model_fields.items():
            if declared.frozen and wire_name(name, declared) in result.get("properties", ()):
                result["properties"][wire_name(name, declared)][_FROZEN] = True
        if issubclass(schema["cls"], Resource):
            result["properties"] |= {"apiVersion": {"type": "string"}, "kind": {"type": "string"}}
        return result

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Object:
        return _validated(super().function_before_schema(schema), schema)

    def function_after_schema(self, schema: core_schema.AfterValidatorFunctionSchema) -> Object:
        return _validated(super().function_after_schema(schema), schema)

    def function_wrap_schema(self, schema: core_schema.WrapValidatorFunctionSchema) -> Object:
        return _validated(super().function_wrap_schema(schema), schema)

    def timedelta_schema(self, schema: core_schema.TimedeltaSchema) -> Object:
        described = super().timedelta_schema(schema)
        text = {"type": "string", "pattern": durations.PATTERN}
        return _bounded(text if described["type"] == "string" else described, schema)

    def date_schema(self, schema: core_schema.DateSchema) -> Object:
        return _bounded(super().date_schema(schema), schema)

    def time_schema(self, schema: core_schema.TimeSchema) -> Object:
        return _bounded(super().time_schema(schema), schema)

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> Object:
        return _bounded(super().datetime_schema(schema), schema)

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> Object:
        number = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
        forms = [{"type": "integer"}, {"type": "string", "pattern": number}]
        return _bounded({"anyOf": forms}, schema)

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> Object:
        described, factory = super().default_schema(schema), schema.get("default_factory")
        # In a function, since pydantic copies and hashes what it finds here.
        return described | {FACTORY: lambda: factory} if factory else described

    def get_default_value(self, schema: core_schema.WithDefaultSchema) -> Any:
        # Other factories may give a new value each time, so they stay with the model.
        factory = schema.get("default_factory")
        if isinstance(factory, type) and issubclass(factory, BaseModel):
            return {}
        return schema.get("default", NoDefault)

    def encode_default(self, dft: Any) -> Any:
        try:
            return to_wire(dft)
        except TypeError:
            return super().encode_default(dft)


def _validated(described: Object, schema: Any) -> Object:
    function = schema["function"]["function"]
    function = getattr(function, "func", function)
    if str(getattr(function, "__module__", "")).partition(".")[0] in _LIBRARIES:
        return described
    rule = f"the validator {getattr(function, '__name__', type(function).__name__)}"
    return described | {_UNENFORCED: [*described.get(_UNENFORCED, ()), rule]}


def _bounded(described: Object, schema: Any) -> Object:
    """The server has bounds for numbers alone."""
    bounds = [f"the limit {key}={schema[key]}" for key in _BOUNDS if schema.get(key) is not None]
    return described | {_UNENFORCED: bounds} if bounds else described


@dataclass(frozen=True, slots=True)
class _Place:
    path: str
    definitions: Object
    unenforced: list[Unenforced]
    factories: bool
    inside: tuple[str, ...] = ()

    def at(self, step: str) -> "_Place":
        return replace(self, path=self.path + step)

    def cannot_enforce(self, rule: str, by_model: bool = True) -> None:
        self.unenforced.append(Unenforced(self.path, rule, by_model))

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.path} cannot be expressed in a CRD: {problem}")


def _narrow(schema: Object, place: _Place) -> Object:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name in place.inside:
            return _recursion(name, [name], place)
        whole = place.definitions[name] | {k: v for k, v in schema.items() if k != "$ref"}
        for key in {RULES, _UNENFORCED} & schema.keys():
            whole[key] = _joined(place.definitions[name].get(key, []), schema[key])
        return _narrow(whole, replace(place, inside=(*place.inside, name)))
    if _UNSUPPORTED in schema:
        raise place.error(f"{schema[_UNSUPPORTED]} has no JSON form; use a model, {_ESCAPE_HATCH}")
    members = schema.get("anyOf") or schema.get("oneOf")
    result = _union(members, place) if members else _single(schema, place)
    result |= _limits(schema, place)
    if result.get("nullable") and "enum" in result:
        # The server refuses a null beside any `enum`, but lets it skip an `allOf`.
        result["allOf"] = [{"enum": [value for value in result.pop("enum") if value is not None]}]
    for key, value in schema.items():
        if value is not None and (key in _NOTES or key.startswith("x-kubernetes-")):
            result[key] = _joined(result.get(key, []), value) if key == RULES else value
    if "oneOf" in result and result.get("default") == {}:
        # It stands for a `default_factory`, whose tag only the model knows.
        del result["default"]
    if RULES in result and not has_cel_type(result):
        raise place.error("a Rule needs to know the type of its field; give it one, not Any")
    for rule in schema.get(_UNENFORCED, ()):
        place.cannot_enforce(rule)
    return result


def _recursion(name: str, choices: list[str], place: _Place) -> Object:
    """A CRD has no references, so from here down the server stores what it is given."""
    place.cannot_enforce(f"the fields of {name} inside itself")
    is_object = all(place.definitions.get(one, {}).get("type") == "object" for one in choices)
    return ({"type": "object"} if is_object else {}) | {PRESERVE: True}


def _joined(first: list[Any], second: list[Any]) -> list[Any]:
    return [*first, *(item for item in second if item not in first)]


def _limits(schema: Object, place: _Place) -> Object:
    limits = {key: schema[key] for key in _LIMITS if key in schema}
    if "const" in schema:
        limits["enum"] = [schema["const"]]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if exclusive in schema:
            limits |= {bound: schema[exclusive], exclusive: True}
    if schema.get("format") in _FORMATS:
        limits["format"] = _FORMATS[schema["format"]]
    elif schema.get("format") not in (None, "password", "binary", "path"):
        place.cannot_enforce(f"the format {schema['format']}")
    if fault := pattern_fault(limits.get("pattern", "")):
        raise place.error(f"the server's patterns have no {fault}; rewrite it, or use a validator")
    return limits


def _single(schema: Object, place: _Place) -> Object:
    match schema.get("type"):
        case "object":
            return _object(schema, place)
        case "array":
            return _array(schema, place)
        case "null":
            raise place.error("it can only be None; give it a type")
        case str(scalar):
            return {"type": scalar}
    if "enum" in schema:
        types = dict.fromkeys(_TYPES.get(type(value), "null") for value in schema["enum"])
        return _union([{"type": name} for name in types], place)
    return {PRESERVE: True}


def _object(schema: Object, place: _Place) -> Object:
    result: Object = {"type": "object"}
    others = schema.get("additionalProperties")
    if "properties" not in schema:
        if "patternProperties" in schema or "propertyNames" in schema:
            place.cannot_enforce("the rule for its keys")
        values = next(iter(schema.get("patternProperties", {}).values()), others)
        item = _narrow(values, place.at("[*]")) if isinstance(values, dict) else {PRESERVE: True}
        return result | (item if item == {PRESERVE: True} else {"additionalProperties": item})
    result["properties"] = {
        name: _property(field, place.at(f".{name}")) for name, field in schema["properties"].items()
    }
    if schema.get("required"):
        result["required"] = list(schema["required"])
    if others:
        result[PRESERVE] = True
    for name, declared in schema["properties"].items():
        if declared.get(_FROZEN) and (obstacle := freeze(result, name, place.path)):
            place.at(f".{name}").cannot_enforce(f"frozen=True {obstacle}", by_model=False)
    return result


def _property(schema: Object, place: _Place) -> Object:
    result = _narrow(schema, place)
    # The server drops a null that is not allowed, and the model then reads its default: None.
    if schema.get("default", NoDefault) is None and result.pop("nullable", False):
        result.update(*result.pop("allOf", ()))
    if place.factories and FACTORY in schema:
        result[FACTORY] = schema[FACTORY]
    return result


def _array(schema: Object, place: _Place) -> Object:
    slots = [*schema.get("prefixItems", ()), *([schema["items"]] if "items" in schema else ())]
    item, *rest = (_narrow(slot, place.at("[*]")) for slot in slots or [{}])
    if any(other != item for other in rest):
        raise place.error("the items of a tuple must share one type; use a model")
    result: Object = {"type": "array", "items": item}
    # Server-side apply fails on a set of anything but scalars.
    if schema.get("uniqueItems") and item.get("type") in _TYPES.values() and "nullable" not in item:
        result["x-kubernetes-list-type"] = "set"
    return result


def _union(schemas: list[Object], place: _Place) -> Object:
    given = [schema for schema in schemas if schema.get("type") != "null"]
    nullable = {"nullable": True} if len(given) < len(schemas) else {}
    names = [one.get("$ref", "").rpartition("/")[2] for one in given]
    if given[1:] and (again := next((name for name in names if name in place.inside), None)):
        return _recursion(again, names, place) | nullable
    members = [_narrow(schema, place) for schema in given]
    if members[1:] and (tag := tag_of(members)):
        return merged(members, tag, place.cannot_enforce) | nullable
    for member in members if len(members) > 1 else ():
        for rule in member.pop(RULES, ()):
            place.cannot_enforce(f"Rule({rule['rule']!r}) on one member of a union", by_model=False)
    if len(members) == 1 or {PRESERVE: True} in members:
        return (members[0] if len(members) == 1 else {PRESERVE: True}) | nullable
    types = {member.get("type", "integer or string") for member in members}
    if types == {"integer", "string"}:
        return _int_or_string(members, place) | nullable
    if types == {"integer", "number"} or (len(types) == 1 and types <= set(_TYPES.values())):
        return _either(members, "number" if "number" in types else types.pop()) | nullable
    if types == {"object"}:
        raise place.error(
            "it is a union of objects that nothing tells apart; give each a field such as "
            f"`type: Literal['s3']`, {_ESCAPE_HATCH}"
        )
    raise place.error(
        f"it is a union of {' and '.join(sorted(types))}, and only int | str has a form there; "
        f"choose one type, {_ESCAPE_HATCH}"
    )


def _either(members: list[Object], kind: str) -> Object:
    """Scalars of one type, which differ in their limits alone."""
    limits = [{k: v for k, v in member.items() if k not in ("type", *_NOTES)} for member in members]
    if all(set(limit) == {"enum"} for limit in limits):
        values = dict.fromkeys(value for limit in limits for value in limit["enum"])
        return {"type": kind, "enum": list(values)}
    return {"type": kind, "anyOf": limits} if all(limits) else {"type": kind}


def _int_or_string(members: list[Object], place: _Place) -> Object:
    number, text = (
        _either(same, kind) if len(same) > 1 else same[0]
        for kind in ("integer", "string")
        for same in [[member for member in members if member["type"] == kind]]
    )
    result: Object = {_INT_OR_STRING: True}
    if "enum" in number and "enum" in text:
        return result | {"enum": number["enum"] + text["enum"]}
    if "enum" in number or "anyOf" in number or "anyOf" in text:
        raise place.error("beside a string, an integer can have bounds but no choices")
    # Every other limit applies to one of the two types, and is ignored for the other.
    if "enum" in text:
        text = {"pattern": f"^({'|'.join(map(re.escape, text['enum']))})$"}
    return result | {k: v for k, v in (number | text).items() if k not in ("type", "format")}
