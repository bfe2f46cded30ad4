"""A kind that the cluster may lack."""

import pytest

from rayconcile import Operator, Watch
from rayconcile.api.operator import plan_of
from rayconcile.deploy.access import check_cluster
from rayconcile.kube.credentials import Source
from rayconcile.testing import wait_for

MAP = "v1/ConfigMap"
OWNER = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "web-01"}}
NAMED = "metadata.name=web-01"


@pytest.mark.parametrize("scope", ["one", "several", "shards"])
def test_objects_run_when_it_comes_and_when_it_goes(kube, in_process, monitors, scope):
    operator, seen, kind = Operator("optional"), [], monitors.kind

    @operator.controller(MAP, field_selector=NAMED, owns=[kind], optional=[kind], prune=True)
    def owner(obj, ctx):
        if ctx.serves(kind):
            ctx.apply(OWNER | {"apiVersion": "monitoring.coreos.com/v1", "kind": "ServiceMonitor"})
        found = ctx.get(kind, "web-01"), ctx.cache.list(kind), ctx.list(kind)
        seen.append((ctx.serves(kind), *map(bool, found)))

    settings = {
        "one": {},
        "several": {"namespace": None, "namespaces": [kube.namespace, "default"]},
        "shards": {"shards": 4},
    }
    kube.create(OWNER)
    replica = in_process(operator, **settings[scope])
    for _ in range(2):
        wait_for(lambda: seen[-1:] == [(False,) * 4])
        replica.wait_leading()
        monitors.install()
        wait_for(lambda: seen[-1:] == [(True,) * 4])
        uid = kube.get(kind, "web-01")["metadata"]["uid"]
        kube.delete(kind, "web-01")
        wait_for(lambda uid=uid: {one["metadata"]["uid"] for one in kube.list(kind)} - {uid})
        monitors.remove()
    wait_for(lambda: seen[-1] == (False,) * 4)
    assert [watch.unserved for watch in replica.kinds()[0].watches] == [False, True]


def test_a_sibling_that_needs_the_kind_waits_and_says_so(control_plane, kube, in_process, monitors):
    operator, ran, kind = Operator("optional", lease_namespace=kube.namespace), set(), monitors.kind

    def errors():
        source = Source.from_kubeconfig(control_plane.kubeconfig)
        return check_cluster(plan_of(operator), source).errors

    @operator.controller(MAP, field_selector=NAMED, watches=[Watch(kind)], optional=[kind])
    async def easy(obj, ctx):
        ran.add("easy")

    assert errors() == []

    @operator.controller(MAP, field_selector=NAMED, owns=[kind])
    async def needy(obj, ctx):
        ran.add("needy")

    assert "does not serve" in errors()[0]
    kube.create(OWNER)
    replica = in_process(operator, wait=False)
    wait_for(lambda: ran == {"easy"})
    assert "is its CRD installed?" in replica.controller("needy").waiting_for[0]
    assert not replica.kinds()[0].ready
    monitors.install()
    wait_for(lambda: ran == {"easy", "needy"})
