"""Which fields an apply keeps and drops, and whose children it may take."""

import base64

import pytest

from rayconcile import ApiError, ConfigError, NotOwnedError, Operator
from rayconcile.kube.ownership import OWNER_LABEL
from rayconcile.testing import wait_for

MAP, SECRET = "v1/ConfigMap", "v1/Secret"


def applying(world, *keys, **options):
    return lambda ctx: ctx.apply(world.config_map(dict.fromkeys(keys, "1")), **options)


def keys(world):
    return "".join(sorted(world.get(MAP, "child")["data"]))


def test_two_controllers_each_keep_and_drop_their_own_keys(world):
    world.run(applying(world, "a", "b", "s"), "one")
    world.run(applying(world, "c", "s"), "two")
    assert keys(world) == "abcs"
    world.run(applying(world, "a"), "one")
    assert keys(world) == "acs"


def test_two_controllers_of_one_child_go_quiet(server, in_process):
    operator = Operator("pair")
    for key in "ab":

        async def handler(obj, ctx, key=key):
            await applying(server, key)(ctx)

        operator.controller(server.kind, name=key, owns=[MAP])(handler)
    replica = in_process(operator, server.proxy.kubeconfig)
    wait_for(lambda: server.get(MAP, "child") and keys(server) == "ab", timeout=5)
    replica.wait_idle()
    assert len([one for one in server.writes("/configmaps") if one.status < 300]) == 2


def test_named_field_managers_keep_each_others_keys(world):
    world.run(applying(world, "a"))
    world.run(applying(world, "b", "c", field_manager="extra"))
    world.run(applying(world, "b", field_manager="extra"))
    world.run(applying(world, "a"))
    assert keys(world) == "ab"
    with pytest.raises(ConfigError, match="1 to 128 bytes"):
        world.run(applying(world, "a", field_manager=""))


def test_a_field_that_was_created_or_patched_goes_when_an_apply_drops_it(world):
    world.run(lambda ctx: ctx.create(world.config_map({"a": "1", "b": "1"})))
    world.run(applying(world, "a"))
    assert keys(world) == "a"
    settled = world.get(MAP, "child")
    world.run(applying(world, "a"))
    assert world.get(MAP, "child") == settled
    world.run(lambda ctx: ctx.patch(MAP, "child", {"data": {"a": "2", "c": "1"}}))
    world.run(lambda ctx: ctx.patch(MAP, "child", {"data": {"theirs": "1"}}), "two")
    world.run(applying(world, "d"))
    assert keys(world) == "dtheirs"


@pytest.mark.parametrize("way", ["create", "patch"])
def test_an_apply_takes_over_created_fields_only_in_the_sections_that_it_names(world, way):
    def secret(metadata, **fields):
        meta = {"name": "s", **metadata}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": meta, **fields}

    def stored():
        live = world.get(SECRET, "s")
        meta = live["metadata"]
        return set(live.get("data", ())), set(meta.get("labels", ())), set(meta["annotations"])

    first = {"labels": {"old": "1"}, "annotations": {"note": "1"}}
    whole = secret(first, stringData={"password": "generated", "user": "web-01"})
    world.run(lambda ctx: ctx.create(whole if way == "create" else secret({})))
    world.run(lambda ctx: ctx.patch(SECRET, "s", whole))
    for labels in ({"tier": "db"}, {"app": "web"}):
        world.run(lambda ctx, labels=labels: ctx.apply(secret({"labels": labels})))
        assert stored() == ({"password", "user"}, set(labels), {"note"})
    world.run(lambda ctx: ctx.apply(secret({}, stringData={"user": "web-02"})))
    assert stored() == ({"user"}, set(), {"note"})


@pytest.mark.parametrize("manager", ["writes", "writes.rayconcile.io/extra"])
def test_a_field_manager_that_looks_like_a_former_one_keeps_its_fields(server, manager):
    server.run(applying(server, "a", "b", field_manager=manager))
    server.run(applying(server, "c"))
    assert keys(server) == "abc"
    server.run(applying(server, "a", field_manager=manager))
    assert keys(server) == "ac"


def test_a_key_that_is_dropped_after_a_restore_goes(server, kube):
    server.run(applying(server, "a", "b"))
    kube.patch(MAP, "child", {"data": {"theirs": "1"}, "metadata": {"managedFields": [{}]}})
    server.run(applying(server, "a", "b"))
    server.run(applying(server, "a"))
    assert keys(server) == "atheirs"


@pytest.mark.parametrize("send", ["apply", "create"])
@pytest.mark.parametrize("kind", ["RoleList", "List"])
def test_a_list_of_objects_is_refused_with_what_to_do(world, send, kind):
    several = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "items": []}
    with pytest.raises(ConfigError, match=f"a {kind} is several objects; send each by itself"):
        world.run(lambda ctx: getattr(ctx, send)(several))


def test_a_default_that_blocks_an_apply_is_named_and_the_manuals_recipe_removes_it(server):
    kind, labels = "apps/v1/Deployment", {"app": "web"}
    template = {"metadata": {"labels": labels}}
    template["spec"] = {"containers": [{"name": "web", "image": "web"}]}

    def web(**spec):
        spec |= {"selector": {"matchLabels": labels}, "template": template}
        head = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web-01"}}
        return head | {"spec": spec}

    async def recipe(ctx):
        if await ctx.get(kind, "web-01"):
            strategy = {"type": "Recreate", "rollingUpdate": None}
            await ctx.patch(kind, "web-01", {"spec": {"strategy": strategy}})
        return await ctx.apply(web(strategy={"type": "Recreate"}))

    server.run(lambda ctx: ctx.apply(web()))
    with pytest.raises(ApiError, match=r"spec\.strategy\.rollingUpdate is a default.*ctx\.patch"):
        server.run(lambda ctx: ctx.apply(web(strategy={"type": "Recreate"})))
    assert server.run(recipe)["spec"]["strategy"] == {"type": "Recreate"}


def test_a_patch_that_adds_to_the_runs_apply_stays_until_an_apply_takes_and_drops_it(world):
    async def both(ctx):
        await applying(world, "a")(ctx)
        await ctx.patch(MAP, "child", {"data": {"p": "1"}})

    world.run(both)
    world.run(applying(world, "a", "b"))
    assert keys(world) == "abp"
    world.run(applying(world, "a", "p"))
    world.run(applying(world, "a"))
    assert keys(world) == "a"


def test_a_manager_named_after_the_operator_is_not_fought_over(server):
    for _ in range(2):
        server.run(applying(server, "a"), "one")
        server.run(applying(server, "b", field_manager="writes"), "two")
    assert (keys(server), len(server.writes("/configmaps"))) == ("ab", 2)


def test_a_renamed_controller_inherits_its_fields(server):
    server.run(applying(server, "a", "b"))
    server.operator = Operator("writes")
    server.operator.controller(server.kind, name="renamed")(server._as("one"))
    server.start()
    server.run(applying(server, "a"))
    assert keys(server) == "a"


def test_a_key_that_leaves_string_data_leaves_the_secret(world):
    def secret(**texts):
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "s"},
            "stringData": texts,
        }

    made = world.run(lambda ctx: ctx.apply(secret(user="é", password="old")))
    assert made["data"].keys() == {"user", "password"} and "stringData" not in made
    world.run(lambda ctx: ctx.apply(secret(user="é")))
    assert world.get(SECRET, "s")["data"] == {"user": base64.b64encode("é".encode()).decode()}
    patched = world.run(lambda ctx: ctx.patch(SECRET, "s", {"stringData": {"user": "a"}}))
    assert patched["data"] == {"user": "YQ=="}
    with pytest.raises(ConfigError, match=r"stringData\['port'\]"):
        world.run(lambda ctx: ctx.apply(secret(port=5432)))


def reference(kind, name, uid):
    version, _, kind = kind.rpartition("/")
    meta = {"apiVersion": version, "kind": kind, "name": name, "uid": uid, "controller": True}
    return {"ownerReferences": [meta]}


def test_adopt_takes_what_has_no_controller_or_has_lost_it(world):
    orphans = {
        "free": {},
        "restored": reference(world.kind, "o", "its-old-uid"),
        "bereft": reference("v1/Pod", "gone", "1"),
        "uninstalled": reference("gone.example.com/v1/Gone", "gone", "1"),
        "labelled": {"labels": {OWNER_LABEL: "its-old-uid"}},
    }
    for name, meta in orphans.items():
        world.add(world.config_map({"old": "kept"}, name, **meta))
        child = world.config_map(name=name)
        with pytest.raises(NotOwnedError, match="adopt=True"):
            world.run(lambda ctx, child=child: ctx.apply(child))
        world.run(lambda ctx, child=child: ctx.apply(child, adopt=True))
        live = world.get(MAP, name)
        [owner] = live["metadata"]["ownerReferences"]
        assert owner["uid"] == world.owner["metadata"]["uid"] and not live["metadata"].get("labels")
        assert live["data"] == {"old": "kept", "by": "us"}


def test_adopt_takes_nothing_from_a_controller_that_exists(world):
    uid = world.new_owner("rival")["metadata"]["uid"]
    held = {
        "referenced": reference(world.kind, "rival", uid),
        "retired": reference(world.kind.replace("v1", "v1alpha1"), "rival", uid),
        "labelled": {"labels": {OWNER_LABEL: uid}},
    }
    for name, meta in held.items():
        before = world.add(world.config_map({"old": "kept"}, name, **meta))
        with pytest.raises(NotOwnedError, match="takes nothing from a controller that exists"):
            world.run(lambda ctx, name=name: ctx.apply(world.config_map(name=name), adopt=True))
        assert world.get(MAP, name) == before


def test_an_apply_to_the_runs_own_object_leaves_its_finalizer(server):
    server.controllers["one"].finalizer(lambda obj, ctx: None)
    own = {"apiVersion": "writes.example.com/v1", "kind": "Owner"}
    for labels in ({"a": "1", "b": "1"}, {"a": "1"}):
        own["metadata"] = {"name": "o", "labels": labels}
        meta = server.run(lambda ctx: ctx.apply(own))["metadata"]
        assert (meta["labels"], meta["finalizers"]) == (labels, ["writes.rayconcile.io/one"])
