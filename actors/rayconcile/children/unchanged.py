"""Whether a server-side apply would change nothing, judged from the object's managed fields.

A wrong "no" costs one request that changes nothing, so every doubt is a "no". How the server
respells a value is never predicted, only remembered, by a fingerprint.
"""

import hashlib
from typing import Any

import orjson

from rayconcile.children.fields import applied_by, held_by
from rayconcile.kube import codec
from rayconcile.kube.kinds import Object

_NEVER_OWNED = ("name", "namespace", "uid", "creationTimestamp", "generation")


def already_applied(manifest: Object, live: Object, manager: str) -> bool:
    entry = applied_by(live, manager)
    if entry is None or entry["apiVersion"] != manifest["apiVersion"]:
        return False
    wanted = _without(manifest, "apiVersion", "kind", "metadata")
    if meta := _without(manifest["metadata"], *_NEVER_OWNED):
        wanted["metadata"] = meta
    try:
        return bool(owned := held_by(entry)) and _same(wanted, live, owned)
    except RecursionError:
        return False


def fingerprint(manifest: Object, live: Object, manager: str) -> bytes:
    """Equal for two applies that must have the same effect."""
    meta = _without(live["metadata"], "resourceVersion", "managedFields")
    # An item of a list has its kind at the end, or not at all.
    rest = _without(live, "apiVersion", "kind", "metadata", "status")
    state = [manifest, meta, rest, manager, applied_by(live, manager)]
    if "status" in manifest:
        state.append(live.get("status"))
    return hashlib.blake2b(codec.dumps(state), digest_size=16).digest()


def _same(wanted: Any, live: Any, owned: Object) -> bool:
    """`wanted` names exactly the `owned` fields, and each has that value in `live`."""
    if not (count := len(owned) - ("." in owned)):
        return codec.same(wanted, live)
    if type(wanted) is not type(live) or not isinstance(wanted, dict | list):
        return False
    if len(wanted) != count:
        return False
    if isinstance(wanted, list):
        return _same_items(wanted, live, owned)
    for name, value in wanted.items():
        if (fields := owned.get(f"f:{name}")) is None or name not in live:
            return False
        # A resync spends most of its time here, so text, the commonest value, costs no call.
        if not (value == live[name] if type(value) is str else _same(value, live[name], fields)):
            return False
    return True


def _same_items(wanted: list[Any], live: list[Any], owned: Object) -> bool:
    places: dict[int, int] = {}
    for label, fields in owned.items():
        if label == ".":
            continue
        identity = orjson.loads(label[2:])
        mine, theirs = _place(wanted, identity), _place(live, identity)
        if mine is None or theirs is None or not _same(wanted[mine], live[theirs], fields):
            return False
        places[mine] = theirs
    order = [places[index] for index in sorted(places)]
    return len(places) == len(wanted) and order == sorted(set(order))


def _place(items: list[Any], identity: Any) -> int | None:
    """A manifest may leave out a key that the server defaults, such as a port's protocol."""
    for index, item in enumerate(items):
        if isinstance(identity, dict) and isinstance(item, dict):
            if identity.items() <= (identity | item).items():
                return index
        elif item == identity:
            return index
    return None


def _without(mapping: Object, *names: str) -> Object:
    return {name: value for name, value in mapping.items() if name not in names}
