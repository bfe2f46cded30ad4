"""Node choice and resource requests."""

import pytest

from rayconcile import ConfigError
from rayconcile.execute.nodes import Node, Nodes
from rayconcile.model.quantities import seconds, shape_of


def cluster(clock=lambda: 0):
    nodes = Nodes("head", clock)
    resources = {"head": {}, "small": {"CPU": 2, "GPU": 1}, "large": {"CPU": 8}}
    nodes.update(Node(name, name, 0, has) for name, has in resources.items())
    return nodes


def test_a_request_must_fit_on_one_node():
    requests = [{"cpu": 2}, {"cpu": 9}, {"cpu": 4, "gpu": 1}, {"gpu": 0.1}]
    assert [cluster().fits(shape_of(request)) for request in requests] == [5, 0, 0, 10]


def test_work_goes_to_the_emptiest_node_with_cpus():
    assert cluster().emptiest({"small": 1, "large": 3}) == "large"
    assert cluster().emptiest({"small": 1, "large": 5}) == "small"


def test_a_node_where_workers_cannot_start_is_avoided_for_a_while():
    now = [0]
    nodes = cluster(lambda: now[0])
    nodes.quarantine("large")
    assert (nodes.avoided, nodes.emptiest({"small": 9})) == (["large"], "small")
    now[0] = 60
    assert nodes.avoided == []


def test_requests_take_kubernetes_quantities_and_custom_names():
    shape = shape_of({"cpu": "500m", "memory": "2Gi", "gpu": 0, "Licence": 1})
    assert shape == (("CPU", 0.5), ("Licence", 1), ("memory", 2**31))


@pytest.mark.parametrize("request_", [{"cpu": -1}, {"cpu": "lots"}, {"gpu": 1.5}, {"cpu": True}, 2])
def test_a_bad_request_is_refused(request_):
    with pytest.raises(ConfigError, match="resources"):
        shape_of(request_)


def test_durations_are_seconds_or_text():
    assert [seconds(text) for text in (2, "2.5", "250ms", "1h30m")] == [2, 2.5, 0.25, 5400]


@pytest.mark.parametrize("duration", ["", "soon", "5 s", -1, float("nan"), True, None])
def test_a_bad_duration_is_refused(duration):
    with pytest.raises(ConfigError, match="not a duration"):
        seconds(duration)
