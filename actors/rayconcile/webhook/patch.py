"""The JSON patch for what a mutator changed, and for nothing else."""

from collections.abc import Iterator
from typing import Any

from rayconcile.kube import codec
from rayconcile.kube.kinds import Object
from rayconcile.model.wire import to_wire


def carry_over(sent: Any, before: Any, after: Any) -> Any:
    """`sent`, with the changes that lead from `before` to `after`.

    `before` is `sent` as a model writes it: with defaults, and perhaps in other spellings.
    """
    if same(before, after):
        return sent
    if isinstance(before, dict) and isinstance(after, dict):
        kept = sent if isinstance(sent, dict) else {}
        result = {key: value for key, value in kept.items() if key in after or key not in before}
        for key, value in after.items():
            if key not in before:
                result |= to_wire({key: value})
            elif not same(before[key], value):
                result[key] = carry_over(kept.get(key), before[key], value)
        return result
    if all(isinstance(one, list) for one in (sent, before, after)) and len(sent) == len(before):
        return list(_items(sent, before, after))
    return to_wire(after)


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


def _items(sent: list[Any], before: list[Any], after: list[Any]) -> Iterator[Any]:
    """Pairs each item with the one that it was: an equal one, one of its name, or by position."""
    known = {codec.dumps(item): index for index, item in enumerate(before)}
    names = {_name(item): index for index, item in enumerate(before) if _name(item)}
    for position, item in enumerate(map(to_wire, after)):
        fallback = None if _name(item) or position >= len(before) else position
        index = known.get(codec.dumps(item), names.get(_name(item), fallback))
        if index is not None and _was_read_from(before[index], sent[index]):
            yield carry_over(sent[index], before[index], item)
        else:
            yield item


def _name(item: Any) -> str:
    return str(item.get("name") or "") if isinstance(item, dict) else ""


def _was_read_from(read: Any, sent: Any) -> bool:
    """A set, or a validator that sorts, puts the items in another order."""
    if not (isinstance(read, dict) and isinstance(sent, dict)):
        return False
    plain = (key for key, value in sent.items() if not isinstance(value, dict | list))
    return all(read.get(key) == sent[key] for key in plain)
