"""The API client's metrics. Every process has some, so they travel as an author's metrics do."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from rayconcile.kube import requests

NAMES = ("rayconcile_api_requests", "rayconcile_api_request_duration_seconds")
_LABELS = ("verb", "kind", "subresource")


class _Requests(Collector):
    def collect(self) -> Iterator[Metric]:
        by_code, rows = Counter[tuple[str, ...]](), dict[tuple[str, ...], list[float]]()
        for (method, code, parts), row in requests.counts.copy().items():
            target, row = requests.Target(*parts), list(row)
            labels = (target.verb(method), target.kind, target.subresource)
            by_code[(*labels, str(code))] += int(sum(row[:-1]))
            rows[labels] = list(map(sum, zip(row, rows.get(labels, [0] * len(row)), strict=True)))
        total = CounterMetricFamily(
            NAMES[0], "Requests to the API server.", labels=(*_LABELS, "code")
        )
        for labels_and_code, count in by_code.items():
            total.add_metric(labels_and_code, count)
        latency = HistogramMetricFamily(NAMES[1], "How long they take.", labels=_LABELS)
        bounds = [*map(str, requests.BUCKETS), "+Inf"]
        for these, row in rows.items():
            latency.add_metric(
                these, list(zip(bounds, itertools.accumulate(row[:-1]), strict=True)), row[-1]
            )
        return iter((total, latency))


@functools.cache
def register() -> None:
    REGISTRY.register(_Requests())
