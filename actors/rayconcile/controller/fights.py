"""Notices when a controller sets the same fields back again and again."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rayconcile.clock import Clock
from rayconcile.observe.changes import Change, Write

_PROMPT_REPAIRS = 3
_FIRST_DELAY, _LONGEST_DELAY = 1.0, 60.0
_QUIET = 60.0
"""A fight is over when this long has passed after its delay, with no repair."""
_MOST_WATCHED = 20_000


@dataclass(slots=True)
class Streak:
    """The same update of one object, several times in a row."""

    change: Change
    digest: bytes
    at: float
    count: int = 1
    announced: bool = False

    @property
    def delay(self) -> float:
        excess = self.count - _PROMPT_REPAIRS - 1
        return 0 if excess < 0 else min(_LONGEST_DELAY, _FIRST_DELAY * 2.0 ** min(excess, 20))

    def __str__(self) -> str:
        change = self.change
        other = " and ".join(change.repaired) or "another writer"
        return (
            f"{other} keeps changing {', '.join(change.fields)} of {change.object}, and this "
            "controller keeps changing it back; leave the field out of one of them"
        )


class Fights:
    """For one controller. Objects are known by UID, and what they write by `Change.object`."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._streaks: OrderedDict[str, dict[str, Streak]] = OrderedDict()

    def note(self, uid: str, writes: Iterable[Write]) -> None:
        now, streaks = self._clock(), self._current(uid)
        for write in writes:
            streak = streaks.get(write.change.object)
            if not write.digest:
                # What is made again is another object, which may need the same update.
                streaks.pop(write.change.object, None)
            elif streak is not None and streak.digest == write.digest:
                streak.change, streak.at, streak.count = write.change, now, streak.count + 1
            else:
                streaks[write.change.object] = Streak(write.change, write.digest, now)
        self._streaks.pop(uid, None)
        if streaks:
            self._streaks[uid] = streaks
        while len(self._streaks) > _MOST_WATCHED or self._is_over(next(iter(self._streaks), None)):
            self._streaks.popitem(last=False)

    def delay(self, uid: str, changed: str) -> float:
        """For a run that a change of that object causes. Other causes wait for nothing."""
        streak = self._streaks.get(uid, {}).get(changed)
        return streak.delay if streak is not None and self._lasts(streak) else 0

    def of(self, uid: str) -> list[Streak]:
        return (
            [one for one in self._current(uid).values() if one.delay]
            if uid in self._streaks
            else []
        )

    def fighting(self) -> Iterator[str]:
        return filter(self.of, list(self._streaks))

    def _current(self, uid: str) -> dict[str, Streak]:
        return {name: one for name, one in self._streaks.get(uid, {}).items() if self._lasts(one)}

    def _lasts(self, streak: Streak) -> bool:
        return self._clock() - streak.at <= streak.delay + _QUIET

    def _is_over(self, uid: str | None) -> bool:
        return uid is not None and not self._current(uid)
