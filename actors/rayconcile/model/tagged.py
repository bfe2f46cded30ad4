"""One structural schema for a union of objects that a field such as `type` tells apart.

A CRD must list every field outside `oneOf`, which may then only check values. So the members'
fields are merged, and `oneOf` says which of them each tag requires.
"""

import json
from collections.abc import Callable
from typing import Any

from rayconcile.kube.kinds import Object
from rayconcile.model.immutable import cel_name
from rayconcile.model.rule import RULES
from rayconcile.model.schema_keys import FACTORY, PRESERVE

_FILLED = ("default", FACTORY)
"""The server would fill in one member's default for all the others too."""


def tag_of(members: list[Object]) -> str | None:
    """A field that every member limits to values of its own."""
    for name in members[0].get("properties", ()):
        fields = [member.get("properties", {}).get(name, {}) for member in members]
        values = [value for field in fields for value in field.get("enum", ())]
        alike = len({field.get("type") for field in fields}) == 1
        if alike and all("enum" in field for field in fields) and len(set(values)) == len(values):
            return str(name)
    return None


def merged(members: list[Object], tag: str, unenforced: Callable[[str, bool], None]) -> Object:
    """`unenforced` is told of each rule that is left out, and whether the model checks it."""
    properties: Object = {}
    for name in dict.fromkeys(name for member in members for name in member["properties"]):
        fields = [one["properties"][name] for one in members if name in one["properties"]]
        if name == tag:
            values = [value for field in fields for value in field["enum"]]
            properties[name] = _without(fields[0], *_FILLED) | {"enum": values}
        elif (shared := _shared(fields)) is not None:
            properties[name] = shared
        else:
            unenforced(f"what each member says of {name}", True)
            properties[name] = _loosest(fields)
    result: Object = {"type": "object", "properties": properties, "required": [tag]}
    result["oneOf"] = [_branch(member, tag) for member in members]
    if any(member.get(PRESERVE) for member in members):
        result[PRESERVE] = True
    for member in members:
        changed = [
            name
            for name, field in member["properties"].items()
            if name != tag
            and _without(field, "description") != _without(properties[name], "description")
        ]
        for rule in member.get(RULES, ()):
            if any(f".{cel_name(name)}" in rule["rule"] for name in changed):
                unenforced(
                    f"Rule({rule['rule']!r}), which reads a default or a shared field", False
                )
            else:
                result.setdefault(RULES, []).append(_only_for(member, tag, rule))
    return result


def _shared(fields: list[Object]) -> Object | None:
    first, *rest = (_without(field, "description", *_FILLED) for field in fields)
    return _without(fields[0], *_FILLED) if all(one == first for one in rest) else None


def _loosest(fields: list[Object]) -> Object:
    kinds = {field.get("type") for field in fields}
    nullable = {"nullable": True} if any(field.get("nullable") for field in fields) else {}
    if len(kinds) > 1 or kinds <= {None, "array"}:
        return {PRESERVE: True} | nullable
    open_object = {PRESERVE: True} if kinds == {"object"} else {}
    return {"type": kinds.pop()} | open_object | nullable


def _branch(member: Object, tag: str) -> Object:
    checks: Object = {key: member[key] for key in ("required", "oneOf") if key in member}
    return {"properties": {tag: {"enum": member["properties"][tag]["enum"]}}, **checks}


def _only_for(member: Object, tag: str, rule: Object) -> Object:
    values = json.dumps(member["properties"][tag]["enum"])
    sides = ("self", "oldSelf") if "oldSelf" in rule["rule"] else ("self",)
    applies = " && ".join(f"{side}.{cel_name(tag)} in {values}" for side in sides)
    said = {} if "messageExpression" in rule else {"message": f"failed rule: {rule['rule']}"}
    return said | rule | {"rule": f"!({applies}) || ({rule['rule']})"}


def _without(schema: Object, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in keys}
