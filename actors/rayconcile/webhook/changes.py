"""Makes a mutator's changes in the object as it was sent, so that the rest of it stays as it was.

The mutator sees the object as its model reads it: with defaults, in other spellings, and perhaps
with a list in another order.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, TypeAlias

from rayconcile.kube import codec
from rayconcile.model.wire import to_wire
from rayconcile.webhook.patch import same

Read: TypeAlias = Callable[[Any], Any]
"""What the model would make of another value in the same place."""


def carry_over(sent: Any, before: Any, after: Any, read: Read = lambda value: value) -> Any:
    """`sent`, with the changes that lead from `before`, which is `read(sent)`, to `after`."""
    if same(before, after):
        return sent
    if isinstance(before, dict) and isinstance(after, dict):
        kept = sent if isinstance(sent, dict) else {}
        result = {key: value for key, value in kept.items() if key in after or key not in before}
        for key, value in after.items():
            if key not in before:
                result |= to_wire({key: value})
            elif not same(before[key], value):
                result[key] = carry_over(kept.get(key), before[key], value, _at(read, kept, key))
        return result
    if all(isinstance(one, list) for one in (sent, before, after)):
        return _items(sent, before, to_wire(after), read)
    return to_wire(after)


def _at(read: Read, holder: Any, key: str | int) -> Read:
    def read_part(value: Any) -> Any:
        changed = holder.copy()
        changed[key] = value
        try:
            return read(changed)[key]
        except (LookupError, TypeError):
            return None

    return read_part


def _items(sent: list[Any], before: list[Any], after: list[Any], read: Read) -> list[Any]:
    became = _pairs(before, after, {key for item in sent if isinstance(item, dict) for key in item})
    if _keeps_order(sent, before, read):
        result = list(after)
        for old, new in became.items():
            result[new] = carry_over(sent[old], before[old], after[new], _at(read, sent, old))
        return result
    # A set or a validator has sorted, merged or dropped items, so each is read by itself.
    places = {codec.dumps([item]): index for index, item in enumerate(before)}
    kept: list[Any] = []
    by_place: dict[int, list[Any]] = defaultdict(list)
    for item in sent:
        if (alone := read([item])) == []:
            kept.append(item)
        elif (index := places.get(codec.dumps(alone))) is None:
            return after
        elif index in became:
            kept.append(carry_over(item, before[index], after[became[index]], _at(read, [item], 0)))
            by_place[became[index]].append(kept[-1])
    as_sent = kept + [item for index, item in enumerate(after) if index not in by_place]
    if same(read(as_sent), read(after)):
        return as_sent
    return [one for index, item in enumerate(after) for one in by_place.get(index, [item])]


def _keeps_order(sent: list[Any], before: list[Any], read: Read) -> bool:
    if len(sent) != len(before):
        return False
    if _agree(before, sent, sent):
        return True
    backwards = read(sent[::-1])
    return isinstance(backwards, list) and _agree(before, backwards[::-1], sent)


def _agree(one: Any, other: Any, sent: Any) -> bool:
    """In the fields that were sent. A default may differ from one reading to the next."""
    if same(one, other):
        return True
    if all(isinstance(each, dict) for each in (one, other, sent)):
        return all(_agree(one.get(key), other.get(key), item) for key, item in sent.items())
    lists = all(isinstance(each, list) for each in (one, other, sent))
    return lists and len(one) == len(other) == len(sent) and all(map(_agree, one, other, sent))


def _pairs(before: list[Any], after: list[Any], keys: set[str]) -> dict[int, int]:
    """Where each item went: to an equal one, one of its name, or the most similar in `keys`."""
    old, new, pairs = dict(enumerate(before)), dict(enumerate(after)), dict[int, int]()
    for identity in (codec.dumps, _name, _all_but_name):
        waiting: dict[Any, deque[int]] = defaultdict(deque)
        for index, item in new.items():
            waiting[identity(item)].append(index)
        for index, item in list(old.items()):
            if (key := identity(item)) and waiting[key]:
                pairs[index] = waiting[key].popleft()
                del old[index], new[pairs[index]]
    left = {index: _parts(item, keys) for index, item in new.items() if not _name(item)}
    for index, item in old.items():
        if left and not _name(item):
            parts = _parts(item, keys)
            pairs[index] = max(left, key=lambda place: len(parts & left[place]))
            del left[pairs[index]]
    return pairs


def _name(item: Any) -> str:
    return str(item.get("name") or "") if isinstance(item, dict) else ""


def _all_but_name(item: Any) -> bytes | None:
    return codec.dumps(item | {"name": ""}) if _name(item) else None


def _parts(item: Any, keys: set[str]) -> set[bytes]:
    if isinstance(item, dict):
        return {codec.dumps([key, item[key]]) for key in keys & item.keys()}
    return set(map(codec.dumps, item if isinstance(item, list) else ()))
