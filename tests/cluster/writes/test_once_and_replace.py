"""`once`, `replace` and `take_over`, on the real server and in the recorder."""

import asyncio
import base64
import secrets

import pytest

from rayconcile import ApiError, ConfigError, NotOwnedError, Operator, Waiting
from rayconcile.testing import wait_for

SECRET, JOB, MAP = "v1/Secret", "batch/v1/Job", "v1/ConfigMap"


def secret(**values):
    head = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db"}}
    return head | {"stringData": values or {"password": secrets.token_hex()}}


def job(image, name="main", **metadata):
    pod = {"containers": [{"name": name, "image": image}], "restartPolicy": "Never"}
    head = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "migrate", **metadata}}
    return head | {"spec": {"template": {"spec": pod}}}


def uid(obj):
    return obj["metadata"]["uid"]


def test_once_never_changes_what_exists(world):
    first = world.run(lambda ctx: ctx.apply(secret(), once=True))
    again = world.run(lambda ctx: ctx.apply(secret(), once=True))
    assert first["data"] == again["data"] == world.get(SECRET, "db")["data"]
    assert first["metadata"]["ownerReferences"][0]["name"] == "o"


def test_once_keeps_what_an_ordinary_apply_wrote_before(world):
    first = world.run(lambda ctx: ctx.apply(secret()))
    assert world.run(lambda ctx: ctx.apply(secret(), once=True))["data"] == first["data"]


@pytest.mark.parametrize("before", [None, "create", "apply"])
def test_an_apply_of_other_keys_leaves_the_password(world, before):
    if before:
        world.run(lambda ctx: getattr(ctx, before)(secret(password="first", old="1")))

    async def both(ctx):
        await ctx.apply(secret(), once=True)
        return (await ctx.apply(secret(user="web")))["data"]

    first = world.run(both)
    assert first.keys() == {"password", "user"}
    assert world.run(both) == first


def test_replace_spares_a_value_from_once(world):
    first = world.run(lambda ctx: ctx.apply(secret() | {"immutable": True}, once=True))
    with pytest.raises(ApiError, match="once=True"):
        world.run(lambda ctx: ctx.apply(secret(user="web"), replace=True))
    assert world.get(SECRET, "db")["data"] == first["data"]


def service(**spec):
    head = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}}
    return head | {"spec": {"ports": [{"port": 80}], **spec}}


@pytest.mark.parametrize(
    ("old", "new", "replaced"),
    [
        (secret() | {"type": "Opaque"}, secret(), False),
        (secret(), secret() | {"type": "example.com/key"}, True),
        (service(clusterIP="None"), service(), False),
        (service(), service(clusterIP="None"), True),
        (job("web:1"), job("web:1") | {"spec": job("web:1")["spec"] | {"completions": 2}}, True),
    ],
)
def test_the_recorder_knows_what_the_server_would_replace(world, old, new, replaced):
    first = world.run(lambda ctx: ctx.apply(old))
    assert (uid(world.run(lambda ctx: ctx.apply(new, replace=True))) != uid(first)) == replaced


def test_an_empty_name_does_not_mean_every_child(world):
    world.run(lambda ctx: ctx.apply(secret(), once=True))
    with pytest.raises(ConfigError, match="name"):
        world.run(lambda ctx: ctx.delete_children(SECRET, ""))
    assert "deletionTimestamp" not in world.get(SECRET, "db")["metadata"]


def test_once_adopts_only_when_asked_and_keeps_the_value(world):
    world.add(secret(password="theirs"))
    with pytest.raises(NotOwnedError):
        world.run(lambda ctx: ctx.apply(secret(), once=True))
    unowned = world.run(lambda ctx: ctx.apply(secret(), once=True, owned=False))
    assert "ownerReferences" not in unowned["metadata"]
    adopted = world.run(lambda ctx: ctx.apply(secret(), once=True, adopt=True))
    assert base64.b64decode(adopted["data"]["password"]) == b"theirs"
    assert [one["name"] for one in adopted["metadata"]["ownerReferences"]] == ["o"]


def test_a_create_that_lands_late_changes_no_password(owner_kind, kube, fault_proxy, in_process):
    """The first leader's request is in the air while the second one runs."""
    operator, seen = Operator("passwords"), []

    @operator.controller(owner_kind, owns=[SECRET], prune=True)
    async def owner(obj, ctx):
        seen.append((await ctx.apply(secret(), once=True))["data"])

    kube.create({"apiVersion": "writes.example.com/v1", "kind": "Owner", "metadata": {"name": "o"}})
    held = fault_proxy.hold(path="/secrets", is_write=True)
    # With no Lease nothing fences the first, so only `once` itself protects the password.
    in_process(operator, fault_proxy.kubeconfig, leader_election="none")
    wait_for(lambda: fault_proxy.requests(path="/secrets", is_write=True))
    in_process(operator, leader_election="none")
    stored = wait_for(lambda: kube.get(SECRET, "db"))
    wait_for(lambda: seen)
    held.remove()
    wait_for(lambda: [one for one in fault_proxy.requests(method="POST") if one.status == 409])
    wait_for(lambda: len(seen) >= 3)
    assert kube.get(SECRET, "db") == stored
    assert all(data == stored["data"] for data in seen)


def test_replace_makes_a_new_child_only_for_an_immutable_field(world):
    first = world.run(lambda ctx: ctx.apply(job("web:1"), replace=True))
    labelled = world.run(lambda ctx: ctx.apply(job("web:1", labels={"a": "b"}), replace=True))
    assert uid(labelled) == uid(first)
    with pytest.raises(ApiError, match="immutable"):
        world.run(lambda ctx: ctx.apply(job("web:2")))
    new = world.run(lambda ctx: ctx.apply(job("web:2"), replace=True))
    assert uid(world.get(JOB, "migrate")) == uid(new) != uid(first)
    assert new["spec"]["template"]["spec"]["containers"][0]["image"] == "web:2"


def test_replace_deletes_nothing_for_an_invalid_manifest(server):
    first = server.run(lambda ctx: ctx.apply(job("web:1")))
    with pytest.raises(ApiError, match="RFC 1123") as refusal:
        server.run(lambda ctx: ctx.apply(job("web:2", name="Not_A_Name"), replace=True))
    assert "immutable" not in refusal.value.message
    assert uid(server.get(JOB, "migrate")) == uid(first)


@pytest.mark.parametrize(("adopt", "error"), [(False, NotOwnedError), (True, ApiError)])
def test_replace_never_deletes_what_this_owner_does_not_control(world, adopt, error):
    theirs = world.add(job("theirs:1"))
    with pytest.raises(error, match="control"):
        world.run(lambda ctx: ctx.apply(job("web:2"), replace=True, adopt=adopt))
    assert uid(world.get(JOB, "migrate")) == uid(theirs)


def test_replace_spares_a_child_that_another_controller_wrote(world):
    first = world.run(lambda ctx: ctx.apply(job("web:1")))
    world.run(lambda ctx: ctx.apply(job("web:1", labels={"by": "two"})), "two")
    with pytest.raises(ApiError, match="another controller also wrote it"):
        world.run(lambda ctx: ctx.apply(job("web:2"), replace=True))
    assert uid(world.get(JOB, "migrate")) == uid(first)


async def waits(call):
    with pytest.raises(Waiting) as waiting:
        await call
    return waiting.value


def test_replace_waits_for_the_old_child_to_go(world):
    world.run(lambda ctx: ctx.apply(job("web:1", finalizers=["example.com/slow"])))
    for _ in range(2):
        waiting = world.run(lambda ctx: waits(ctx.apply(job("web:2"), replace=True)))
        assert waiting.reason == "Replacing"
        assert "deletionTimestamp" in world.get(JOB, "migrate")["metadata"]


def test_a_run_on_an_old_spec_replaces_nothing(server, kube):
    first = server.run(lambda ctx: ctx.apply(job("web:2")))

    async def outdated(ctx):
        await asyncio.to_thread(kube.patch, server.kind, "o", {"spec": {"newer": True}})
        return await waits(ctx.apply(job("web:1"), replace=True))

    assert "changed in mid-run" in server.run(outdated).message
    assert uid(server.get(JOB, "migrate")) == uid(first)


@pytest.mark.parametrize("method", ["POST", "PATCH"])
def test_take_over_drops_the_named_managers_fields_and_no_others(server, kube, method):
    old = server.config_map({"kept": "1", "stale": "1"}, annotations={"old": "1"})
    old["metadata"]["finalizers"] = ["example.com/theirs"]
    path = kube.endpoint(MAP).path(kube.namespace, "child" if method == "PATCH" else None)
    style = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
    kube.request(method, path, old, params={"fieldManager": "kopf"}, content_type=style)
    kube.patch(MAP, "child", {"data": {"foreign": "1"}})

    def apply(**options):
        return server.run(lambda ctx: ctx.apply(server.config_map({"kept": "1"}), **options))

    assert "stale" in apply(adopt=True)["data"]
    after = apply(take_over=["kopf"])
    assert after["data"] == {"kept": "1", "foreign": "1"}
    assert "annotations" not in after["metadata"]
    assert after["metadata"]["finalizers"] == ["example.com/theirs"]
    writes = len(server.writes("/configmaps"))
    apply(take_over="kopf")
    assert len(server.writes("/configmaps")) == writes


@pytest.mark.parametrize(
    "options",
    [
        {"once": True, "replace": True},
        {"once": True, "take_over": ["kopf"]},
        {"replace": True, "owned": False},
        {"take_over": [""]},
    ],
)
def test_options_that_contradict_each_other_are_refused(world, options):
    with pytest.raises(ConfigError, match="|".join(options)):
        world.run(lambda ctx: ctx.apply(secret(), **options))
    assert world.get(SECRET, "db") is None
