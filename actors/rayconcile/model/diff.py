"""Which fields differ between two states of an object."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rayconcile.kube.codec import same
from rayconcile.kube.kinds import Object

_BOOKKEEPING = ("creationTimestamp", "generation", "managedFields", "resourceVersion", "uid")
_PLAIN = re.compile(r"[-\w]+", re.ASCII)
_DEEPEST = 64


class Difference(NamedTuple):
    """`None` is an absent field."""

    path: str
    before: Any
    after: Any


def without_bookkeeping(obj: Object) -> Object:
    meta = {name: value for name, value in obj["metadata"].items() if name not in _BOOKKEEPING}
    return {**obj, "metadata": meta}


def differences(before: Object, after: Object) -> list[Difference]:
    """A path reads like `spec.containers[web].image`. It names an item, or else numbers it."""
    return list(_walk(without_bookkeeping(before), without_bookkeeping(after), "", _DEEPEST))


def _walk(old: Any, new: Any, path: str, levels: int) -> Iterator[Difference]:
    if same(old, new):
        return
    maps = (isinstance(one, dict | None) for one in (old, new))
    if levels and all(maps) and (old or new):
        old, new = old or {}, new or {}
        for key in old | new:
            step = f".{key}" if _PLAIN.fullmatch(key) else f"[{json.dumps(key)}]"
            yield from _walk(old.get(key), new.get(key), path + step, levels - 1)
    elif levels and (pair := _paired(old, new)):
        for key in pair[0] | pair[1]:
            first, second = (items.get(key) for items in pair)
            whole = first is None or second is None
            yield from _walk(first, second, f"{path}[{key}]", 0 if whole else levels - 1)
    else:
        yield Difference(path.removeprefix("."), old, new)


def _paired(old: Any, new: Any) -> tuple[Object, Object] | None:
    """Two lists of objects, each by the key that tells which items are the same."""
    lists = isinstance(old, list) and isinstance(new, list)
    if not lists or not all(isinstance(item, dict) for item in (*old, *new)):
        return None
    for key in (key for key in ("name", "type") if _keyed(old, key) and _keyed(new, key)):
        first, second = ({item[key]: item for item in items} for items in (old, new))
        # A change of order shows only by position.
        if [k for k in first if k in second] == [k for k in second if k in first]:
            return first, second
    if len(old) != len(new):
        return None
    first, second = ({str(index): item for index, item in enumerate(items)} for items in (old, new))
    return first, second


def _keyed(items: list[Object], key: str) -> bool:
    names = [item.get(key) for item in items]
    return all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
