"""Namespaces come to match a selector, and stop. The others do not notice, and nothing leaks."""

import asyncio
import gc
import sys

import pytest

from rayconcile.testing import wait_for
from rayconcile.watch.reflector import Reflector

WIDGET, MAP = "watches.example.com/v1/Widget", "v1/ConfigMap"


@pytest.fixture
def team(new_namespace, make, namespace):
    """`team(name)` makes a selected namespace with a Widget."""

    def team(name, selected=True):
        where = new_namespace(str(name), labels={"team": namespace} if selected else {})
        make(WIDGET, "w", namespace=where)
        return where

    return team


@pytest.fixture
def select(kube, namespace):
    def select(where, selected=True):
        labels = {"team": namespace if selected else None}
        kube.patch("v1/Namespace", where, {"metadata": {"labels": labels}})

    return select


@pytest.fixture
def start(operator, in_process, namespace):
    selector = {"namespace": None, "namespace_selector": f"team={namespace}"}
    return lambda *arguments: in_process(operator, *arguments, **selector)


@pytest.fixture
def parent(operator):
    @operator.controller(WIDGET, owns=[MAP], prune=True)
    async def parent(obj, ctx):
        await ctx.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "child"}})
        assert await ctx.cache.get(MAP, "child")
        ctx.set_status(seen=obj["metadata"]["generation"])

    return parent


def errors(replica):
    return replica.controller("parent").counters.results.get("error", 0)


def test_a_namespace_that_is_still_being_listed_holds_up_no_other_and_no_probe(
    parent, team, start, fault_proxy, namespace, status_of
):
    team("first")
    replica = start(fault_proxy.kubeconfig)
    with fault_proxy.hold(path=f"{namespace}-slow/configmaps", method="GET") as listing:
        slow = team("slow")
        listing.wait()
        assert replica.kinds()[0].ready
        quick = team("quick")
        wait_for(lambda: status_of(WIDGET, "w", quick))
        wait_for(lambda: len(replica.controller("parent").running) == 1)
        assert replica.kinds()[0].ready
        listing.release()
    wait_for(lambda: status_of(WIDGET, "w", slow))
    assert errors(replica) == 0


def test_a_list_of_every_namespace_waits_for_one_that_was_just_selected(
    operator, team, select, start, make, fault_proxy, status_of
):
    @operator.controller(WIDGET, owns=[MAP])
    async def parent(obj, ctx):
        counts.append(len(await ctx.cache.list(MAP, "*")))

    counts, late = [], team("late", selected=False)
    make(MAP, "there", namespace=late)
    replica = start(fault_proxy.kubeconfig)
    with fault_proxy.hold(path=f"{late}/configmaps") as listing:
        select(late)
        wait_for(lambda: replica.controller("parent").running)
        listing.wait()
        listing.release()
    assert wait_for(lambda: counts)[0] == 1


def test_a_run_and_a_new_namespace_look_at_no_watch_of_the_other_namespaces(
    parent, team, start, status_of, kube
):
    others = [team(number) for number in range(12)]
    replica, consulted = start(), set()
    wait_for(lambda: all(status_of(WIDGET, "w", where) for where in others))
    watches = [one for each in replica.consumers[0].informers for one in each.reflectors]
    wait_for(lambda: all(one.is_ready for one in watches))
    replica.wait_idle()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_qualname.startswith("Reflector."):
            # What a watch does when it hears from the server is its own business.
            reflector = frame.f_locals.get("self")
            if reflector in watches and asyncio.current_task() not in (None, reflector._step):
                consulted.add(reflector.namespace)

    replica.call(lambda: sys.setprofile(note))
    new = team("new")
    wait_for(lambda: status_of(WIDGET, "w", new))
    kube.patch(WIDGET, "w", {"spec": {"size": 2}}, new)
    wait_for(lambda: status_of(WIDGET, "w", new) == {"seen": 2})
    replica.call(lambda: sys.setprofile(None))
    assert not consulted


@pytest.fixture
def no_collector():
    """A process that is quiet may not collect for hours, and never collects what is frozen."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def alive(cls):
    return sum(type(one) is cls for one in gc.get_objects())


def test_a_namespace_that_leaves_frees_its_watches_with_no_garbage_collection(
    parent, team, select, start, no_collector
):
    replica, teams = start(), [team(number, selected=False) for number in range(5)]
    informers, before = replica.consumers[0].informers, alive(Reflector)
    for _ in range(2):
        for where in teams:
            select(where)
        wait_for(lambda: sum(one.is_ready for each in informers for one in each.reflectors) == 10)
        for where in teams:
            select(where, False)
        wait_for(lambda: not any(each.reflectors for each in informers))
    wait_for(lambda: alive(Reflector) == before)
    wait_for(lambda: not closed_connections(replica))


def closed_connections(replica):
    """Each holds a TLS buffer of 256 KiB."""
    loop = replica.call(asyncio.get_running_loop)
    return sum(
        type(one) is asyncio.sslproto.SSLProtocol and one._transport is None and one._loop is loop
        for one in gc.get_objects()
    )


@pytest.mark.parametrize("ending", ["cut_watches", "expire_watches"])
def test_a_watch_that_is_opened_again_frees_its_connection_with_no_garbage_collection(
    parent, team, start, fault_proxy, no_collector, ending
):
    team("a")
    replica = start(fault_proxy.kubeconfig)
    wait_for(lambda: getattr(fault_proxy, ending)(path="/widgets"))
    wait_for(lambda: len(fault_proxy.requests(path="/widgets", is_watch=True)) > 1)
    wait_for(lambda: not closed_connections(replica))
