"""The JSON patch that leads from one object to another."""

from collections.abc import Iterator
from typing import Any

from rayconcile.kube import codec
from rayconcile.kube.kinds import Object


def json_patch(old: Any, new: Any, path: str = "") -> Iterator[Object]:
    if old is new or same(old, new):
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            place = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
            if key not in new:
                yield {"op": "remove", "path": place}
            elif key not in old:
                yield {"op": "add", "path": place, "value": new[key]}
            else:
                yield from json_patch(old[key], new[key], place)
    elif isinstance(old, list) and isinstance(new, list) and len(old) <= len(new):
        for index, item in enumerate(new):
            if index < len(old):
                yield from json_patch(old[index], item, f"{path}/{index}")
            else:
                yield {"op": "add", "path": f"{path}/-", "value": item}
    else:
        yield {"op": "replace", "path": path, "value": new}


def same(one: Any, other: Any) -> bool:
    """As JSON, since `==` takes `True` for 1 and cannot go as deep as an object can."""
    try:
        return codec.dumps(one) == codec.dumps(other)
    except TypeError:
        return False
