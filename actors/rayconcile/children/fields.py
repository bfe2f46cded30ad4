"""The entries of `managedFields`, and the sets of fields that they hold.

A set is a tree as the server writes it, such as `{"f:data": {"f:key": {}}}`.
"""

from rayconcile.kube.kinds import Object
from rayconcile.kube.ownership import OWNER_LABEL


def entries_of(obj: Object) -> list[Object]:
    """Those of the object itself, and not of a subresource."""
    return [one for one in obj["metadata"].get("managedFields") or () if "subresource" not in one]


def applied_by(obj: Object, manager: str) -> Object | None:
    """The entry for this manager's last apply."""
    return next((one for one in entries_of(obj) if is_apply(one) and name_of(one) == manager), None)


def is_apply(entry: Object) -> bool:
    """Creates and patches are recorded as the other operation, `Update`."""
    return entry.get("operation") == "Apply"


def name_of(entry: Object) -> str:
    return entry.get("manager") or ""


def held_by(entry: Object | None) -> Object:
    return (entry or {}).get("fieldsV1") or {}


def owner_fields(uid: str) -> Object:
    """Those that make an object the child of that owner."""
    reference: Object = {f'k:{{"uid":"{uid}"}}': {}}
    return {"f:metadata": {"f:ownerReferences": reference, "f:labels": {f"f:{OWNER_LABEL}": {}}}}


def union(one: Object, other: Object) -> Object:
    return one | {name: union(one.get(name, {}), inner) for name, inner in other.items()}


def minus(fields: Object, other: Object) -> Object:
    rest = {}
    for name, inner in fields.items():
        if name not in other:
            rest[name] = inner
        elif remaining := minus(inner, other[name]):
            rest[name] = remaining
    return rest
