"""Whenever an apply would be skipped, a dry run of it on the real server changes nothing."""

import contextlib
import copy
import random
from collections import Counter
from pathlib import Path

import yaml

from rayconcile import ApiError
from rayconcile.children.unchanged import already_applied, fingerprint
from rayconcile.kube.client import APPLY_PATCH
from rayconcile.kube.secrets import as_stored

USUAL = list(yaml.safe_load_all(Path(__file__).with_name("usual_children.yaml").read_text()))
BUILT_IN = [as_stored(one) for one in USUAL if "example.com" not in one["apiVersion"]]


def places(value):
    """Each dict or list in it, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        if key not in ("apiVersion", "kind", "name", "status"):
            yield from [(value, key)] * (key != "metadata")
            if isinstance(value[key], dict | list):
                yield from places(value[key])


def varied(rng, manifest):
    """With one value dropped, emptied or changed."""
    manifest = copy.deepcopy(manifest)
    holder, key = rng.choice(list(places(manifest)) or [({"": 0}, "")])
    value, roll = holder[key], rng.random()
    if roll < 0.3:
        del holder[key]
    elif roll < 0.7 or not isinstance(value, int | str | list):
        holder[key] = type(value)()
    else:
        holder[key] = value[::-1] if isinstance(value, list) else value + type(value)(1)
    return manifest


def timeless(obj):
    """A respelt apply is stamped anew, may raise the generation, and is no longer shared."""
    entries = [one | {"time": None} for one in obj["metadata"].get("managedFields", ())]
    entries = [one for one in entries if one["manager"] == "us"]
    stamps = {"resourceVersion": None, "generation": None, "managedFields": entries}
    return obj | {"metadata": obj["metadata"] | stamps}


def test_an_apply_is_skipped_only_if_its_dry_run_changes_nothing(kube):
    rng, skipped, changed = random.Random(7), Counter(), Counter()
    for usual in BUILT_IN:
        kind = f"{usual['apiVersion']}/{usual['kind']}"
        path = kube.endpoint(kind).path(kube.namespace, usual["metadata"]["name"])

        def apply(manifest, manager="us", path=path, **params):
            params |= {"fieldManager": manager, "force": "true"}
            return kube.request("PATCH", path, manifest, params=params, content_type=APPLY_PATCH)

        ours = {name: value for name, value in usual.items() if name != "status"}
        whole, live = ours, apply(ours)
        settled = {fingerprint(ours, live, "us")}
        for _ in range(30):
            roll = rng.random()
            # A variation may be invalid, and then nothing changes.
            with contextlib.suppress(ApiError):
                if roll < 0.2:
                    live = apply(rng.choice([whole, varied(rng, whole)]), "them")
                elif roll < 0.35:
                    live = kube.patch(kind, usual["metadata"]["name"], varied(rng, whole))
                elif roll < 0.7:
                    live = apply(manifest := varied(rng, rng.choice([ours, whole])))
                    settled.add(fingerprint(ours := manifest, live, "us"))
            for manifest in (ours, varied(rng, ours)):
                known = fingerprint(manifest, live, "us") in settled
                if known or already_applied(manifest, live, "us"):
                    skipped[kind] += 1
                    assert timeless(apply(manifest, dryRun="All")) == timeless(live), manifest
                else:
                    changed[kind] += 1
    assert len(skipped) == len(changed) >= 20, (skipped, changed)
