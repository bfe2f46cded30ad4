"""Reads a process's default `prometheus_client` registry, as what has changed since last time.

`prometheus_client` does not record when a gauge was set or a series removed, and combining
processes needs both. So this is the one module that reaches into its private attributes.
"""

import functools
import logging
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakSet

import prometheus_client
from prometheus_client import REGISTRY, Enum, Gauge, Info, Metric
from prometheus_client.metrics import MetricWrapperBase

REPORT_WITHIN = 10.0
"""A process that runs gives a reading at least this often."""

Labels: TypeAlias = tuple[tuple[str, str], ...]
"""Sorted by name."""
Samples: TypeAlias = Mapping[tuple[str, Labels], float]
Rule: TypeAlias = Literal["total", "last", "sum", "max", "min", "first"]
"""How processes combine. `total` and `last` outlive a process; the others need it running."""

_MOST_REMOVALS = 50_000
_TOTALS = ("counter", "histogram", "summary")
_INNER_LABELS = {"histogram": "le", "gaugehistogram": "le", "summary": "quantile"}
_ABOUT_PYTHON = (prometheus_client.GC_COLLECTOR, prometheus_client.PLATFORM_COLLECTOR)
_MODES: dict[str, Rule] = {"sum": "sum", "max": "max", "min": "min"}
PROCESS_RULES: dict[str, Rule] = {
    "process_cpu_seconds": "total",
    "process_resident_memory_bytes": "sum",
    "process_virtual_memory_bytes": "sum",
    "process_open_fds": "max",
    "process_max_fds": "min",
    "process_start_time_seconds": "min",
}

log = logging.getLogger("rayconcile")


class Family(NamedTuple):
    name: str
    type: str
    help: str


@dataclass(frozen=True)
class Child:
    """A metric with one set of label values. Each of its samples is a series."""

    family: Family
    labels: Labels
    rule: Rule
    samples: Samples
    """For a `total`, the rise since the last reading."""
    at: float = 0.0
    """When a `last` was set, or a `total` was created."""


class Removal(NamedTuple):
    """The children that have at least these labels were removed."""

    name: str
    labels: Labels
    at: float


@dataclass(frozen=True)
class Reading:
    process: str
    number: int
    children: tuple[Child, ...]
    removals: tuple[Removal, ...] = ()
    last: bool = False


def is_metric(value: object) -> bool:
    if isinstance(value, MetricWrapperBase):
        return True
    return hasattr(type(value), "collect") and any(value is one for one in _collectors(REGISTRY))


class Reader:
    """What a gauge holds when this is made came from an import, and so is alike in each process."""

    def __init__(self, registry: Any = REGISTRY, clock: Callable[[], float] = time.time) -> None:
        self._registry, self._clock = registry, clock
        self._process, self._number = uuid.uuid4().hex, 0
        self._before: dict[tuple[str, Labels], Child] = {}
        self._set_at: WeakKeyDictionary[Any, float | None] = WeakKeyDictionary()
        """`None` for a gauge that was only raised and lowered."""
        # Bounded, since a driver is read only when it is scraped, which may be never.
        self._removals: deque[Removal] = deque(maxlen=_MOST_REMOVALS)
        self._failed: set[str] = set()
        _listeners().add(self)

    def read(self, last: bool = False) -> Reading:
        removals = tuple(self._removals.pop() for _ in range(len(self._removals)))
        now: dict[tuple[str, Labels], Child] = {}
        for collector in _collectors(self._registry):
            try:
                parts = (one for child in self._children(collector) for one in _parts(child))
                now |= {(one.family.name, one.labels): one for one in parts}
            except Exception as error:
                # Its totals must not be counted from nothing when it works again.
                now = self._before | now
                if (name := str(collector)) not in self._failed:
                    self._failed.add(name)
                    log.warning("the metric %s cannot be read, and is left out: %r", name, error)
        changes = (_change(self._before.get(key), child) for key, child in now.items())
        children = tuple(filter(None, changes))
        self._before, self._number = now, self._number + 1
        return Reading(self._process, self._number, children, removals, last)

    def _children(self, collector: Any) -> Iterator[Child]:
        if collector in _ABOUT_PYTHON:
            return
        if not isinstance(collector, MetricWrapperBase):
            for metric in collector.collect():
                yield from _split(metric)
            return
        family = Family(collector._name, str(collector._type), collector._documentation)
        names = collector._labelnames
        for values, child in (collector._metrics.copy() if names else {(): collector}).items():
            # The time first, so that a value is never taken for newer than it is.
            at = self._set_at.get(child)
            labels, samples = _sorted(dict(zip(names, values, strict=True))), {}
            for sample in child._samples():
                if sample.name == "_created":
                    at = sample.value
                else:
                    samples[family.name + sample.name, _sorted(sample.labels)] = sample.value
            yield Child(family, labels, self._rule(child, samples), samples, at or 0.0)

    def _rule(self, child: Any, samples: Samples) -> Rule:
        if child._type in _TOTALS:
            return "total"
        touched = child in self._set_at
        mode = _MODES.get(getattr(child, "_multiprocess_mode", "").removeprefix("live"))
        if mode and (touched or any(samples.values())):
            return mode
        if not touched:
            return "first"
        return "sum" if self._set_at[child] is None else "last"

    def _wrote(self, child: Any, outright: bool) -> None:
        if outright or self._set_at.setdefault(child, None) is not None:
            self._set_at[child] = self._clock()

    def _removed(self, metric: Any, labels: Mapping[str, object]) -> None:
        if metric._labelnames and metric in self._registry._collector_to_names:
            self._removals.append(Removal(metric._name, _sorted(labels), self._clock()))


def _collectors(registry: Any) -> list[Any]:
    return list(registry._collector_to_names.copy())


def _sorted(labels: Mapping[str, object]) -> Labels:
    return tuple(sorted((name, str(value)) for name, value in labels.items()))


def _split(metric: Metric) -> Iterator[Child]:
    """The children of a custom collector's metric."""
    family = Family(metric.name, metric.type, metric.documentation)
    children: dict[Labels, dict[tuple[str, Labels], float]] = {}
    for sample in metric.samples:
        if sample.name != f"{metric.name}_created":
            labels = _sorted(sample.labels)
            inner = tuple(pair for pair in labels if pair[0] == _INNER_LABELS.get(metric.type))
            outer = tuple(pair for pair in labels if pair not in inner)
            children.setdefault(outer, {})[sample.name, inner] = float(sample.value)
    rule = PROCESS_RULES.get(metric.name, "total" if metric.type in _TOTALS else "first")
    return (Child(family, labels, rule, samples) for labels, samples in children.items())


def _parts(child: Child) -> list[Child]:
    """A summary's quantiles may fall and cannot be added up, so each is treated as a gauge."""
    if child.family.type != "summary":
        return [child]
    name = child.family.name
    quantiles = [
        Child(child.family, _sorted(dict(child.labels + inner)), "first", {(name, ()): value})
        for (sample, inner), value in child.samples.items()
        if sample == name
    ]
    totals = {key: value for key, value in child.samples.items() if key[0] != name}
    return [replace(child, samples=totals), *quantiles]


def _change(before: Child | None, child: Child) -> Child | None:
    if child.rule not in ("total", "last") or before is None:
        return child
    if child == before:
        return None
    if child.rule == "last" or child.at != before.at:
        return child
    rises = {key: value - before.samples.get(key, 0) for key, value in child.samples.items()}
    # Only a sum may fall, by a negative observation. Anything else has started again.
    if any(rise < 0 for (name, _), rise in rises.items() if name != f"{child.family.name}_sum"):
        return child
    return replace(child, samples=rises)


@functools.cache
def _listeners() -> WeakSet[Reader]:
    readers: WeakSet[Reader] = WeakSet()

    def after(owner: type, name: str, tell: Callable[..., None]) -> None:
        if (method := getattr(owner, name, None)) is None:
            return

        @functools.wraps(method)
        def told(self: Any, *arguments: Any, **keywords: Any) -> None:
            method(self, *arguments, **keywords)
            for reader in readers:
                tell(reader, self, *arguments, *keywords.values())

        setattr(owner, name, told)

    def remove(reader: Reader, metric: Any, *values: object) -> None:
        reader._removed(metric, dict(zip(metric._labelnames, values, strict=False)))

    def remove_by_labels(reader: Reader, metric: Any, labels: Mapping[str, object]) -> None:
        if labels:
            reader._removed(metric, labels)

    for owner, name in ((Gauge, "set"), (Enum, "state"), (Info, "info")):
        after(owner, name, lambda reader, child, *_: reader._wrote(child, True))
    for name in ("inc", "dec"):
        after(Gauge, name, lambda reader, child, *_: reader._wrote(child, False))
    after(MetricWrapperBase, "remove", remove)
    after(MetricWrapperBase, "clear", remove)
    after(MetricWrapperBase, "remove_by_labels", remove_by_labels)
    return readers
