"""Validators that read camelCase into an author's plain models, without touching those classes.

Each is built from a rewritten copy of the model's core schema, so reading stays in pydantic's
compiled code. They are cached here and not on the class, which must stay fit to pickle by value.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeAlias

from pydantic import BaseModel, PydanticUndefinedAnnotation
from pydantic_core import SchemaValidator, core_schema

from rayconcile.errors import ConfigError
from rayconcile.model.durations import read_duration
from rayconcile.model.spelling import other_keys
from rayconcile.model.wire import camel_case, wire_name

_Node: TypeAlias = dict[str, Any]

_CHILDREN = (
    *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "definitions"),
    *("choices", "fields", "steps", "lax_schema", "strict_schema", "json_schema", "python_schema"),
)
_ABSENT = object()


def complete(model: type[BaseModel]) -> None:
    """Resolve annotations that name classes defined further down the author's module."""
    try:
        model.model_rebuild(_parent_namespace_depth=0)
    except PydanticUndefinedAnnotation as error:
        raise ConfigError(
            f"{model.__name__} has a field of type {error.name!r}, which is not defined; "
            f"define or import it before {model.__name__} is used"
        ) from None


def wire_schema(model: type[BaseModel]) -> Any:
    """The model's core schema, with every field at any depth under its name on the wire."""
    complete(model)
    return _rewrite(model.__pydantic_core_schema__, _alias)


@lru_cache(maxsize=512)
def validator(model: type[BaseModel]) -> SchemaValidator:
    """Reads either spelling, and keeps unknown fields unless a model forbids them."""
    return SchemaValidator(_rewrite(wire_schema(model), _keep_unknown), {"title": model.__name__})


@lru_cache(maxsize=512)
def lenient_validator(model: type[BaseModel]) -> SchemaValidator:
    """Leaves a bad field as it came, and gives a missing one `None` or an empty model."""
    return SchemaValidator(_rewrite(_rewrite(wire_schema(model), _forgive), _keep_unknown))


@lru_cache(maxsize=512)
def unusual_keys(model: type[BaseModel]) -> re.Pattern[bytes]:
    """Finds, in JSON, a key that may be a field's at any depth, and is not its usual one."""
    keys: set[str] = set()

    def note(node: _Node) -> _Node:
        if node["type"] == "model":
            for name, field in node["cls"].model_fields.items():
                keys.update(other_keys(name, field))
        elif node["type"] == "dataclass-field" and camel_case(node["name"]) != node["name"]:
            keys.add(node["name"])
        return node

    _rewrite(wire_schema(model), note)
    return re.compile(f'"(?:{"|".join(map(re.escape, sorted(keys)))})":'.encode())


def _rewrite(schema: Any, change: Callable[[_Node], Any]) -> Any:
    """Copy a schema, passing each copied node through `change`, innermost first."""
    if isinstance(schema, list | tuple):
        return type(schema)(_rewrite(item, change) for item in schema)
    if not isinstance(schema, dict):
        return schema
    if not isinstance(schema.get("type"), str):
        return {name: _rewrite(item, change) for name, item in schema.items()}
    return change(schema | {k: _rewrite(schema[k], change) for k in _CHILDREN if k in schema})


def _fields_node(model: _Node) -> _Node:
    node: _Node = model["schema"]
    while "fields" not in node:
        node = node["schema"]
    return node


def _alias(node: _Node) -> Any:
    if node["type"] == "timedelta":
        ref = node.pop("ref", None)
        return core_schema.no_info_before_validator_function(read_duration, node, ref=ref)
    if node["type"] == "model" and not node.get("root_model"):
        # A nested class may wait on a later definition, which a worker could not look up.
        node["cls"].model_rebuild(raise_errors=False, _parent_namespace_depth=0)
        for name, field in _fields_node(node)["fields"].items():
            declared = field.get("validation_alias", [])
            if declared and not isinstance(declared[0], list):
                declared = [[declared] if isinstance(declared, str) else declared]
            paths = [[wire_name(name, node["cls"].model_fields[name])], *declared, [name]]
            unique = [path for index, path in enumerate(paths) if path not in paths[:index]]
            field["validation_alias"] = unique if len(unique) > 1 else name
        node["config"] = node.get("config", {}) | {"validate_by_alias": True, "loc_by_alias": True}
    elif node["type"] == "dataclass-field":
        node.setdefault("validation_alias", [[camel_case(node["name"])], [node["name"]]])
    elif node["type"] == "tagged-union" and isinstance(tag := node["discriminator"], str):
        node["discriminator"] = [[camel_case(tag)], [tag]]
    return node


def _keep_unknown(node: _Node) -> Any:
    if node["type"] == "typed-dict" and node.get("extra_behavior") != "forbid":
        node["extra_behavior"] = "allow"
    if node["type"] == "dataclass":
        # Pydantic never swaps in a class's own validator where a generic origin is named.
        node.setdefault("generic_origin", node["cls"])
    if node["type"] != "model":
        return node
    node |= {"cls": _stand_in(node["cls"]), "custom_init": False}
    if node.get("root_model") or node["config"].get("extra_fields_behavior") in ("allow", "forbid"):
        return node
    _fields_node(node)["extra_behavior"] = "allow"
    ref = node.pop("ref", None)
    return core_schema.no_info_after_validator_function(_drop_empty_extra, node, ref=ref)


def _stand_in(model: type[BaseModel]) -> type:
    """A class that makes and recognises instances of `model`.

    Given `model` itself, pydantic would use the validator it has, and ignore the rewritten schema.
    """

    class Recognises(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, model)

    return Recognises(model.__name__, (), {"__new__": lambda _: object.__new__(model)})


def _drop_empty_extra(instance: BaseModel) -> BaseModel:
    # Otherwise it would not equal the same model made in Python.
    if not instance.__pydantic_extra__:
        object.__setattr__(instance, "__pydantic_extra__", None)
    return instance


def _forgive(node: _Node) -> _Node:
    if node["type"] == "model-field":
        inner = node["schema"]
        absent = {"type": "default", "schema": inner, "default": _ABSENT, "validate_default": True}
        outer = inner if inner["type"] == "default" else absent
        guarded = core_schema.no_info_wrap_validator_function(_best_effort, outer["schema"])
        node["schema"] = outer | {"schema": guarded}
    elif key := {"list": "items_schema", "dict": "values_schema"}.get(node["type"]):
        item = node.get(key, core_schema.any_schema())
        node[key] = core_schema.no_info_wrap_validator_function(_best_effort, item)
    elif node["type"] == "model" and not node.get("root_model"):
        _fields_node(node)["extra_behavior"] = "allow"
    elif node["type"] in ("function-before", "function-after", "function-wrap"):
        skippable = partial(_skip_on_failure, node["type"], node["function"]["function"])
        node["function"] = node["function"] | {"function": skippable}
    return node


def _best_effort(value: Any, validate: Callable[[Any], Any]) -> Any:
    with suppress(Exception):
        if value is not _ABSENT:
            return validate(value)
        if isinstance(empty := validate({}), BaseModel):
            return empty
    return None if value is _ABSENT else value


def _skip_on_failure(mode: str, check: Callable[..., Any], value: Any, *rest: Any) -> Any:
    try:
        return check(value, *rest)
    except Exception:
        return rest[0](value) if mode == "function-wrap" else value
