"""The objects of one watch, as compact JSON: half the size of dicts, and free for the collector."""

import itertools
import sys
from collections.abc import Collection, Iterator

from rayconcile.api.components import Key
from rayconcile.kube import codec
from rayconcile.kube.finalizers import holds_of
from rayconcile.kube.kinds import Object


def key_of(obj: Object) -> Key:
    meta = obj["metadata"]
    return Key(sys.intern(meta.get("namespace") or ""), meta["name"], meta.get("uid") or "")


def pack(obj: Object, managers: bool = False) -> bytes:
    """With `managers` it keeps the managed fields that bear on an apply."""
    if "managedFields" in obj["metadata"]:
        meta = dict(obj["metadata"])
        entries = meta.pop("managedFields")
        if managers:
            meta["managedFields"] = [one for one in entries if one.get("subresource") != "status"]
        obj = {**obj, "metadata": meta}
    # orjson returns its working buffer, which is many times too large to keep.
    return memoryview(codec.dumps(obj)).tobytes()


def is_older(version: str, other: str) -> bool:
    """The API server's resource versions of one kind are ordered like the integers they spell.

    An extension server's may be opaque. Then neither is older, which costs runs and loses none.
    """
    return (len(version), version) < (len(other), other) and (version + other).isdigit()


def is_covered(version: str, by: str) -> bool:
    """Whether the state at version `by` includes the change at `version`."""
    return version == by or is_older(version, by)


class Record:
    __slots__ = ("body", "finalizers", "generation", "key", "terminating", "version")

    def __init__(self, obj: Object, key: Key | None = None, managers: bool = False) -> None:
        meta = obj["metadata"]
        self.key = key or key_of(obj)
        self.version: str = meta["resourceVersion"]
        self.generation: int | None = meta.get("generation")
        self.terminating = "deletionTimestamp" in meta
        self.finalizers = holds_of(meta)
        self.body = pack(obj, managers)

    def unpack(self) -> Object:
        obj: Object = codec.loads(self.body)
        return obj


class Store:
    """Records by namespace and name."""

    def __init__(self) -> None:
        self._namespaces: dict[str, dict[str, Record]] = {}
        self._count = 0

    def get(self, namespace: str, name: str) -> Record | None:
        names = self._namespaces.get(namespace)
        return None if names is None else names.get(name)

    def find(self, key: Key) -> Record | None:
        record = self.get(key.namespace, key.name)
        return record if record is not None and record.key.uid == key.uid else None

    def named(self, name: str) -> list[Record]:
        return [names[name] for names in self._namespaces.values() if name in names]

    def within(self, namespace: str) -> Collection[Record]:
        return self._namespaces.get(namespace, {}).values()

    def put(self, record: Record) -> None:
        names = self._namespaces.setdefault(record.key.namespace, {})
        self._count += record.key.name not in names
        names[record.key.name] = record

    def remove(self, key: Key) -> None:
        names = self._namespaces[key.namespace]
        del names[key.name]
        self._count -= 1
        if not names:
            del self._namespaces[key.namespace]

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(map(dict.values, self._namespaces.values()))

    def __len__(self) -> int:
        return self._count
