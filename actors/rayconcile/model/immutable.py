"""The CEL rules that keep a frozen field as it was created."""

import re

from rayconcile.kube.kinds import Object
from rayconcile.model.rule import RULES

_RESERVED = re.compile(
    "true|false|null|in|as|break|const|continue|else|for|function|if|import|let|loop|package"
    "|namespace|return|var|void|while"
)
_ESCAPES = {"__": "__underscores__", ".": "__dot__", "-": "__dash__", "/": "__slash__"}


def freeze(parent: Object, name: str, path: str) -> str | None:
    """Add the rules to `parent`, the schema at `path`, or say why the server cannot hold them."""
    field = parent["properties"][name]
    if "[*]" in path:
        # It cannot pair a list's old and new items, and refuses the cost of an unbounded dict.
        return "inside a list or dict"
    if not has_cel_type(field):
        return "on a field of any type"
    if not re.fullmatch(r"[a-zA-Z_.\-/][\w.\-/]*", name, re.ASCII):
        return "on a name that CEL cannot spell"
    field[RULES] = [*field.get(RULES, ()), {"rule": "self == oldSelf", "message": "is immutable"}]
    if field.get("nullable") or not (name in parent.get("required", ()) or "default" in field):
        # The server skips the rule above unless both objects have the field.
        key = cel_name(name)
        rule = f"has(self.{key}) == has(oldSelf.{key})"
        if path.split(".")[1:2] == ["status"]:
            # A status is filled in after its object is created.
            rule = f"has(self.{key}) || !has(oldSelf.{key})"
        parent.setdefault(RULES, []).append({"rule": rule, "message": f"{name} is immutable"})
    return None


def has_cel_type(schema: Object) -> bool:
    """The server refuses a CRD with a rule on `Any`, or on a list or dict of what has no type."""
    inner = schema.get("items") or schema.get("additionalProperties")
    if isinstance(inner, dict):
        return has_cel_type(inner)
    return "type" in schema or "x-kubernetes-int-or-string" in schema


def cel_name(name: str) -> str:
    if _RESERVED.fullmatch(name):
        return f"__{name}__"
    return re.sub(r"__|[-./]", lambda match: _ESCAPES[match[0]], name)
