"""A kind is served in another way than a client remembers. No object is taken for gone."""

import asyncio

import pytest

from rayconcile import ApiError, Operator
from rayconcile.kube.client import Client
from rayconcile.kube.credentials import Credentials, Source
from rayconcile.kube.kinds import Kind
from rayconcile.testing import wait_for

CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"
WIDGET = "watches.example.com/v1/Widget"
CHANGES = {
    "plural": ({}, {"plural": "gizmen"}),
    "to-cluster": ({}, {"scope": "Cluster"}),
    "to-namespaced": ({"scope": "Cluster"}, {}),
}
after_each_change = pytest.mark.parametrize(("old", "new"), CHANGES.values(), ids=CHANGES)


@pytest.fixture
def gizmos(kube, crd, namespace):
    class Gizmos:
        group = f"{namespace}.example.com"
        kind, installed = f"{group}/v1/Gizmo", None

        def define(self, plural="gizmos", scope="Namespaced"):
            """In place of the CRD that there is."""
            self.remove()
            definition = crd("Gizmo", group=self.group, scope=scope)
            definition["spec"]["names"]["plural"] = plural
            [first] = definition["spec"]["versions"]
            definition["spec"]["versions"].append(first | {"name": "v2", "storage": False})
            definition["metadata"]["name"] = self.installed = f"{plural}.{self.group}"
            kube.apply(definition)

        def remove(self):
            if self.installed is not None:
                kube.delete(CRD, self.installed)
                wait_for(lambda: kube.get(CRD, self.installed) is None)
                wait_for(lambda: not self.versions())

        def versions(self):
            groups = kube.request("GET", "/apis")["groups"]
            mine = (one["versions"] for one in groups if one["name"] == self.group)
            return {one["version"] for versions in mine for one in versions}

        def serve_v1(self, served):
            step = {"op": "replace", "path": "/spec/versions/0/served", "value": served}
            kube.patch(CRD, self.installed, [step])
            wait_for(lambda: ("v1" in self.versions()) == served)

    gizmos = Gizmos()
    yield gizmos
    kube.delete(CRD, gizmos.installed)


@after_each_change
def test_an_object_of_a_new_crd_is_reconciled_by_a_worker_that_knew_the_old_one(
    old, new, gizmos, in_process, make, status_of, namespace, new_namespace
):
    operator, deleted = Operator("stale"), []

    @operator.controller(gizmos.kind, label_selector="chosen")
    async def gizmo(obj, ctx):
        ctx.set_status(seen=True)

    gizmo.deleted(lambda obj, ctx: deleted.append(obj["metadata"]["name"]))
    gizmos.define(**old)
    make(gizmos.kind, "old", labels={"chosen": "yes"})
    # Its runs have a client of their own, as every worker has.
    served = {"namespace": None, "namespaces": [namespace, new_namespace("b")]}
    replica = in_process(operator, backoff_base=0.05, **served)
    wait_for(lambda: status_of(gizmos.kind, "old"))
    gizmos.define(**new)
    if new.get("scope") != "Cluster":
        make(gizmos.kind, "foreign", labels={"chosen": "yes"}, namespace=new_namespace("c"))
    make(gizmos.kind, "new", labels={"chosen": "yes"})
    wait_for(lambda: status_of(gizmos.kind, "new") and deleted)
    assert (deleted, replica.controller("gizmo").objects) == (["old"], 1)
    watches = replica.consumers[0].informers[0].reflectors
    assert len(watches) == (1 if new.get("scope") == "Cluster" else 2)


@after_each_change
def test_a_handler_is_never_told_that_an_object_of_a_new_crd_is_absent(
    old, new, gizmos, operator, in_process, make, kube, namespace, new_namespace
):
    answers, requests = [], []

    @operator.controller(WIDGET)
    async def widget(obj, ctx):
        if requests:
            answers.append(await requests[0](ctx))
            requests.clear()

    def ask(request):
        requests.append(request)
        make(WIDGET, f"w{len(answers)}")
        wait_for(lambda: not requests)
        return answers[-1]

    def names(found):
        return [one["metadata"]["name"] for one in found]

    in_process(operator, backoff_base=0.05)
    gizmos.define(**old)
    assert ask(lambda ctx: ctx.get(gizmos.kind, "g")) is None
    gizmos.define(**new)
    make(gizmos.kind, "g")
    if new == {}:
        # The old path still works, but lists every namespace.
        make(gizmos.kind, "foreign", namespace=new_namespace("b"))
        assert names(ask(lambda ctx: ctx.list(gizmos.kind))) == ["g"]
    else:
        assert ask(lambda ctx: ctx.get(gizmos.kind, "g")) is not None
    gizmos.define(**old)
    make(gizmos.kind, "g")
    assert ask(lambda ctx: ctx.delete(gizmos.kind, "g")) is True
    assert kube.get(gizmos.kind, "g") is None


def test_a_child_of_a_new_crd_is_applied_and_pruned(gizmos, operator, in_process, make, kube):
    @operator.controller(WIDGET, owns=[gizmos.kind], prune=True)
    async def widget(obj, ctx):
        head = {"apiVersion": f"{gizmos.group}/v1", "kind": "Gizmo"}
        await ctx.apply(head | {"metadata": {"name": obj["spec"]["child"]}})

    def children():
        return [one["metadata"]["name"] for one in kube.list(gizmos.kind)]

    gizmos.define()
    make(WIDGET, "w", spec={"child": "a"})
    in_process(operator, backoff_base=0.05, backoff_max=0.5)
    wait_for(lambda: children() == ["a"])
    gizmos.define(plural="gizmen")
    wait_for(lambda: children() == ["a"])
    kube.patch(WIDGET, "w", {"spec": {"child": "b"}})
    wait_for(lambda: children() == ["b"])


@pytest.mark.parametrize("purpose", ["reconcile", "depart"])
def test_a_run_is_tried_again_if_its_version_is_not_served_for_a_while(
    purpose, gizmos, in_process, make, kube, status_of, fault_proxy
):
    operator, left = Operator("stale"), []

    @operator.controller(gizmos.kind, label_selector="chosen")
    async def gizmo(obj, ctx):
        ctx.set_status(seen=obj["metadata"]["generation"])

    gizmo.deleted(lambda obj, ctx: left.append(ctx.left_selector))
    gizmos.define()
    make(gizmos.kind, "g", labels={"chosen": "yes"})
    replica = in_process(operator, fault_proxy.kubeconfig, backoff_base=0.05, backoff_max=0.2)
    wait_for(lambda: status_of(gizmos.kind, "g"))
    replica.wait_idle()
    change = {"spec": {"a": 1}} if purpose == "reconcile" else {"metadata": {"labels": None}}
    with fault_proxy.hold(path="/gizmos/g", times=1) as request:
        kube.patch(gizmos.kind, "g", change)
        request.wait()
        gizmos.serve_v1(False)
        request.release()
    wait_for(lambda: replica.controller("gizmo").counters.retries >= 2)
    gizmos.serve_v1(True)
    if purpose == "reconcile":
        wait_for(lambda: status_of(gizmos.kind, "g") == {"seen": 2})
    else:
        assert wait_for(lambda: left) == [True]


def test_the_error_says_that_the_kind_has_changed(gizmos, control_plane, namespace):
    async def scenario():
        client = Client(Credentials(Source.from_kubeconfig(control_plane.kubeconfig)))
        path = (await client.endpoint(Kind.parse(gizmos.kind))).path(namespace, "g")
        assert await client.find(path) is None
        await asyncio.to_thread(gizmos.remove)
        with pytest.raises(ApiError, match=f"no longer serves {gizmos.kind} as gizmos"):
            await client.find(path)
        with pytest.raises(ApiError, match="is its CRD installed"):
            await client.endpoint(Kind.parse(gizmos.kind))
        await client.close()

    gizmos.define()
    asyncio.run(scenario())
