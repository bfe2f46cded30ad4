"""The recent runs of a controller's objects, in a bounded amount of memory."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from rayconcile.observe.changes import Write

MOST_BYTES = 8 * 2**20
"""For all the controllers of a replica."""
_RUNS_EACH = 10
_RUN_BYTES, _WRITE_BYTES, _TEXT_BYTES = 600, 450, 60


class PastRun(NamedTuple):
    ended_at: float
    seconds: float
    causes: tuple[str, ...]
    verdict: str
    message: str
    writes: tuple[Write, ...]
    own_fields: tuple[str, ...]
    """Those of its object that the framework wrote, as JSON pointers."""

    def size(self) -> int:
        """An estimate of the bytes that it holds, on the high side."""
        texts = (self.message, *self.causes, *self.own_fields)
        for write in self.writes:
            texts += (write.change.object, *write.change.fields, *write.change.repaired)
        overhead = _RUN_BYTES + _WRITE_BYTES * len(self.writes) + _TEXT_BYTES * len(texts)
        return overhead + sum(map(len, texts))


class _Table:
    """When it is full, it forgets the object that ran longest ago."""

    def __init__(self, most_bytes: int) -> None:
        self.runs: OrderedDict[str, list[tuple[PastRun, int]]] = OrderedDict()
        self._room = most_bytes

    def add(self, uid: str, run: PastRun) -> None:
        self.runs[uid] = runs = self.runs.pop(uid, [])
        runs.append((run, size := run.size()))
        self._room -= size
        if len(runs) > _RUNS_EACH:
            self._room += runs.pop(0)[1]
        while self._room < 0:
            for _, size in self.runs.popitem(last=False)[1]:
                self._room += size

    def of(self, uid: str) -> Iterator[PastRun]:
        return (run for run, _ in self.runs.get(uid, ()))


class History:
    """Runs that changed another object are kept apart, so that quiet ones never push them out."""

    def __init__(self, most_bytes: int) -> None:
        self._changing, self._quiet = _Table(most_bytes * 7 // 8), _Table(most_bytes // 8)

    def add(self, uid: str, run: PastRun) -> None:
        (self._changing if run.writes else self._quiet).add(uid, run)

    def of(self, uid: str) -> list[PastRun]:
        """The newest first."""
        runs = [*self._changing.of(uid), *self._quiet.of(uid)]
        return sorted(runs, key=lambda run: -run.ended_at)

    def marks(self, uid: str) -> set[str]:
        return {write.mark for run in self._changing.of(uid) for write in run.writes}
