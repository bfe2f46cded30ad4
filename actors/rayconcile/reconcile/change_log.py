"""Logs each write of a run that changed something, and keeps it for the run's outcome."""

import hashlib
import logging
from collections.abc import Iterable

from rayconcile.children.copies import Place
from rayconcile.children.fields import held_by, minus, name_of
from rayconcile.kube import codec
from rayconcile.kube.kinds import Object
from rayconcile.model.diff import differences
from rayconcile.observe.changes import MOST_FIELDS, Change, Write, first_of
from rayconcile.observe.logs import shown

_MOST_WRITES = 200
"""Of one run, in its outcome. The log has them all."""
_LONGEST_PATH = 200
log = logging.getLogger("rayconcile")


class ChangeLog:
    def __init__(self) -> None:
        self.writes: list[Write] = []

    def wrote(
        self, before: Object | None, after: Object, manager: str, status: bool = False
    ) -> None:
        """Unless the write was for the `status`, a change there is someone else's."""
        version = after["metadata"].get("resourceVersion")
        # A review is answered, and not stored.
        if not version:
            return
        if before is None or before["metadata"].get("uid") != after["metadata"].get("uid"):
            return self._add(Write(Change("created", str(Place.of(after))), version))
        if before["metadata"]["resourceVersion"] == version:
            return
        found = differences(*(one if status else one | {"status": None} for one in (before, after)))
        if found:
            paths, losers = _paths(one.path for one in found), _losers(before, after, manager)
            digest = hashlib.sha256(codec.dumps([(one.path, one.after) for one in found])).digest()
            change = Change("updated", str(Place.of(after)), paths, losers)
            self._add(Write(change, version, digest[:16]))

    def patched(self, place: Place, patch: Object | list[Object], version: str) -> None:
        if isinstance(patch, dict):
            empty: Object = {"metadata": {}}
            paths = [one.path for one in differences(empty, empty | _nulls_shown(patch))]
        else:
            paths = [dotted(step["path"]) for step in patch if step.get("op") != "test"]
        self._add(Write(Change("patched", str(place), _paths(paths)), version))

    def removed(self, place: Place, uid: str, action: str = "deleted") -> None:
        self._add(Write(Change(action, str(place)), uid))

    def _add(self, write: Write) -> None:
        log.info("%s", write.change)
        if len(self.writes) < _MOST_WRITES:
            self.writes.append(write)


def dotted(pointer: str) -> str:
    return pointer.strip("/").replace("/", ".").replace("~1", "/").replace("~0", "~")


def _nulls_shown(patch: Object) -> Object:
    return {
        name: _nulls_shown(value) if isinstance(value, dict) else True
        for name, value in patch.items()
    }


def _paths(paths: Iterable[str]) -> list[str]:
    return [shown(path, _LONGEST_PATH) for path in first_of(list(paths), MOST_FIELDS)]


def _losers(before: Object, after: Object, manager: str) -> list[str]:
    """The other managers that the write took a field from."""

    def held(obj: Object) -> dict[tuple[str, ...], Object]:
        return {
            (name_of(one), one.get("operation", ""), one.get("subresource", "")): held_by(one)
            for one in obj["metadata"].get("managedFields") or ()
            if one.get("subresource") != "status" and name_of(one) != manager
        }

    kept = held(after)
    names = {key[0] for key, fields in held(before).items() if minus(fields, kept.get(key, {}))}
    return [shown(name) for name in sorted(names)]
