"""Which shard an object is in, who owns each shard, and the rules for changing that.

The table lives in the annotations of the operator's Lease. All of this is stored format.
"""

import functools
import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from rayconcile.api.settings import Settings
from rayconcile.kube.kinds import Object

LAYOUT, VERSION, DRAINING = (f"rayconcile.io/{key}" for key in ("shards", "table", "draining"))
SHARD = "rayconcile.io/shard-"
SHARDED = "_shards_"
"""In the identity of a holder that keeps the table. Under any other holder the table is void."""
EVERY_SHARD = frozenset(range(256))
"""Of any layout."""
_ENTRY = re.compile(r"(\d{1,18})/(.+)")


@dataclass(frozen=True)
class Layout:
    count: int
    by: str

    @classmethod
    def of(cls, settings: Settings) -> "Layout | None":
        return cls(settings.shards, settings.shard_by) if settings.shards > 1 else None

    def shard_of(self, namespace: str, name: str) -> int:
        """The first 64 bits of SHA-256, cut into equal ranges."""
        text = namespace if self.by == "namespace" else f"{namespace}/{name}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) * self.count >> 64

    def __str__(self) -> str:
        """Every release works only under a table with its own text, so the hash is named here."""
        return f"{self.count} by {self.by} (sha256)"


@dataclass(frozen=True)
class Entry:
    term: int
    owner: str

    def __str__(self) -> str:
        return f"{self.term}/{self.owner}"


@dataclass(frozen=True)
class Member:
    """What a replica says in its member Lease."""

    layout: str = ""
    leaving: bool = False
    highest: int = 0
    """The highest version of a table that it has seen. It says so before it uses a term."""
    held: frozenset[int] = frozenset()
    """The shards in which it may be at work."""
    released: frozenset[tuple[int, int]] = frozenset()
    """Each draining shard, with its term, in which it has stopped for good."""


@dataclass(frozen=True)
class Table:
    layout: str
    version: int
    """Rises with each change. A shard's term is the version at which it got its owner."""
    entries: Mapping[int, Entry] = field(default_factory=dict)
    draining: frozenset[int] = frozenset()

    @classmethod
    def stored_in(cls, lease: Object | None) -> "Table | None":
        notes = (lease or {}).get("metadata", {}).get("annotations") or {}
        if LAYOUT not in notes or not notes.get(VERSION, "").isdecimal():
            return None
        return _parsed(tuple(notes.items()))

    @classmethod
    def in_force(cls, lease: Object | None) -> "Table | None":
        holder = ((lease or {}).get("spec") or {}).get("holderIdentity")
        return cls.stored_in(lease) if not holder or SHARDED in holder else None

    def annotations(self) -> dict[str, str]:
        notes = {f"{SHARD}{shard}": str(entry) for shard, entry in self.entries.items()}
        draining = ",".join(map(str, sorted(self.draining)))
        return notes | {LAYOUT: self.layout, VERSION: str(self.version), DRAINING: draining}

    def of(self, owner: str) -> dict[int, int]:
        """The term of each shard of that owner, draining ones too."""
        return {shard: one.term for shard, one in self.entries.items() if one.owner == owner}

    def balanced(
        self, count: int, members: Mapping[str, Member], gone: Collection[str]
    ) -> "Table | None":
        """The next table, or `None` if this one will do. `gone` are owners that cannot write."""
        version = max([self.version, *(one.highest for one in members.values())]) + 1
        entries = {
            shard: entry
            for shard, entry in self.entries.items()
            if entry.owner not in gone and not self._is_released(shard, members.get(entry.owner))
        }
        draining = {shard for shard in self.draining if shard in entries}
        kept: dict[str, list[int]] = {
            name: []
            for name, one in members.items()
            if one.layout == self.layout and not one.leaving
        }
        for shard, entry in sorted(entries.items()):
            if shard not in draining and entry.owner in kept:
                kept[entry.owner].append(shard)
            elif entry.owner in members:
                draining.add(shard)
        # A table that was lost with its Lease may still have owners at work.
        held = {shard for one in members.values() for shard in one.held}
        held |= EVERY_SHARD if self.awaited(members) else set()
        free = [shard for shard in range(count) if shard not in entries and shard not in held]
        # The larger shares go to those who have most, so that the fewest shards move.
        for rank, name in enumerate(sorted(kept, key=lambda name: (-len(kept[name]), name))):
            share = count // len(kept) + (rank < count % len(kept))
            draining.update(kept[name][share:])
            for _ in range(min(len(free), share - len(kept[name]))):
                entries[free.pop(0)] = Entry(version, name)
        changed = entries != self.entries or draining != self.draining
        return Table(self.layout, version, entries, frozenset(draining)) if changed else None

    def awaited(self, members: Mapping[str, Member]) -> list[str]:
        """Those still at work in another layout. Their objects may be in any shard of this one."""
        return sorted(n for n, one in members.items() if one.held and one.layout != self.layout)

    def _is_released(self, shard: int, owner: Member | None) -> bool:
        return owner is not None and (shard, self.entries[shard].term) in owner.released


@functools.lru_cache(maxsize=4)
def _parsed(annotations: tuple[tuple[str, str], ...]) -> Table:
    """Cached, since the Lease is read at every renewal and its table seldom changes."""
    notes = dict(annotations)
    entries = {
        int(key.removeprefix(SHARD)): Entry(int(match[1]), match[2])
        for key, text in annotations
        if re.fullmatch(rf"{SHARD}\d+", key) and (match := _ENTRY.fullmatch(text))
    }
    draining = frozenset(map(int, re.findall(r"\d+", notes.get(DRAINING, ""))))
    return Table(notes[LAYOUT], int(notes[VERSION]), entries, draining)
