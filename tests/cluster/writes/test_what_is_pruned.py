"""A child goes when nobody wants it, and whatever keeps it is said."""

import asyncio
import contextlib

import pytest

from rayconcile import ApiError, NotOwnedError, Operator, Requeue
from rayconcile.testing import Recorder, wait_for

OWNER, MAP = "writes.example.com/v1/Owner", "v1/ConfigMap"


def child(name, **fields):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, **fields}


async def write(ctx, name, how, by):
    manifest = child(name, data={by: "1"})
    if "create" in how and not await ctx.get(MAP, name):
        await ctx.create(manifest)
    if "apply" in how:
        manager = "creds" if "named" in how else None
        with contextlib.suppress(NotOwnedError):
            await ctx.apply(manifest, field_manager=manager, owned="unowned" not in how)


def declare(operator, name, **options):
    """It writes the children that the spec lists under its name, each in the way given."""

    async def handler(obj, ctx):
        for child_name, how in obj["spec"].get(name, {}).items():
            await write(ctx, child_name, how, name)
        ctx.set_status(**{name: obj["spec"]["round"]})
        return Requeue(60) if obj["spec"].get("requeue") else None

    return operator.controller(OWNER, name=name, owns=[MAP], **options)(handler)


class OnServer:
    def __init__(self, server, kube, in_process):
        self.kube, self.proxy, self._in_process = kube, server.proxy, in_process
        self.replicas, self.round = [], 0
        self.edit()

    def use(self, *operators):
        """Each is a dict of its controllers' names to whether they prune."""
        self.stop()
        self.names = [name for controllers in operators for name in controllers]
        for number, controllers in enumerate(operators):
            operator = Operator(f"shop-{number}")
            for name, prune in controllers.items():
                declare(operator, name, prune=prune)
            self.replicas.append(self._in_process(operator, self.proxy.kubeconfig))

    def stop(self):
        while self.replicas:
            self.replicas.pop().stop()

    def edit(self, **spec):
        self.round += 1
        edit = {"op": "add", "path": "/spec", "value": {**spec, "round": self.round}}
        self.kube.patch(OWNER, "o", [edit])

    def settled(self):
        status = lambda: self.kube.get(OWNER, "o").get("status", {})  # noqa: E731
        wait_for(lambda: all(status().get(name) == self.round for name in self.names))
        for replica in self.replicas:
            replica.wait_idle()
        return {one["metadata"]["name"]: one["metadata"]["uid"] for one in self.kube.list(MAP)}

    def step(self, **spec):
        self.edit(**spec)
        return self.settled()

    def events(self, reason):
        events = self.kube.events(self.kube.get(OWNER, "o"))
        return [(one["type"], one["message"]) for one in events if one["reason"] == reason]

    def held_back(self):
        [explained] = self.replicas[0].explain("o")
        return explained.held_back


class InRecorder:
    def use(self, *operators):
        self.recorder, self.deleted = Recorder(), []
        self.controllers = [
            declare(Operator("shop"), name, prune=prune)
            for controllers in operators
            for name, prune in controllers.items()
        ]

    def step(self, **spec):
        """A recorder's UIDs repeat, so a child is known by how often it has been deleted."""
        for controller in self.controllers * 2:
            self.recorder.run(controller, {"metadata": {"name": "o"}, "spec": {**spec, "round": 0}})
            self.deleted += [name for _, name in self.recorder.deleted]
        return {name: self.deleted.count(name) for name in "abc" if self.recorder.get(MAP, name)}


@pytest.fixture
def live(server, kube, in_process):
    return OnServer(server, kube, in_process)


@pytest.fixture(params=["server", "recorder"])
def shop(request):
    return request.getfixturevalue("live") if request.param == "server" else InRecorder()


@pytest.mark.parametrize("operators", [1, 2])
def test_a_child_that_another_controller_wants_stays_however_that_wrote_it(shop, operators):
    both = [{"keeper": False}, {"pruner": True}]
    shop.use(*(both if operators == 2 else [both[0] | both[1]]))
    kept = {"a": "apply", "b": "apply named", "c": "create"}
    before = shop.step(keeper=kept)
    assert shop.step(keeper=kept, pruner=dict.fromkeys(kept, "apply")) == before
    assert shop.step(keeper=kept) == before and before.keys() == kept.keys()


def test_an_apply_that_does_not_own_the_child_wants_it_too(shop):
    shop.use({"keeper": False, "pruner": True})
    before = shop.step(pruner={"a": "apply", "b": "apply"})
    kept = {"a": "apply unowned", "b": "apply unowned named"}
    shop.step(keeper=kept, pruner={"a": "apply", "b": "apply"})
    assert shop.step(keeper=kept) == before


def test_a_child_that_was_created_and_applied_stays_while_the_handler_looks_for_it(shop):
    shop.use({"pruner": True})
    before = shop.step(pruner={"a": "create apply", "b": "create apply", "c": "create"})
    assert shop.step(pruner={"a": "create"}) == {name: before[name] for name in "ac"}


def test_a_shared_child_that_stays_is_named_once(live):
    live.use({"keeper": False, "pruner": True})
    live.step(keeper={"a": "apply named"}, pruner={"a": "apply"})
    for _ in range(2):
        live.step(keeper={"a": "apply named"})
    [(_, message)] = live.events("ChildKept")
    assert "/a is no longer applied, but stays: another controller" in message
    assert [one["count"] for one in live.kube.events(live.kube.get(OWNER, "o"))] == [1]


def test_an_operator_that_prunes_nothing_sets_no_label(live):
    live.use({"keeper": False})
    live.step(keeper={"a": "apply", "b": "apply named", "c": "create"})
    assert [one["metadata"].get("labels") for one in live.kube.list(MAP)] == [None] * 3


def test_a_handler_sees_no_label_that_it_could_copy_into_a_selector(server, kube, in_process):
    operator, seen = Operator("shop"), []

    @operator.controller(OWNER, owns=[MAP], prune=True)
    async def parent(obj, ctx):
        seen.extend([await ctx.apply(child("a")), await ctx.get(MAP, "a"), *await ctx.list(MAP)])

    operator.controller(MAP, name="leaf")(lambda obj, ctx: seen.append(obj | {"leaf": True}))
    in_process(operator)
    wait_for(lambda: len(seen) > 3 and any("leaf" in one for one in seen))
    assert kube.get(MAP, "a")["metadata"]["labels"]
    assert not any("labels" in one["metadata"] for one in seen)


def test_a_childs_own_controller_does_not_keep_it_by_applying_to_it(live, in_process):
    operator = Operator("shop-0")
    declare(operator, "pruner", prune=True)

    @operator.controller(MAP)
    async def leaf(obj, ctx):
        await ctx.apply(child(obj["metadata"]["name"], data={"leaf": "1"}))

    live.names, live.replicas = ["pruner"], [in_process(operator)]
    live.step(pruner={"a": "apply"})
    wait_for(lambda: "leaf" in live.kube.get(MAP, "a")["data"])
    assert live.step() == {}


def test_a_failed_apply_holds_back_the_prune_and_says_so(live, caplog):
    live.use({"pruner": True})
    live.kube.create(child("theirs"))
    before = live.step(pruner={"revoked": "apply"})
    assert live.step(pruner={"theirs": "apply"}) == before
    [(severity, message)] = wait_for(lambda: live.events("PruneHeldBack"))
    assert severity == "Warning" and message == live.held_back() and message in caplog.text
    assert "/revoked, because the apply of ConfigMap theirs failed" in message
    assert "controlled by nobody" in message
    assert live.step().keys() == {"theirs"} and not live.held_back()


def test_a_requeue_holds_back_the_prune_and_says_so(live):
    live.use({"pruner": True})
    before = live.step(pruner={"a": "apply"}, requeue=True)
    assert not live.held_back()
    assert live.step(requeue=True) == before
    [(severity, message)] = wait_for(lambda: live.events("PruneHeldBack"))
    assert severity == "Normal" and message == live.held_back()
    assert message.endswith("/a, because the handler returned Requeue")


@pytest.fixture
def deny_deleting_a(kube, namespace):
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": namespace}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"]}
    policy = {
        "matchConstraints": {
            "resourceRules": [rule | {"resources": ["configmaps"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        },
        "validations": [{"expression": "oldObject.metadata.name != 'a'", "message": "in use"}],
    }
    binding = {"policyName": namespace, "validationActions": ["Deny"]}

    def refused():
        try:
            kube.request("DELETE", kube.endpoint(MAP).path(namespace, "a"), {"dryRun": ["All"]})
        except ApiError as error:
            return "in use" in error.message

    def deny():
        kube.apply(head | {"kind": "ValidatingAdmissionPolicy", "spec": policy})
        kube.apply(head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding})
        wait_for(refused)
        return lambda: kube.delete(f"{head['apiVersion']}/ValidatingAdmissionPolicy", namespace)

    return deny


def test_a_child_that_cannot_be_deleted_holds_back_no_other_and_is_retried(live, deny_deleting_a):
    live.use({"pruner": True})
    live.step(pruner=dict.fromkeys("abc", "apply"))
    allow = deny_deleting_a()
    live.edit()
    [(_, message)] = wait_for(lambda: live.events("ReconcileFailed"))
    assert [one["metadata"]["name"] for one in live.kube.list(MAP)] == ["a"]
    assert "not pruned: ConfigMap " in message and "in use" in message
    allow()
    wait_for(lambda: not live.kube.list(MAP))


def wipe(kube, name, **metadata):
    wiped = kube.patch(MAP, name, {"metadata": {"managedFields": [{}], **metadata}})
    assert "managedFields" not in wiped["metadata"]


def test_a_restore_that_loses_the_managed_fields_changes_no_childs_fate(live):
    live.use(controllers := {"keeper": False, "pruner": True})
    kept = {"named": "apply named", "made": "create"}
    live.step(keeper=kept)
    before = live.step(keeper=kept, pruner=dict.fromkeys(["a", *kept], "apply") | {"b": "create"})
    live.stop()
    for name in before:
        wipe(live.kube, name)
    live.edit(keeper=kept)
    live.use(controllers)
    assert live.settled() == {name: before[name] for name in ("b", *kept)}


def test_a_child_that_nothing_shows_to_be_ours_stays_and_is_named(live):
    live.use({"pruner": True})
    before = live.step(pruner={"a": "apply"})
    live.stop()
    wipe(live.kube, "a", labels=None)
    live.edit()
    live.use({"pruner": True})
    assert live.settled() == before
    [(_, message)] = wait_for(lambda: live.events("PruneHeldBack"))
    assert "/a, because nothing shows which controller applied it" in message


def test_a_created_child_costs_a_prune_no_request(live):
    live.use({"pruner": True})
    live.step(pruner={"a": "create"})
    asked = len(live.proxy.requests(path="/configmaps/a"))
    assert live.step().keys() == live.step().keys() == {"a"}
    assert len(live.proxy.requests(path="/configmaps/a")) == asked


@pytest.mark.parametrize("section", ["labels", "annotations"])
def test_a_run_on_old_metadata_prunes_nothing_and_runs_again(server, kube, in_process, section):
    operator, rounds = Operator("shop"), []

    @operator.controller(OWNER, owns=[MAP], prune=True)
    async def main(obj, ctx):
        wanted = obj["metadata"].get(section, {}).get("children", "a.b").split(".")
        for name in wanted:
            await ctx.apply(child(name))
        if wanted == ["c"]:
            edit = {"metadata": {section: {"children": "a"}}}
            await asyncio.to_thread(kube.patch, OWNER, "o", edit)
        # A handler's own changes are no reason to wait.
        rounds.append(None)
        await ctx.patch(OWNER, "o", {"metadata": {section: {"round": str(len(rounds))}}})
        ctx.set_status(round=len(rounds))

    replica = in_process(operator)
    uid = wait_for(lambda: kube.get(MAP, "b") and kube.get(MAP, "a"))["metadata"]["uid"]
    replica.wait_idle()
    kube.patch(OWNER, "o", {"metadata": {section: {"children": "c"}}, "spec": {"new": True}})
    wait_for(lambda: [one["metadata"]["name"] for one in kube.list(MAP)] == ["a"])
    assert kube.get(MAP, "a")["metadata"]["uid"] == uid
