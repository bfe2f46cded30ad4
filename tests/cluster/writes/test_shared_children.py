"""A child that several objects, controllers or operators write stays while any wants it."""

import time

import pytest

from rayconcile import Operator
from rayconcile.testing import wait_for

OWNER, MAP, SECRET, JOB = "writes.example.com/v1/Owner", "v1/ConfigMap", "v1/Secret", "batch/v1/Job"


def child(name, kind="ConfigMap", meta=None, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **(meta or {})}, **fields}


class Shop:
    def __init__(self, kube, in_process):
        self.kube, self.in_process, self.replicas, self.round = kube, in_process, [], 0

    def start(self, *operators):
        self.stop()
        self.replicas = [self.in_process(one) for one in operators]

    def stop(self):
        while self.replicas:
            self.replicas.pop().stop()

    def edit(self, name, **spec):
        self.round += 1
        spec["round"] = self.round
        if self.kube.get(OWNER, name) is None:
            head = {"apiVersion": "writes.example.com/v1", "kind": "Owner"}
            self.kube.create(
                head | {"metadata": {"name": name, "labels": {"is": name}}, "spec": spec}
            )
        else:
            self.kube.patch(OWNER, name, [{"op": "add", "path": "/spec", "value": spec}])

    def settle(self, name, *by):
        def done():
            obj = self.kube.get(OWNER, name)
            return all(
                obj.get("status", {}).get(one) == obj["spec"]["round"] for one in by or ["main"]
            )

        wait_for(done)
        for one in self.replicas:
            one.wait_idle()

    def step(self, name, *by, **spec):
        self.edit(name, **spec)
        self.settle(name, *by)

    def reasons(self, name):
        return [(e["reason"], e["message"]) for e in self.kube.events(self.kube.get(OWNER, name))]


@pytest.fixture
def shop(owner_kind, kube, in_process):
    return Shop(kube, in_process)


def login_operator(prune):
    operator = Operator("shop")

    @operator.controller(OWNER, owns=[SECRET], prune=prune)
    async def main(obj, ctx):
        if not await ctx.get(SECRET, "web-01-login"):
            await ctx.create(
                child("web-01-login", "Secret", stringData={"password": str(time.time())})
            )
        if tier := obj["spec"].get("tier"):
            await ctx.apply(child("web-01-login", "Secret", {"labels": {"tier": tier}}))
        ctx.set_status(main=obj["spec"]["round"])

    return operator


@pytest.mark.parametrize("pruned_from_the_start", [True, False])
def test_created_child_that_is_looked_for_stays(shop, kube, pruned_from_the_start):
    shop.start(login_operator(pruned_from_the_start))
    shop.step("web-01", tier="gold")
    before = kube.get(SECRET, "web-01-login")
    shop.start(login_operator(True))
    shop.step("web-01", tier="gold")
    shop.step("web-01")
    after = wait_for(lambda: kube.get(SECRET, "web-01-login"))
    assert (after["metadata"]["uid"], after["data"]) == (before["metadata"]["uid"], before["data"])


def test_child_that_another_object_of_the_controller_applies_stays(shop, kube):
    operator = Operator("shop")

    @operator.controller(OWNER, owns=[MAP], prune=True)
    async def main(obj, ctx):
        name = obj["metadata"]["name"]
        if obj["spec"].get("hosts"):
            await ctx.apply(child("index", data={"title": "all"}))
        if obj["spec"].get("joins"):
            await ctx.apply(
                child("index", data={name: "1"}), owned=False, field_manager=f"index-{name}"
            )
        ctx.set_status(main=obj["spec"]["round"])

    shop.start(operator)
    shop.step("web-01", hosts=True)
    shop.step("web-02", joins=True)
    shop.step("web-01")
    assert kube.get(MAP, "index")


def test_created_child_is_not_pruned_because_a_neighbour_applied_to_it(shop, kube):
    """web-01 only ever creates it. web-02 keeps one key in it, as docs/children.md shows."""
    operator = Operator("shop")

    @operator.controller(OWNER, owns=[MAP], prune=True)
    async def main(obj, ctx):
        name = obj["metadata"]["name"]
        if obj["spec"].get("hosts") and not obj.get("status", {}).get("made"):
            await ctx.create(child("index", data={"seed": "generated once"}))
            ctx.set_status(made=True)
        if obj["spec"].get("joins"):
            await ctx.apply(
                child("index", data={name: "1"}), owned=False, field_manager=f"index-{name}"
            )
        ctx.set_status(main=obj["spec"]["round"])

    shop.start(operator)
    shop.step("web-01", hosts=True)
    shop.step("web-02", joins=True)
    shop.step("web-01", hosts=True)
    assert kube.get(MAP, "index")


def pair(second_operator, prune):
    one = Operator("shop")
    two = Operator("audit") if second_operator else one

    @one.controller(OWNER, owns=[MAP], prune=True, label_selector="is=web-01")
    async def main(obj, ctx):
        if obj["spec"].get("wants"):
            await ctx.apply(child("settings", data={"a": "1"}))
        ctx.set_status(main=obj["spec"]["round"])

    @two.controller(OWNER, owns=[MAP], prune=prune, label_selector="is=web-02")
    async def other(obj, ctx):
        if obj["spec"].get("wants"):
            await ctx.apply(child("settings", data={"b": "1"}), owned=False)
        ctx.set_status(other=obj["spec"]["round"])

    return dict.fromkeys([one, two])


def test_child_that_another_operator_applies_unowned_stays(shop, kube):
    shop.start(*pair(True, False))
    shop.step("web-01", wants=True)
    shop.step("web-02", "other", wants=True)
    shop.step("web-01")
    assert kube.get(MAP, "settings")


def test_child_that_another_object_once_applied_stays_and_is_named(shop, kube):
    shop.start(*pair(False, True))
    shop.step("web-01", wants=True)
    shop.step("web-02", "other", wants=True)
    shop.step("web-02", "other")
    kube.delete(OWNER, "web-02")
    shop.step("web-01")
    assert kube.get(MAP, "settings")
    assert [reason for reason, _ in shop.reasons("web-01")] == ["ChildKept"]


@pytest.mark.parametrize("manager", [None, "creds"])
def test_child_dropped_across_a_rename_is_named_and_goes_after_an_apply(shop, kube, manager):
    def version(name):
        operator = Operator("shop")

        @operator.controller(OWNER, name=name, owns=[MAP], prune=True)
        async def main(obj, ctx):
            if obj["spec"].get("wants"):
                await ctx.apply(child("token", data={"a": "1"}), field_manager=manager)
            ctx.set_status(main=obj["spec"]["round"])

        return operator

    shop.start(version("site"))
    shop.step("web-01", wants=True)
    shop.stop()
    shop.edit("web-01")
    shop.start(version("website"))
    shop.settle("web-01")
    assert kube.get(MAP, "token")
    assert [reason for reason, _ in shop.reasons("web-01")] == ["PruneHeldBack"]
    shop.step("web-01", wants=True)
    shop.step("web-01")
    assert kube.get(MAP, "token") is None


@pytest.mark.parametrize("third_prunes", [False, True])
def test_two_controllers_with_one_field_manager_settle(shop, kube, third_prunes):
    operator, runs = Operator("shop"), []

    async def ensure(obj, ctx):
        runs.append(1)
        await ctx.apply(child("common", data={"a": "1"}), field_manager="common")

    operator.controller(OWNER, name="one", owns=[MAP])(ensure)
    operator.controller(OWNER, name="two", owns=[MAP])(ensure)

    @operator.controller("v1/ServiceAccount", owns=[MAP], prune=third_prunes)
    async def unrelated(obj, ctx):
        pass

    shop.start(operator)
    shop.edit("web-01")
    wait_for(lambda: len(runs) >= 2)
    shop.replicas[0].wait_idle()
    assert len(runs) < 12


@pytest.mark.parametrize("prune", [False, True])
def test_a_job_still_gets_its_templates_labels(shop, kube, prune):
    operator = Operator("shop")

    @operator.controller(OWNER, owns=[JOB], prune=prune)
    async def main(obj, ctx):
        pod = {"restartPolicy": "Never", "containers": [{"name": "c", "image": "i"}]}
        template = {"metadata": {"labels": {"app": "web-01"}}, "spec": pod}
        head = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "web-01-migrate"}}
        await ctx.apply(head | {"spec": {"template": template}})
        ctx.set_status(main=obj["spec"]["round"])

    shop.start(operator)
    shop.step("web-01")
    assert kube.list(JOB, label_selector="app=web-01")
