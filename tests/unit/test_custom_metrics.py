"""The rules that combine an author's metrics. Each registry stands for one process."""

import itertools
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Counter, Enum, Gauge, Histogram, Metric, Summary
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from rayconcile.observe.combiner import Combiner
from rayconcile.observe.reader import Reader


class Replica:
    def __init__(self, declare, **options):
        self.now, self._ticks, self._declare = 0, itertools.count(2e9), declare
        self.driver, self.a, self.b = (self.process() for _ in range(3))
        self.combiner = Combiner(self.driver.reader, lambda: self.now, **options)

    def process(self, declare=None):
        registry = CollectorRegistry()
        metric = (declare or self._declare)(registry)
        return SimpleNamespace(metric=metric, reader=Reader(registry, self._ticks.__next__))

    def page(self, *reporting):
        self.combiner.add(process.reader.read() for process in reporting)
        families = text_string_to_metric_families(self.combiner.page().decode())
        samples = [one for family in families for one in family.samples]
        page = {" ".join((one.name, *one.labels.values())): one.value for one in samples}
        assert len(page) == len(samples)
        return page


def replica_of(kind, *labels, **options):
    return Replica(lambda registry: kind("m", "M.", labels, registry=registry, **options))


def test_a_counter_counts_each_process_once_and_never_falls():
    replica = replica_of(Counter)
    for process, amount in ((replica.driver, 1), (replica.a, 10), (replica.b, 100)):
        process.metric.inc(amount)
    reading = replica.a.reader.read()
    replica.combiner.add([reading, reading])
    assert replica.page(replica.a, replica.b)["m_total"] == 111
    replica.now += 10_000
    assert replica.page()["m_total"] == 111
    replica.a.metric.inc(2)
    replica.b.metric.reset()
    replica.b.metric.inc(200)
    assert replica.page(replica.a, replica.b)["m_total"] == 313


def test_histograms_add_up_bucket_by_bucket():
    replica = replica_of(Histogram, buckets=[1])
    replica.a.metric.observe(5)
    replica.page(replica.a)
    replica.a.metric.observe(-2)
    replica.b.metric.observe(0.5)
    expected = {"m_bucket 1.0": 2, "m_bucket +Inf": 3, "m_count": 3, "m_sum": 3.5}
    assert expected.items() <= replica.page(replica.a, replica.b).items()


class QuantileCollector:
    def __init__(self, registry):
        self.count, self.quantiles = 0, {}
        registry.register(self)

    def collect(self):
        metric = Metric("m", "M.", "summary")
        for sample in QuantileSummary._child_samples(self):
            metric.add_sample(f"m{sample.name}", sample.labels, sample.value)
        return [metric]


class QuantileSummary(Summary):
    def __init__(self, registry):
        self.count, self.quantiles = 0, {}
        super().__init__("m", "M.", registry=registry)

    def _child_samples(self):
        totals = [Sample("_count", {}, self.count), Sample("_sum", {}, 2 * self.count)]
        return totals + [Sample("", {"quantile": q}, value) for q, value in self.quantiles.items()]


@pytest.mark.parametrize("declare", [QuantileCollector, QuantileSummary])
@pytest.mark.parametrize("at_first", [{"0.5": 9}, {}], ids=["from the start", "once observed"])
def test_a_summarys_quantiles_are_not_totals_and_may_fall(declare, at_first):
    replica = Replica(declare)
    replica.a.metric.quantiles = at_first
    replica.page(replica.a)
    pages = []
    for count, median in ((100, 5), (101, 4), (102, 3)):
        replica.a.metric.count, replica.a.metric.quantiles = count, {"0.5": median}
        pages.append(replica.page(replica.a))
    assert [page["m_count"] for page in pages] == [100, 101, 102]
    assert [(page["m_sum"], page["m 0.5"]) for page in pages] == [(200, 5), (202, 4), (204, 3)]
    replica.b.metric.count, replica.b.metric.quantiles = 1, {"0.5": 3}
    page = replica.page(replica.b)
    assert (page["m_count"], page["m 0.5"]) == (103, 3)


def test_a_gauge_shows_the_last_value_set_even_if_that_process_held_it_already():
    replica = replica_of(Gauge)
    replica.a.metric.set(5)
    replica.b.metric.set(7)
    assert replica.page(replica.b, replica.a)["m"] == 7
    replica.a.metric.set(5)
    assert replica.page(replica.a, replica.b, replica.process())["m"] == 5
    replica.now += 10_000
    assert replica.page()["m"] == 5


def test_a_gauge_that_is_only_raised_and_lowered_is_summed_over_running_processes():
    replica = replica_of(Gauge)
    replica.b.metric.inc(2)
    with replica.a.metric.track_inprogress():
        assert replica.page(replica.a, replica.b)["m"] == 3
        replica.now += 31
        assert replica.page(replica.a)["m"] == 1
        replica.combiner.add([replica.a.reader.read(last=True)])
        assert replica.page()["m"] == 0


def test_a_gauge_set_during_the_import_is_shown_once():
    replica = Replica(lambda registry: Gauge("m", "M.", registry=registry).set(8))
    assert replica.page(replica.a, replica.b)["m"] == 8


@pytest.mark.parametrize(("mode", "value"), [("livesum", 8), ("max", 5), ("livemin", 3)])
def test_a_gauge_may_choose_its_rule(mode, value):
    replica = replica_of(Gauge, multiprocess_mode=mode)
    replica.a.metric.set(5)
    replica.b.metric.set(3)
    assert replica.page(replica.a, replica.b)["m"] == value


def test_an_enum_shows_the_last_state():
    replica = replica_of(Enum, states=["off", "on"])
    replica.a.metric.state("on")
    page = replica.page(replica.a, replica.b)
    assert (page["m off"], page["m on"]) == (0, 1)


@pytest.mark.parametrize("late", [False, True])
def test_one_process_removes_a_series_that_another_set(late):
    replica = replica_of(Gauge, "user")
    for user in ("ann", "bob"):
        replica.a.metric.labels(user).set(1)
    if not late:
        replica.page(replica.a)
    replica.b.metric.remove("ann")
    assert "m ann" not in replica.page(replica.b, replica.a)
    replica.now += 100
    assert replica.page(replica.a) == {"m bob": 1, "rayconcile_custom_series": 1}
    replica.b.metric.clear()
    replica.a.metric.labels("ann").set(2)
    assert replica.page(replica.a, replica.b) == {"m ann": 2, "rayconcile_custom_series": 1}


def test_at_the_limit_old_series_go_on_and_new_ones_are_reported(caplog):
    replica = Replica(lambda r: Counter("m", "M.", ["user"], registry=r), most_series=2)
    for user in "abcd":
        replica.a.metric.labels(user).inc()
    replica.b.metric.labels("a").inc()
    assert replica.page(replica.a, replica.b) == {
        "m_total a": 2,
        "m_total b": 1,
        "rayconcile_custom_series": 2,
        "rayconcile_custom_dropped_total m": 2,
    }
    assert caplog.text.count("limit of 2 series") == 1
    replica.a.metric.remove("b")
    replica.a.metric.labels("e").inc()
    assert replica.page(replica.a)["m_total e"] == 1


def test_a_clash_or_a_failing_metric_spoils_nothing_else(caplog):
    def faulty(registry):
        Gauge("broken", "B.", registry=registry).set_function(lambda: 1 / 0)
        Gauge("workqueue_depth", "W.", registry=registry)
        Gauge("m", "M.", registry=registry).set(9)

    replica = replica_of(Counter)
    replica.a.metric.inc()
    page = replica.page(replica.a, replica.process(faulty))
    assert page["m_total"] == 1
    assert not {"m", "broken", "workqueue_depth"} & page.keys()
    for cause in ("ZeroDivisionError", "rename it", "different types"):
        assert cause in caplog.text
