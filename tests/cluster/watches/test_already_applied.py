"""The shortcut that skips an apply, against the server's own answer."""

import random

from rayconcile.children.unchanged import already_applied
from rayconcile.kube.client import APPLY_PATCH


def some(rng, items, at_least=0):
    return rng.sample(items, rng.randint(at_least, len(items)))


def mapping(rng):
    return {key: rng.choice("12") for key in some(rng, ["a", "b"])}


def ports(rng):
    protocols = [{}, {"protocol": "TCP"}, {"protocol": "UDP"}]
    return [{"containerPort": port, **rng.choice(protocols)} for port in some(rng, [53, 80])]


PARTS = {
    "labels": mapping,
    "nodeSelector": mapping,
    "ports": ports,
    "finalizers": lambda rng: some(rng, ["example.com/a", "example.com/b"]),
    "replicas": lambda rng: rng.choice([0, 1, 2]),
    "containers": lambda rng: some(rng, ["web", "side"], 1),
    "args": lambda rng: some(rng, ["-a", "-b"]),
    "env": lambda rng: [{"name": n, "value": rng.choice(["", "1"])} for n in some(rng, ["A", "B"])],
    "resources": lambda rng: rng.choice([{}, *({"limits": {"cpu": n}} for n in (1, "1", "1000m"))]),
}


def deployment(name, parts):
    def given(*names):
        return {name: parts[name] for name in names if name in parts}

    containers = [
        {"name": container, "image": "image", **given("args", "env", "ports", "resources")}
        for container in parts.get("containers", ["web"])
    ]
    pod = {"containers": containers, **given("nodeSelector")}
    template = {"metadata": {"labels": {"app": "x"}}, "spec": pod}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, **given("labels", "finalizers")},
        "spec": {
            "selector": {"matchLabels": {"app": "x"}},
            "template": template,
            **given("replicas"),
        },
    }


def timeless(obj):
    """The server stamps a respelt apply anew, which is a write if the second has changed."""
    entries = {one["manager"]: one | {"time": None} for one in obj["metadata"]["managedFields"]}
    return obj | {"metadata": obj["metadata"] | {"resourceVersion": None, "managedFields": entries}}


def test_an_apply_that_would_change_something_is_never_skipped(kube):
    rng, skipped, changed = random.Random(3), 0, 0

    def apply(manifest, manager):
        path = kube.endpoint("apps/v1/Deployment").path(
            kube.namespace, manifest["metadata"]["name"]
        )
        params = {"fieldManager": manager, "force": "true"}
        return kube.request("PATCH", path, manifest, params=params, content_type=APPLY_PATCH)

    def mutated(parts):
        name = rng.choice(list(PARTS))
        rest = {key: value for key, value in parts.items() if key != name}
        value = PARTS[name](rng)
        # The server drops an empty value, and a manifest that has one is seldom skipped.
        return rest if rng.random() < (0.2 if value else 0.8) else {**rest, name: value}

    for name in (f"d{n}" for n in range(12)):
        parts = mutated(mutated(mutated({})))
        live = apply(deployment(name, parts), "us")
        for _ in range(20):
            if (roll := rng.random()) < 0.3:
                live = apply(deployment(name, mutated(parts)), "them")
            elif roll < 0.75:
                parts = mutated(parts)
            manifest = deployment(name, parts)
            before, live = live, apply(manifest, "us")
            changed += timeless(live) != timeless(before)
            if already_applied(manifest, before, "us"):
                skipped += 1
                assert timeless(live) == timeless(before), manifest
    assert skipped > 30 and changed > 30, (skipped, changed)
