"""A namespace stops matching while a replica takes on shards."""

import pytest

from rayconcile.testing import wait_for

WIDGET = "watches.example.com/v1/Widget"
NAMES = [f"web-{number:02}" for number in range(12)]


@pytest.fixture
def ran(operator):
    names = set()

    @operator.controller(WIDGET)
    async def main(obj, ctx):
        names.add(obj["metadata"]["name"])

    return names


@pytest.fixture
def start(operator, ran, in_process, namespace):
    quick = {"lease_duration": 4, "renew_deadline": 3, "retry_period": 0.3}
    scope = {"namespace": None, "namespace_selector": f"team={namespace}"}
    return lambda kubeconfig=None: in_process(operator, kubeconfig, shards=4, **scope, **quick)


def stored(replica):
    return len(replica.consumers[0].shards._stored)


def unselect(kube, replica, namespace):
    kube.patch("v1/Namespace", namespace, {"metadata": {"labels": {"team": None}}})
    informer = replica.consumers[0].controllers["main"].primary
    wait_for(lambda: all(one.namespace != namespace for one in informer.reflectors))


def test_a_namespace_that_leaves_while_new_shards_are_listed_leaves_no_object_behind(
    start, ran, fault_proxy, namespace, new_namespace, make, kube
):
    team = new_namespace("team", labels={"team": namespace})
    for name in NAMES:
        make(WIDGET, name, namespace=team)
    other, stays = start(), start(fault_proxy.kubeconfig)
    wait_for(lambda: stored(stays) == 2 and stays.controller("main").objects)
    with fault_proxy.hold(path=f"{team}/widgets", method="GET") as listing:
        other.stop()
        listing.wait(timeout=20)
        unselect(kube, stays, team)
        sweeps = stays.consumers[0].sweeps
        listing.release()
    # A new sweep begins once the shards' objects are stored.
    wait_for(lambda: stays.consumers[0].sweeps is not sweeps)
    assert stays.controller("main").objects == 0


def test_a_namespace_that_leaves_during_its_first_list_stops_no_later_shard(
    start, ran, fault_proxy, namespace, new_namespace, make, kube
):
    team = new_namespace("team", labels={"team": namespace})
    other, stays = start(), start(fault_proxy.kubeconfig)
    wait_for(lambda: stored(stays) == 2 and stays.consumers[0].controllers["main"].may_run())
    path = f"{namespace}-brief/widgets"
    with fault_proxy.hold(path=path, method="GET") as listing:
        brief = new_namespace("brief", labels={"team": namespace})
        listing.wait(timeout=20)
        other.stop()
        # Its list starts again for the new shards.
        listing.wait(2, timeout=20)
        unselect(kube, stays, brief)
    third = start()
    wait_for(lambda: len(third.consumers[0].shards.assigned) == 2)
    third.stop()
    for name in NAMES:
        make(WIDGET, name, namespace=team)
    wait_for(lambda: sorted(ran) == NAMES)
