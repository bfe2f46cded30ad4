"""Watches outlast whatever the network, the API server and its administrators do to them."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from rayconcile import Operator, Requeue
from rayconcile.kube.client import PAGE_SIZE
from rayconcile.testing import ControlPlane, wait_for

WIDGET, CONFIG_MAP = "watches.example.com/v1/Widget", "v1/ConfigMap"
CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"


def config_map(name):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}


async def mark_seen(obj, ctx):
    ctx.set_status(seen=True)


def test_a_silent_watch_is_replaced_and_an_idle_one_is_no_error(
    operator, journal, in_process, make, fault_proxy, status_of, caplog
):
    journal.controller(WIDGET, then=mark_seen)
    replica = in_process(operator, fault_proxy.kubeconfig, watch_timeout=2)
    wait_for(lambda: len(fault_proxy.requests(path="/widgets", is_watch=True)) > 1)
    assert "cannot watch" not in caplog.text

    def silenced():
        watches = fault_proxy.open_watches(path="/widgets")
        fault_proxy.silence_watches(path="/widgets")
        return watches and watches == fault_proxy.open_watches(path="/widgets")

    wait_for(silenced)
    make(WIDGET, "w")
    wait_for(lambda: status_of(WIDGET, "w"))
    assert "no answer in time" in caplog.text
    assert replica.kinds()[0].watches[0].relists == 0


def test_every_form_of_410_relists_and_nobody_sees_half_a_list(
    operator, journal, in_process, make, fault_proxy, settle
):
    names = [f"{n:03}" for n in range(PAGE_SIZE + 20)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: make(CONFIG_MAP, name), names))
    journal.controller(CONFIG_MAP)
    second_page = {"path": "/configmaps", "query": {"continue": None}}

    def watch():
        return replica.kinds()[0].watches[0]

    with fault_proxy.reply(410, **second_page) as expired:
        replica = in_process(operator, fault_proxy.kubeconfig, wait=False)
        expired.wait(2)
        assert (watch().objects, watch().synced, journal) == (0, False, [])
    settle(replica.wait_leading())
    assert [entry.name for entry in journal.take()] == names

    def delivers_only(name):
        wait_for(lambda: fault_proxy.open_watches(path="/configmaps"))
        names.append(make(CONFIG_MAP, name)["metadata"]["name"])
        settle(replica)
        assert journal.take() == [("main", "added", name)]

    delivers_only("early")

    with fault_proxy.reply(410, **second_page) as expired:
        assert fault_proxy.expire_watches(path="/configmaps") == 1
        expired.wait(2)
        assert watch().objects == len(names)
    wait_for(lambda: watch().relists == 1)
    delivers_only("between")

    fault_proxy.reply(410, path="/configmaps", is_watch=True, times=1)
    fault_proxy.cut_watches(path="/configmaps")
    wait_for(lambda: watch().relists == 2)
    delivers_only("late")


def test_a_relist_delivers_what_was_deleted_while_the_watch_was_cut(
    operator, journal, in_process, kube, make, fault_proxy, settle
):
    async def reconcile(widget, ctx):
        await ctx.apply(config_map(widget["metadata"]["name"]))
        return Requeue(after=3600) if widget["metadata"]["name"] == "gone" else None

    journal.controller(WIDGET, then=reconcile, owns=[CONFIG_MAP])
    make(WIDGET, "gone"), make(WIDGET, "kept"), make(WIDGET, "untouched")
    replica = in_process(operator, fault_proxy.kubeconfig)
    settle(replica)
    journal.take()
    assert replica.controller("main").queued == 1

    fault_proxy.silence_watches(is_lease=False)
    kube.delete(WIDGET, "gone"), kube.delete(CONFIG_MAP, "kept")
    with fault_proxy.reply(410, is_watch=True, is_lease=False):
        fault_proxy.cut_watches(is_lease=False)
        settle(replica)

    assert set(journal) == {("main", "deleted", "gone"), ("main", "modified", "kept")}
    assert kube.get(CONFIG_MAP, "kept") is not None
    assert replica.controller("main").queued == 0


def test_a_429_is_waited_out_on_list_watch_and_patch_while_the_lease_is_renewed(
    operator, journal, in_process, make, fault_proxy, status_of
):
    journal.controller(WIDGET, then=mark_seen)
    make(WIDGET, "w")
    busy = {"reply_headers": {"Retry-After": "1"}, "times": 2, "path": "/widgets"}
    kinds = [
        ("Too many requests, please try again later.", {"method": "GET", "is_watch": False}),
        (b"<html>\xff</html>", {"is_watch": True}),
        (None, {"method": "PATCH"}),
    ]
    for body, match in kinds:
        fault_proxy.reply(429, body, **busy, **match)
    in_process(operator, fault_proxy.kubeconfig, retry_period=0.2)
    wait_for(lambda: status_of(WIDGET, "w"))

    for _, match in kinds:
        requests = fault_proxy.requests(path="/widgets", **match)
        assert [request.status for request in requests] == [429, 429, 200]
        assert all(b.time - a.time >= 1 for a, b in itertools.pairwise(requests))
    first, _, last = fault_proxy.requests(path="/widgets", method="PATCH")
    renewals = fault_proxy.requests(is_lease=True, is_write=True)
    assert any(first.time < renewal.time < last.time for renewal in renewals)
    assert journal == [("main", "added", "w")]


def test_everything_converges_after_the_api_server_was_down_past_every_retry(in_process, crd):
    operator, deleted = Operator("outage"), []

    @operator.controller(WIDGET, owns=[CONFIG_MAP])
    async def reconcile(widget, ctx):
        await ctx.apply(config_map(widget["metadata"]["name"]))
        ctx.set_status(size=widget["spec"]["size"])

    reconcile.deleted(lambda widget, ctx: deleted.append(widget))

    with ControlPlane(audit=False) as plane:
        kube = plane.kube
        kube.apply(crd("Widget"))
        head = {"apiVersion": "watches.example.com/v1", "kind": "Widget"}
        kube.create({**head, "metadata": {"name": "w"}, "spec": {"size": 1}})
        timing = {"lease_duration": 4, "renew_deadline": 3, "retry_period": 0.5}
        replica = in_process(
            operator, plane.kubeconfig, namespace="default", lease_namespace="default", **timing
        )
        wait_for(lambda: kube.get(WIDGET, "w").get("status") == {"size": 1})

        plane.stop_api_server()
        wait_for(lambda: replica.kinds()[0].term is None)
        assert "cannot reach" in replica.kinds()[0].watches[0].problem
        wait_for(
            lambda: all(one._failures > 4 for one in replica.consumers[0].informers[0].reflectors)
        )
        plane.start_api_server()

        kube.patch(WIDGET, "w", {"spec": {"size": 2}})
        wait_for(lambda: kube.get(WIDGET, "w")["status"] == {"size": 2})
        replica.wait_leading()
        kube.delete(CONFIG_MAP, "w")
        wait_for(lambda: kube.get(CONFIG_MAP, "w"))
        assert deleted == []
        replica.stop()


def test_a_missing_verb_is_named_and_granting_it_needs_no_restart(
    operator, journal, in_process, control_plane, namespace, make, settle
):
    def grant(*verbs):
        rules = [
            {"apiGroups": ["coordination.k8s.io"], "resources": ["*"], "verbs": ["*"]},
            {"apiGroups": [""], "resources": ["configmaps"], "verbs": list(verbs)},
        ]
        return control_plane.service_account("limited", namespace, rules)

    journal.controller(CONFIG_MAP)
    replica = in_process(operator, grant("get", "list"), wait=False)
    [problem] = wait_for(lambda: replica.controller("main").waiting_for)
    assert problem.startswith(f"not allowed to watch configmaps in namespace {namespace}")
    assert not replica.kinds()[0].ready

    make(CONFIG_MAP, "meanwhile")
    grant("get", "list", "watch")
    settle(replica.wait_leading())
    assert journal == [("main", "added", "meanwhile")]


def test_a_controller_waits_for_its_crd_while_the_others_run(
    operator, journal, in_process, kube, make, crd
):
    late, definition = "late.example.com/v1/Gadget", crd("Gadget", group="late.example.com")
    journal.controller(late, "late")
    journal.controller(WIDGET, "steady")
    replica = in_process(operator, wait=False)

    def waits_alone(name):
        waiting = f"waiting for {late}"
        wait_for(lambda: any(waiting in text for text in replica.controller("late").waiting_for))
        make(WIDGET, name)
        wait_for(lambda: ("steady", "added", name) in journal)

    def install(name):
        kube.apply(definition)
        make(late, name)
        wait_for(lambda: ("late", "added", name) in journal)

    waits_alone("before")
    install("first")
    kube.delete(CRD, definition["metadata"]["name"])
    wait_for(lambda: kube.get(CRD, definition["metadata"]["name"]) is None)
    waits_alone("between")
    wait_for(lambda: ("late", "deleted", "first") in journal)
    install("second")
    replica.wait_ready()


def test_a_deleted_hook_runs_even_if_the_kind_went_with_its_object(
    operator, journal, in_process, kube, make, fault_proxy, settle
):
    journal.controller(WIDGET, label_selector="managed")
    make(WIDGET, "w", labels={"managed": "yes"})
    replica = in_process(operator, fault_proxy.kubeconfig)
    settle(replica)
    # As in a worker that has just started.
    replica.call(replica.consumers[0]._clients[-1]._discovery._endpoints.clear)
    fault_proxy.reply(404, path="/apis/watches.example.com")
    kube.delete(WIDGET, "w")
    wait_for(lambda: ("main", "deleted", "w") in journal)


def test_status_is_written_after_the_kind_gains_a_status_subresource(
    operator, journal, in_process, kube, make, crd, status_of, settle
):
    async def reconcile(obj, ctx):
        ctx.set_status(size=obj["spec"]["size"])

    def ignores_status():
        obj = kube.patch(kind, "w", {"status": {"probe": (probe := next(probes))}})
        return obj["status"].get("probe") != probe

    kind, probes = "grown.example.com/v1/Gadget", itertools.count()
    kube.apply(crd("Gadget", status=False, group="grown.example.com"))
    journal.controller(kind, then=reconcile)
    make(kind, "w", spec={"size": 1})
    settle(in_process(operator))
    kube.apply(crd("Gadget", group="grown.example.com"))
    wait_for(ignores_status)
    wait_for(lambda: "gadgets/status" in str(kube.request("GET", "/apis/grown.example.com/v1")))
    kube.patch(kind, "w", {"spec": {"size": 2}})
    wait_for(lambda: status_of(kind, "w")["size"] == 2)


@pytest.mark.parametrize("status", [404, 503])
def test_a_kind_that_is_not_served_for_a_while_deletes_nothing(
    status, operator, journal, in_process, make, fault_proxy, settle
):
    journal.controller(WIDGET)
    make(WIDGET, "w")
    replica = in_process(operator, fault_proxy.kubeconfig)
    settle(replica)
    with fault_proxy.reply(status, path="/apis/watches.example.com") as unserved:
        fault_proxy.cut_watches(path="/widgets")
        unserved.wait(3)
        assert not replica.kinds()[0].ready
    settle(replica.wait_ready())
    assert journal == [("main", "added", "w")]


def test_a_fresh_edit_runs_before_the_backlog_which_still_drains(operator, in_process, kube, make):
    count, order, permits = 2000, [], asyncio.Semaphore(0)
    flood = False

    @operator.controller(CONFIG_MAP, concurrency=1)
    async def slow(obj, ctx):
        order.append(obj["metadata"]["name"])
        if not flood:
            await permits.acquire()
        elif order[-1].startswith("hot"):
            await ctx.enqueue(order[-1])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: make(CONFIG_MAP, f"{n:04}"), range(count)))
    replica = in_process(operator)
    wait_for(lambda: order)
    adds = replica.controller("slow").counters.adds
    kube.patch(CONFIG_MAP, "1500", {"data": {"edited": "yes"}})
    wait_for(lambda: replica.controller("slow").counters.adds > adds)
    replica.call(permits.release)
    wait_for(lambda: len(order) == 2)
    assert order == ["0000", "1500"]

    for n in range(3):
        make(CONFIG_MAP, f"hot-{n}")
    wait_for(lambda: replica.controller("slow").objects == count + 3)
    flood = True
    replica.call(permits.release)
    wait_for(lambda: len(set(order)) == count + 3)
    assert sum(name.startswith("hot") for name in order) > count
