"""Combines the readings of a replica's processes into the author's part of `/metrics`."""

import functools
import itertools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from prometheus_client import Metric

from rayconcile.clock import Clock, now
from rayconcile.observe import request_metrics
from rayconcile.observe.metrics import MetricSet, is_reserved
from rayconcile.observe.reader import (
    PROCESS_RULES,
    REPORT_WITHIN,
    Child,
    Family,
    Labels,
    Reader,
    Reading,
    Rule,
    Samples,
)

MOST_SERIES = 10_000
_GONE_AFTER = 3 * REPORT_WITHIN
_FORGOTTEN_AFTER = 3600.0
"""Until then, a reading that is sent again is recognised."""
_OPERATIONS: dict[Rule, Callable[[list[float]], float]] = {"sum": sum, "max": max, "min": min}

_Key: TypeAlias = tuple[str, Labels]

log = logging.getLogger("rayconcile")


@dataclass
class _Process:
    number: int
    heard_at: float
    children: list[Child]
    """Those that count only while it runs."""


class Combiner:
    """`own` reads the process that it is in. Any thread may call it."""

    def __init__(self, own: Reader, clock: Clock = now, most_series: int = MOST_SERIES) -> None:
        self._own, self._clock, self._most_series = own, clock, most_series
        self._lock = threading.RLock()
        self._processes: dict[str, _Process] = {}
        self._families: dict[str, Family] = {}
        self._kept: dict[_Key, Child] = {}
        self._sizes: dict[_Key, int] = {}
        """The children that are within the limit, each with its number of series."""
        self._series = 0
        self._removed: dict[_Key, tuple[float, float]] = {}
        """When, by the remover's clock and by ours. An earlier write may still be on its way."""
        self._dropped: Counter[str] = Counter()
        first = own.read()
        self._own_process = first.process
        """It is never forgotten, and so stays first."""
        self.add([first])

    def add(self, readings: Iterable[Reading]) -> None:
        """Each process's readings must come in order. One that comes again is ignored."""
        with self._lock:
            for reading in readings:
                self._add(reading)
            self._expire()

    def page(self) -> bytes:
        with self._lock:
            self.add([self._own.read()])
            metrics = MetricSet()
            for child in self._combined():
                name, kind, text = child.family
                family = metrics.families.setdefault(name, Metric(name, text, kind))
                for (sample, inner), value in child.samples.items():
                    family.add_sample(sample, dict(child.labels + inner), value)
            series = metrics.labelled()
            series.gauge("rayconcile_custom_series", "Series of your own metrics.", self._series)
            for name, count in self._dropped.items():
                text = "Updates of your own metrics that were left out."
                series.counter("rayconcile_custom_dropped", text, count, metric=name)
        return metrics.exposition()

    def _add(self, reading: Reading) -> None:
        process = self._processes.setdefault(reading.process, _Process(0, 0, []))
        if reading.number <= process.number:
            return
        process.number, process.heard_at, process.children = reading.number, self._clock(), []
        for name, labels, at in reading.removals:
            earlier, _ = self._removed.get((name, labels), (at, 0))
            self._removed[name, labels] = (max(at, earlier), self._clock())
        if names := {removal.name for removal in reading.removals}:
            # A total that another process goes on raising comes back, and starts from nothing.
            fresh = {(one.name, one.labels): (one.at, 0.0) for one in reading.removals}
            for key, child in list(self._kept.items()):
                if key[0] in names and _is_removed(child, fresh):
                    del self._kept[key]
            self._free_places()
        for child in reading.children:
            if child.rule == "last" and self._removed and _is_removed(child, self._removed):
                continue
            if (fault := self._fault(child)) is not None:
                self._drop(child.family.name, fault)
            elif child.rule in ("total", "last"):
                self._keep(child)
            elif not reading.last:
                process.children.append(child)

    def _fault(self, child: Child) -> str | None:
        """Why it cannot be shown. Otherwise it is given its place."""
        name, key = child.family.name, (child.family.name, child.labels)
        if name in request_metrics.NAMES:
            return None
        if is_reserved(name):
            return "Rayconcile uses names that start like it; rename it"
        kept = self._kept.get(key)
        unlike = kept and kept.rule == "total" and kept.samples.keys() != child.samples.keys()
        if unlike or self._families.setdefault(name, child.family).type != child.family.type:
            return "two processes give it different types or buckets; declare it once"
        if key not in self._sizes and name not in PROCESS_RULES:
            if self._series + len(child.samples) > self._most_series:
                return (
                    f"your metrics have met the limit of {self._most_series} series; "
                    "use labels with fewer values, or remove those of deleted objects"
                )
            self._sizes[key] = len(child.samples)
            self._series += len(child.samples)
        return None

    def _drop(self, name: str, fault: str) -> None:
        if name not in self._dropped:
            log.warning("/metrics leaves out series of %s: %s", name, fault)
        self._dropped[name] += 1

    def _keep(self, child: Child) -> None:
        key = (child.family.name, child.labels)
        kept = self._kept.get(key)
        if kept is not None and child.rule == "total":
            samples = {one: value + child.samples[one] for one, value in kept.samples.items()}
            self._kept[key] = replace(kept, samples=samples)
        elif kept is None or child.at >= kept.at:
            self._kept[key] = child

    def _expire(self) -> None:
        now = self._clock()
        for name, process in list(self._processes.items()):
            if now - process.heard_at > _FORGOTTEN_AFTER and name != self._own_process:
                del self._processes[name]
            elif now - process.heard_at > _GONE_AFTER:
                process.children = []
        self._removed = {k: v for k, v in self._removed.items() if now - v[1] <= _GONE_AFTER}
        self._free_places()

    def _free_places(self) -> None:
        for key in self._sizes.keys() - self._kept.keys() - self._running().keys():
            self._series -= self._sizes.pop(key)

    def _running(self) -> dict[_Key, list[Child]]:
        alike: dict[_Key, list[Child]] = {}
        for process in self._processes.values():
            for child in process.children:
                alike.setdefault((child.family.name, child.labels), []).append(child)
        return alike

    def _combined(self) -> list[Child]:
        combined = dict(self._kept)
        for key, children in self._running().items():
            if key not in combined:
                changed = [child for child in children if child.rule != "first"]
                combined[key] = _merged(changed) if changed else children[0]
        return [combined[key] for key in sorted(combined)]


def _merged(children: list[Child]) -> Child:
    first = children[0]
    samples: Samples = {
        key: _OPERATIONS[first.rule]([one.samples[key] for one in children if key in one.samples])
        for key in first.samples
    }
    return replace(first, samples=samples)


def _is_removed(child: Child, removed: dict[_Key, tuple[float, float]]) -> bool:
    sizes = range(len(child.labels) + 1)
    subsets = (one for size in sizes for one in itertools.combinations(child.labels, size))
    found = (removed.get((child.family.name, labels)) for labels in subsets)
    return any(times is not None and times[0] >= child.at for times in found)


@functools.cache
def combiner() -> Combiner:
    """The driver's. There is one for a process, as there is one default registry."""
    request_metrics.register()
    return Combiner(Reader())
