"""Taking over from each release's own code, with its children, finalizers and shards in place."""

from pathlib import Path

import pytest

from rayconcile.testing import wait_for

OPERATOR = Path(__file__).parents[2] / "operators" / "upgraded.py"
OWNER, MAP, SECRET = "writes.example.com/v1/Owner", "v1/ConfigMap", "v1/Secret"
NAMES = [f"web-{number:02}" for number in range(1, 7)]
TIMINGS = {"lease_duration": 6, "renew_deadline": 5, "retry_period": 0.3}


@pytest.mark.parametrize(("release", "shards"), [("766d672", None), ("fa95723", 4)])
def test_an_upgrade_keeps_what_is_wanted_and_removes_what_was_dropped_meanwhile(
    release, shards, release_source, owner_kind, kube, run_operator, tmp_path
):
    second = release == "fa95723"
    env = {"FINALIZED": tmp_path / "finalized", "SECOND_CONTROLLER": "yes" * second}

    def run(version, old_env=None, **options):
        variables = env | {"RELEASE": version} | (old_env or {})
        replica = run_operator(OPERATOR, env=variables, shards=shards, **TIMINGS, **options)
        done = dict.fromkeys(["main", "keeper"][: 1 + second], version)
        wait_for(lambda: all(one.get("status") == done for one in kube.list(OWNER)), 90)
        return replica

    def children():
        return {
            one["metadata"]["name"]: (one["metadata"]["uid"], one["data"])
            for one in kube.list(MAP) + kube.list(SECRET)
        }

    for name in NAMES:
        head = {"apiVersion": "writes.example.com/v1", "kind": "Owner", "metadata": {"name": name}}
        kube.create(head | {"spec": {"keys": ["a", "b"], "extra": True, "shared": second}})
    # The first release has no local runtime, and Ray's workers must have its code too.
    runtime = {"runtime": "local"} if second else {"ray": None}
    # Releases required Ray 2.61, and relied on this being its default.
    old_env = {"PYTHONPATH": release_source(release), "RAY_AUTH_MODE": "token"}
    run(release, old_env, **runtime).stop()
    expected = children()
    assert len(expected) == len(NAMES) * (5 if second else 3)

    for name in NAMES[1:3]:
        kube.patch(OWNER, name, {"spec": {"keys": ["a"], "extra": False}})
        del expected[f"{name}-extra"], expected[f"{name}-settings"][1]["b"]
        expected.pop(f"{name}-named", None)
    kube.delete(OWNER, NAMES[0])
    run("now", runtime="local")
    wait_for(lambda: expected.items() <= children().items())
    wait_for(lambda: {name for name in children() if "named" not in name} <= expected.keys())
    assert [kube.get(MAP, f"{name}-named") for name in NAMES[1:3]] == [None, None]

    kube.delete(OWNER, NAMES[-1])
    wait_for(lambda: kube.get(OWNER, NAMES[-1]) is None)
    assert (tmp_path / "finalized").read_text().split() == [NAMES[0], NAMES[-1]]
