"""Keeps a run's own writes from waking its object, and the next run from missing them."""

from collections.abc import Iterable

from rayconcile.kube.kinds import Object
from rayconcile.watch.feed import Change
from rayconcile.watch.store import Record, is_covered, is_older


class Echoes:
    """What one object's runs have written, until the watch has shown it."""

    __slots__ = ("_minor", "_noted", "_own", "_shown", "ahead", "unsure")

    def __init__(self) -> None:
        self.ahead: Record | None = None
        """What a run wrote, while the watch has yet to show it."""
        self.unsure = False
        """A run ended with no report, so it may have written what `ahead` does not show."""
        self._shown = ""
        """The version that the latest run was given, if that was ahead of the watch."""
        self._own: tuple[str, ...] = ()
        """Resource versions of the runs' own writes that the watch has yet to show."""
        self._noted: list[str] | None = None
        """During a run: versions of changes that may turn out to be its own."""
        self._minor: list[str] = []
        """Likewise, of those that deduplication skips."""

    @property
    def is_empty(self) -> bool:
        return self._noted is None and not (self.ahead or self.unsure or self._own)

    def begin(self) -> None:
        self._noted, self._shown = [], "" if self.ahead is None else self.ahead.version

    def end(
        self, stored: Record, written: Record | None, versions: Iterable[str], unsure: bool
    ) -> tuple[bool, bool]:
        """Whether someone else changed the object in mid-run: so that it matters, and otherwise."""
        noted, self._noted, self.unsure = self._noted or [], None, unsure
        minor, self._minor = self._minor, []
        own = {*versions, *self._own}
        self._own = tuple(version for version in own if is_older(stored.version, version))
        # Releasing the last finalizer deletes the object, and the answer keeps the old version.
        if written is not None and (
            is_older(stored.version, written.version)
            or (written.terminating and written.version == stored.version)
        ):
            self.ahead = written
        return not own.issuperset(noted), not own.issuperset(minor)

    def explains(self, old: Record, change: Change, matters: bool) -> bool:
        """Hear a change, and say whether it needs no run now. `matters` is deduplication's view."""
        version = change.last.version
        if is_older(version, old.version):
            # The cluster was restored from a backup, so versions will be used a second time.
            self.ahead, self._own, self._shown = None, (), ""
        echo = version in self._own
        self._own = tuple(one for one in self._own if is_older(version, one))
        if self.ahead is not None and not is_older(version, self.ahead.version):
            self.ahead = None
        if self._shown and is_covered(version, self._shown):
            return True
        if not echo and self._noted is None:
            return False
        # A write that changed nothing is answered with the version of someone else's change,
        # so a version alone does not prove an echo.
        if matters and _content(old.unpack()) != _content(change.obj):
            return False
        if not echo and self._noted is not None:
            (self._noted if matters else self._minor).append(version)
        return True


def _content(obj: Object) -> Object:
    """All but what the framework writes for a run."""
    ours = ("resourceVersion", "generation", "finalizers", "managedFields")
    meta = {name: value for name, value in obj["metadata"].items() if name not in ours}
    return {**obj, "metadata": meta, "status": None}
