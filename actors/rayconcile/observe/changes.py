"""One write that changed something, as the log and `rayconcile status` tell it."""

from dataclasses import dataclass, field

MOST_FIELDS = 10


@dataclass(frozen=True)
class Change:
    """It holds paths, and never a value."""

    action: str
    """created, updated, deleted or pruned; or patched, if its state before is unknown."""
    object: str
    fields: list[str] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    """The other field managers that had set those fields."""

    def __str__(self) -> str:
        fields = f": {', '.join(self.fields)}" if self.fields else ""
        others = f" (last set by {', '.join(self.repaired)})" if self.repaired else ""
        return f"{self.action} {self.object}{fields}{others}"


@dataclass(frozen=True, slots=True)
class Write:
    """A change, with what lets its consumer know it again."""

    change: Change
    mark: str
    """The resource version that it made, or the UID that it deleted."""
    digest: bytes = b""
    """For an update: equal for two that set the same fields to the same values."""


def first_of(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most else [*items[:most], f"and {len(items) - most} more"]
