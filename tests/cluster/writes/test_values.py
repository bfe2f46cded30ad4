"""What is written is what is stored, and what is stored is not written again."""

import json
import random
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from rayconcile import ConfigError

MAP = "v1/ConfigMap"
AWKWARD = [
    *"\x00\b\f\t\n\r\x1b\x7f\x80\x85\x9f\xa0\u2028\u2029\ufeff\ufffd\ufffe\uffff\U0001f600\U0010ffff",
    *"\"'\\/<>&~#%:?-*!|,{}[] ",
    *("<<", "---", ": ", " \x85 ", "null", "yes", "1e3", "0x1F", "2024-01-01", "\\u0041", "1" * 20),
]
NUMBERS = [0, 1, -1, 2**53 + 1, 2**63 - 1, -(2**63), 0.1, -2.5, 1e-7, 5e-324, 1e21, 1.5e300]


def text(rng):
    def piece():
        point = rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x110000)])
        return rng.choice(AWKWARD) if rng.random() < 0.7 else chr(point)

    return "".join(piece() for _ in range(rng.choice([0, 1, 1, 3, 8, 8, 8, 8, 8, 900])))


def value(rng, depth=0):
    makers = [text, text, lambda rng: rng.choice([*NUMBERS, True, False, rng.random()])]
    if depth < 3:
        makers.append(lambda rng: [value(rng, depth + 1) for _ in range(rng.randrange(4))])
        makers.append(lambda rng: {text(rng): value(rng, depth + 1) for _ in range(3)})
    return rng.choice(makers)(rng)


def exactly(data):
    return json.dumps(data, sort_keys=True)


def test_any_text_and_any_json_value_is_read_back_the_same(world):
    rng = random.Random(12)
    for n in range(6):
        spec = {"awkward": AWKWARD, "any": {text(rng): value(rng) for _ in range(25)}}
        message = "".join(AWKWARD) + text(rng)

        def owner(name, n=n, **fields):
            head = {"apiVersion": "writes.example.com/v1", "kind": "Owner"}
            return {**head, "metadata": {"name": f"{name}{n}"}, **fields}

        async def act(ctx, spec=spec, owner=owner, n=n, message=message):
            await ctx.apply(owner("applied", spec=spec))
            await ctx.apply(world.config_map({"text": message}))
            await ctx.create(owner("created", spec=spec))
            await ctx.create(owner("merged"))
            await ctx.patch(world.kind, f"merged{n}", {"spec": spec})
            await ctx.create(owner("patched"))
            await ctx.patch(
                world.kind, f"patched{n}", [{"op": "add", "path": "/spec", "value": spec}]
            )
            ctx.set_status(**spec, flag=[1, True][n % 2])
            ctx.set_condition("Ready", True, message=message)

        world.run(act)
        for name in ("applied", "created", "merged", "patched"):
            assert exactly(world.get(world.kind, f"{name}{n}")["spec"]) == exactly(spec), name
        status = dict(world.get(world.kind, "o")["status"])
        assert status.pop("conditions")[0]["message"] == message
        assert world.get(MAP, "child")["data"] == {"text": message}
        assert exactly(status) == exactly({**spec, "flag": [1, True][n % 2]})


def test_a_value_that_would_be_changed_is_refused(world):
    for bad in ("\ud800", 2**63 + 1, 2**64 + 1):
        with pytest.raises(ConfigError, match="as text"):
            world.run(lambda ctx, bad=bad: ctx.patch(world.kind, "o", {"spec": {"bad": bad}}))


def test_a_name_is_one_segment_or_is_refused(world):
    world.add(world.config_map())
    for act in (
        lambda ctx: ctx.patch(world.kind, "o/status", {"status": {"a": 1}}),
        lambda ctx: ctx.get(MAP, "team-b/admin"),
        lambda ctx: ctx.get(MAP, "child", "other/configmaps/child/.."),
        lambda ctx: ctx.delete(MAP, "a%2Fb"),
        lambda ctx: ctx.delete(MAP, None),
        lambda ctx: ctx.apply(world.config_map(name="../child")),
    ):
        with pytest.raises(ConfigError, match="not the name of an object"):
            world.run(act)
    assert world.run(lambda ctx: ctx.get(MAP, "child?dryRun=All#")) is None


def test_a_second_apply_of_what_people_write_sends_nothing_once_a_process_has_sent_it(server):
    manifests = list(YAML(typ="safe").load_all(Path(__file__).with_name("usual_children.yaml")))

    async def act(ctx):
        return [await ctx.apply(manifest) for manifest in manifests]

    def writes():
        return [one.path for one in server.writes("/namespaces/") if not one.is_lease]

    def unversioned(objects):
        return [one | {"metadata": one["metadata"] | {"resourceVersion": ""}} for one in objects]

    first, before = server.run(act), writes()
    assert server.run(act) == first and writes() == before
    server.start()
    again, after = server.run(act), writes()
    assert unversioned(again) == unversioned(first)
    assert len(respelt := after[len(before) :]) == len(set(respelt)) < len(manifests)
    assert server.run(act) == again and writes() == after


def test_a_respelling_that_cannot_be_foreseen_is_remembered_and_hides_no_change(server, kube):
    def secret(encoded):
        head = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}}
        return lambda ctx: ctx.apply({**head, "data": {"key": encoded}})

    for _ in range(2):
        server.run(secret("YWJj\nZGVm\n"))
    assert len(server.writes("/secrets")) == 1
    kube.patch("v1/Secret", "s", {"data": {"key": "eA=="}})
    assert server.run(secret("YWJj\nZGVm\n"))["data"] == {"key": "YWJjZGVm"}


def test_a_key_dropped_from_a_list_that_is_replaced_whole_is_written(server):
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "r"}}
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}
    for rules in ([rule | {"resourceNames": ["a"]}], [rule]):
        assert server.run(lambda ctx, r=rules: ctx.apply({**role, "rules": r}))["rules"] == rules
