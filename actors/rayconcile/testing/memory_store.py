"""A recorder's objects, and who wrote which of their fields."""

import copy
import uuid
from collections import defaultdict
from typing import NamedTuple

from rayconcile.deploy.catalog import built_in
from rayconcile.errors import ConfigError
from rayconcile.kube.kinds import Kind, Object, segment
from rayconcile.kube.ownership import OWNER_LABEL
from rayconcile.kube.secrets import as_stored
from rayconcile.model.resource import KindLike, kind_of
from rayconcile.testing.edits import changes, overlaid, without

_IDENTITY = dict.fromkeys(("name", "namespace", "uid", "resourceVersion", "generation"))
_NEVER_INHERITED = {
    "status": None,
    "metadata": {"finalizers": None, "ownerReferences": None, "labels": {OWNER_LABEL: None}},
}


class Address(NamedTuple):
    kind: str
    namespace: str | None
    name: str


class MemoryStore:
    """The objects that outlast a run."""

    def __init__(self) -> None:
        self.objects: dict[Address, Object] = {}
        self.applied: defaultdict[Address, dict[str, Object]] = defaultdict(dict)
        """By field manager, its last manifest."""
        self.appliers: defaultdict[Address, set[str]] = defaultdict(set)
        """The controllers that apply each child."""
        self._updated: defaultdict[Address, dict[str, Object]] = defaultdict(dict)
        self._cluster_scoped: set[Kind] = set()

    def learn(self, kind: KindLike) -> Kind:
        if isinstance(kind, type) and kind.__declaration__.scope == "Cluster":
            self._cluster_scoped.add(kind_of(kind))
        return kind_of(kind)

    def address(self, kind: KindLike, name: str, namespace: str | None) -> Address:
        found = self.learn(kind)
        for step in (name, namespace or "default"):
            segment(step)
        endpoint = built_in(found)
        if found in self._cluster_scoped or (endpoint and not endpoint.namespaced):
            return Address(str(found), None, name)
        if namespace is None:
            raise ConfigError(
                f"{found} is namespaced and there is no namespace to assume; give one"
            )
        return Address(str(found), namespace, name)

    def place(self, obj: Object, namespace: str | None) -> Address:
        """Settle a manifest's namespace."""
        meta, kind = obj["metadata"], f"{obj['apiVersion']}/{obj['kind']}"
        if not meta.get("name"):
            raise ConfigError(f"the {obj['kind']} has no metadata.name; give it one")
        address = self.address(kind, meta["name"], meta.pop("namespace", None) or namespace)
        if address.namespace is not None:
            meta["namespace"] = address.namespace
        return address

    def stamped(self, address: Address, obj: Object) -> Object:
        """With a UID that is the same each time, so that an owner is known again."""
        uid = str(uuid.uuid5(uuid.NAMESPACE_URL, str(address)))
        stamp = {"uid": uid, "resourceVersion": "1", "generation": 1}
        given = {name: value for name, value in obj["metadata"].items() if value}
        return copy.deepcopy({**obj, "metadata": stamp | given})

    def put(self, address: Address, obj: Object) -> Object:
        self.objects[address] = self.stamped(address, as_stored(obj))
        return copy.deepcopy(self.objects[address])

    def remove(self, address: Address) -> None:
        for table in (self.objects, self.applied, self.appliers, self._updated):
            table.pop(address, None)

    def update(self, address: Address, obj: Object, manager: str | None) -> Object:
        """Store a create or a patch. The next apply of `manager` drops the fields that it omits."""
        changed = without(changes(self.objects.get(address, {}), as_stored(obj)), _NEVER_INHERITED)
        for fields in (self.applied[address], self._updated[address]):
            fields |= {name: without(held, changed) for name, held in fields.items()}
        if manager is not None:
            updated = self._updated[address]
            updated[manager] = overlaid(updated.get(manager), changed)
        return self.put(address, obj)

    def apply(self, address: Address, obj: Object, manager: str, inheriting: bool) -> Object:
        """Fields that this manager set before, and that no other one applies, are removed."""
        applied, manifest = self.applied[address], as_stored(obj)
        dropped = applied.pop(manager, {})
        if inheriting:
            dropped = overlaid(dropped, self._updated[address].pop(manager, {}))
        for kept in (*applied.values(), {"metadata": _IDENTITY}):
            dropped = without(dropped, kept)
        applied[manager] = copy.deepcopy(manifest)
        return self.put(
            address, overlaid(without(self.objects.get(address, {}), dropped), manifest)
        )
