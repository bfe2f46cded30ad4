"""Made-up values for the required fields that a fragment lacks, in two variants that differ."""

from contextlib import suppress
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from rayconcile.kube.kinds import Object

_BY_FORMAT = {
    "date-time": "200{}-01-01T00:00:00Z",
    "date": "200{}-01-01",
    "uuid": "00000000-0000-4000-8000-00000000000{}",
    "ipv4": "192.0.2.{}",
    "ipv6": "2001:db8::{}",
    "cidr": "192.0.2.{}/32",
    "uri": "https://a{}.example.com",
    "email": "a{}@example.com",
    "byte": "QU{}B",
}
_TEXTS = ("{}", "{letter}", "{}h", "{}Gi", "v{}", "{}.0.0")


def completed(value: Any, schema: Object, variant: int) -> Any:
    """`variant` is 0 or 1. A list is left as it is, since a manager holds its items whole."""
    if not isinstance(value, dict) or "properties" not in schema:
        return value
    fields = schema["properties"]
    missing = (key for key in schema.get("required", ()) if key not in value)
    present = {key: completed(item, fields.get(key, {}), variant) for key, item in value.items()}
    return present | {key: _stand_in(fields[key], variant) for key in missing}


def _stand_in(schema: Object, variant: int) -> Any:
    if "enum" in schema:
        return schema["enum"][-variant]
    match schema.get("type"):
        case "object" if "properties" in schema:
            return completed({}, schema, variant)
        case "object":
            return {f"a{variant}": _stand_in(schema.get("additionalProperties", {}), variant)}
        case "array":
            return [_stand_in(schema["items"], variant)] * max(schema.get("minItems", 1), 1)
        case "boolean":
            return bool(variant)
        case "integer" | "number":
            return _number(schema, variant)
    return _text(schema, variant)


def _number(schema: Object, variant: int) -> Any:
    step = schema.get("multipleOf", 1)
    # Far apart, so that they still differ after a change of unit.
    low = schema.get("minimum", min(step, schema.get("maximum", step) - 2 * step))
    high = schema.get("maximum", low + step * 10**9)
    if schema["type"] == "number" and "multipleOf" not in schema:
        step = (high - low) / 4
    if variant:
        return high - step if schema.get("exclusiveMaximum") else high
    return low + step if schema.get("exclusiveMinimum") else low


def _text(schema: Object, variant: int) -> str:
    forms = [_BY_FORMAT[schema["format"]]] if schema.get("format") in _BY_FORMAT else _TEXTS
    texts = [form.format(variant + 1, letter="ab"[variant]) for form in forms]
    texts = [text.rjust(schema.get("minLength", 0), text[0]) for text in texts]
    with suppress(SchemaError):
        reader = SchemaValidator(core_schema.str_schema(pattern=schema.get("pattern")))
        return next(filter(reader.isinstance_python, texts), texts[0])
    return texts[0]
