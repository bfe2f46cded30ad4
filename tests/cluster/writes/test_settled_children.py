"""An apply of an `owns` kind compares with the watch's copy, and asks the server only to write."""

import asyncio
from pathlib import Path

import pytest
import yaml

from rayconcile import NotOwnedError, Operator
from rayconcile.testing import wait_for

MAP = "v1/ConfigMap"
USUAL = list(yaml.safe_load_all(Path(__file__).with_name("usual_children.yaml").read_text()))


def owning(server, *kinds):
    server.operator = Operator("writes")
    server.operator.controller(server.kind, name="one", owns=kinds)(server._as("one"))
    return server


@pytest.fixture
def owner(server):
    return owning(server, MAP)


def asked(server, *names):
    """The methods of the requests for these children since the last call."""
    requests = server.proxy.requests()
    new, server.counted = requests[getattr(server, "counted", 0) :], len(requests)
    endings = tuple(f"s/{name}" for name in names or ["child"])
    return [one.method for one in new if one.path.endswith(endings)]


def applying(server, data=None, name="child", **options):
    return lambda ctx: ctx.apply(server.config_map(data, name), **options)


@pytest.mark.parametrize("lag", [0, 0.5])
@pytest.mark.parametrize("manager", [None, "named"])
def test_a_change_costs_one_request_and_no_change_costs_none(owner, lag, manager):
    owner.proxy.delay_watches(lag, path="/configmaps")
    for value, requests in (("1", ["PATCH"]), ("1", []), ("2", ["PATCH"]), ("1", ["PATCH"])):
        answer = owner.run(applying(owner, {"n": value}, field_manager=manager))
        assert asked(owner) == requests
        assert answer["data"] == {"n": value} and "managedFields" not in answer["metadata"]
    owner.start()
    assert owner.run(applying(owner, {"n": "1"}, field_manager=manager)) == answer
    assert asked(owner) == []


def test_the_usual_children_cost_at_most_one_request_after_a_restart_and_then_none(server):
    built_in = [one for one in USUAL if "example.com" not in one["apiVersion"]]
    owning(server, *{f"{one['apiVersion']}/{one['kind']}" for one in built_in})
    names = [one["metadata"]["name"] for one in built_in]

    async def apply_all(ctx):
        return [await ctx.apply(one) for one in built_in]

    server.run(apply_all)
    assert asked(server, *names) == ["PATCH"] * len(built_in)
    assert len(server.run(apply_all)) == len(built_in) > 5
    assert asked(server, *names) == []
    server.start()
    server.run(apply_all)
    assert set(again := asked(server, *names)) == {"PATCH"} and len(again) < len(built_in)
    server.run(apply_all)
    assert asked(server, *names) == []


def test_an_empty_list_removes_what_someone_adds_to_it(server, kube):
    kind = "v1/ServiceAccount"
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "web-01"}}
    owning(server, kind).run(lambda ctx: ctx.apply(account | {"imagePullSecrets": []}))
    kube.patch(kind, "web-01", {"imagePullSecrets": [{"name": "theirs"}]})

    async def apply_once_it_is_seen(ctx):
        while "imagePullSecrets" not in await ctx.cache.get(kind, "web-01"):
            await asyncio.sleep(0.02)
        await ctx.apply(account | {"imagePullSecrets": []})

    server.run(apply_once_it_is_seen)
    assert "imagePullSecrets" not in kube.get(kind, "web-01")


def test_children_too_large_to_go_with_the_run_cost_nothing_either(owner):
    async def apply_all(ctx):
        for name in ("first", "second", "child"):
            await ctx.apply(owner.config_map({"text": "x" * 200_000}, name))

    owner.run(apply_all)
    assert asked(owner) == ["PATCH"]
    owner.start()
    owner.run(apply_all)
    assert asked(owner) == []


def test_a_run_sees_its_own_writes_however_late_the_watch_is(owner):
    owner.run(applying(owner))
    owner.proxy.delay_watches(5, path="/configmaps")

    async def act(ctx):
        await ctx.delete(MAP, "child")
        await applying(owner)(ctx)
        await applying(owner, {"n": "2"})(ctx)
        await applying(owner)(ctx)
        await applying(owner)(ctx)

    asked(owner)
    owner.run(act)
    assert asked(owner) == ["DELETE", "PATCH", "PATCH", "PATCH"]
    assert owner.get(MAP, "child")["data"] == {"by": "us"}


def test_a_handler_that_applies_in_a_loop_sees_what_others_write(owner, kube):
    owner.run(applying(owner))

    async def act(ctx):
        await applying(owner)(ctx)
        await asyncio.to_thread(kube.patch, MAP, "child", {"data": {"ready": "yes"}})
        while "ready" not in (await applying(owner)(ctx))["data"]:
            await asyncio.sleep(0.02)

    asked(owner)
    owner.run(act)
    assert asked(owner) == []


@pytest.mark.parametrize("drift", ["changed", "deleted"])
def test_drift_that_a_stale_copy_hid_is_repaired_when_the_watch_shows_it(server, kube, drift):
    server.operator = Operator("writes")

    @server.operator.controller(server.kind, owns=[MAP])
    async def reconcile(obj, ctx):
        await ctx.apply(server.config_map())
        ctx.set_status(round=obj.get("spec", {}).get("round"))

    server.start()
    wait_for(lambda: kube.get(MAP, "child"))
    server.replica.wait_idle()
    server.proxy.delay_watches(1, path="/configmaps")
    if drift == "changed":
        kube.patch(MAP, "child", {"data": {"by": "them"}})
    else:
        kube.delete(MAP, "child")
    kube.patch(server.kind, "o", {"spec": {"round": 1}})
    wait_for(lambda: kube.get(server.kind, "o").get("status", {}).get("round") == 1)
    wait_for(lambda: (kube.get(MAP, "child") or {}).get("data") == {"by": "us"})


@pytest.mark.parametrize("was_ours", [False, True])
def test_a_stale_copy_takes_nothing_from_another_owner(owner, kube, was_ours):
    owner.run(applying(owner, name="child" if was_ours else "another"))
    owner.proxy.silence_watches(path="/configmaps")
    if was_ours:
        kube.delete(MAP, "child")
    theirs = kube.create(owner.config_map({"by": "them"}))
    with pytest.raises(NotOwnedError):
        owner.run(applying(owner, {"by": "us", "more": "1"}))
    assert kube.get(MAP, "child") == theirs


def test_while_the_watch_fails_the_child_is_read(owner, kube):
    owner.run(applying(owner))
    owner.proxy.reply(500, path="/configmaps", is_watch=True)
    owner.proxy.cut_watches(path="/configmaps")
    wait_for(lambda: any(one.problem for one in owner.replica.consumers[0].informers))
    kube.patch(MAP, "child", {"data": {"by": "them"}})
    assert owner.run(applying(owner))["data"] == kube.get(MAP, "child")["data"] == {"by": "us"}


def test_a_child_in_a_namespace_that_is_not_watched_is_read(owner, kube, namespace):
    far = f"{namespace}-far"
    kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": far}})
    for requests in (["GET", "PATCH"], ["GET"]):
        owner.run(lambda ctx: ctx.apply(owner.config_map(namespace=far)))
        assert asked(owner) == requests


def test_only_the_metadata_of_other_objects_is_kept(owner, kube):
    kube.create(owner.config_map({"text": "not ours"}, "other"))
    owner.run(applying(owner))
    [watch] = owner.replica.consumers[0].controllers["one"].children.values()
    store = watch.informer.feed.store
    wait_for(lambda: len(store) == 2)
    assert {one.key.name: "data" in one.unpack() for one in store} == {
        "child": True,
        "other": False,
    }
    assert owner.run(lambda ctx: ctx.cache.get(MAP, "other"))["data"] == {"text": "not ours"}
