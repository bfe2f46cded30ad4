"""How many runs of plain handlers may start in a process whose other threads must stay responsive.

Each thread that computes adds 5 ms to every wait for the interpreter lock, so with a hundred of
them no Lease is renewed in time. Threads that wait cost nothing. So runs start a few at a time, and
none starts while enough of them compute.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from rayconcile.clock import Clock

SAMPLE_EVERY = 0.01
MOST_COMPUTING = 4
"""For each core in use, since native code that releases the lock can use several."""
_LONG = 2.0
"""A run that has used this many CPU seconds counts for a third, so that a few hold nothing up."""
_SLICE = 0.004
"""A run that has used less has yet to hold the lock for a whole turn."""
_NOISE = 0.001
_TURN_SHARE = 35
"""A run that computes gets at least one part in so many of the CPU. One that polls gets less."""
_UNKNOWN_COST = 0.05
"""The CPU seconds that a controller's runs are taken to need, until one has ended."""
_GROUP_CPU = 0.1
"""Runs start in groups that need about this much CPU."""
_LONGEST_NEW = 1.0


class Meter(Protocol):
    began: bool
    in_handler: bool

    @property
    def seconds(self) -> float: ...


@dataclass
class _Run:
    controller: str
    meter: Meter
    added_at: float
    cpu: float = 0.0
    began_at: float | None = None
    is_new: bool = True
    """It may be about to compute."""
    computes_until: float = 0.0
    """In the CPU seconds of all runs, which pass no faster on a loaded machine."""


class Pacer:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._sampled_at = clock, clock()
        self._runs: dict[Hashable, _Run] = {}
        self._costs: dict[str, float] = {}
        self._cpu, self._cores = 0.0, 1.0

    def add(self, key: Hashable, controller: str, meter: Meter) -> None:
        self._runs[key] = _Run(controller, meter, self._clock())

    def remove(self, key: Hashable) -> None:
        if (run := self._runs.pop(key, None)) is not None and run.meter.began:
            used = run.meter.seconds
            self._costs[run.controller] = (self._costs.get(run.controller, used) + used) / 2

    def is_computing(self, key: Hashable) -> bool:
        self._sample_if_due()
        return key in self._runs and self._runs[key].computes_until > self._cpu

    def room(self, controller: str) -> int:
        """It may grow with no call to `remove`, so ask again after `SAMPLE_EVERY`."""
        self._sample_if_due()
        new, computing = 0, defaultdict[str, float](float)
        for run in self._runs.values():
            if run.meter.in_handler or not run.meter.began:
                new += run.is_new and run.controller == controller
                if run.computes_until > self._cpu:
                    computing[run.controller] += 1 if run.cpu < _LONG else 1 / 3
        if sum(computing.values()) < MOST_COMPUTING * self._cores:
            return self._group(controller)[0] - new
        # No controller starves another.
        return 0 if new or controller in computing else 1

    def _group(self, controller: str) -> tuple[int, float]:
        """How many runs may be new at once, and for how long.

        For as long as they would take to compute, so that those that first wait do not all
        compute together afterwards.
        """
        cost = max(self._costs.get(controller, _UNKNOWN_COST), 1e-6)
        size = min(max(int(_GROUP_CPU / cost), 2), 16)
        return size, min(size * cost, _LONGEST_NEW)

    def _sample_if_due(self) -> None:
        now, runs = self._clock(), self._runs.values()
        if now - self._sampled_at < SAMPLE_EVERY:
            return
        used = [run.meter.seconds - run.cpu for run in runs]
        total = sum(used)
        self._cores = max(1, round(total / (now - self._sampled_at)))
        # A sample in which none computed counts for little: the whole process may have paused.
        self._cpu += total if total > _SLICE else 2 * SAMPLE_EVERY
        self._sampled_at = now
        for run, seconds in zip(runs, used, strict=True):
            run.cpu += seconds
            if seconds > _NOISE and run.cpu > _SLICE:
                left = max(run.computes_until - self._cpu, 0) + (seconds - _NOISE) * _TURN_SHARE
                run.computes_until = self._cpu + min(left, max(run.cpu, 0.25), 1.0)
                run.is_new = False
            if run.began_at is None and run.meter.began:
                run.began_at = now
            run.is_new = run.is_new and self._is_still_new(run, now)

    def _is_still_new(self, run: _Run, now: float) -> bool:
        if run.began_at is not None:
            return now - run.began_at < self._group(run.controller)[1]
        # Until a handler has ended, all may be waiting for one thing, such as the lifespan.
        return run.controller not in self._costs or now - run.added_at < _LONGEST_NEW
