"""The log of changes, the recent runs of an object, and fights."""

import json
import logging
import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner

from rayconcile import Operator
from rayconcile.cli.main import main
from rayconcile.testing import ControlPlane, wait_for

OPERATOR = Path(__file__).parents[2] / "operators/planned.py"
MAP, SECRET, DEPLOYMENT = "v1/ConfigMap", "v1/Secret", "apps/v1/Deployment"
manifest = runpy.run_path(str(OPERATOR))["manifest"]


@pytest.fixture(scope="module")
def control_plane():
    with ControlPlane(controller_manager=True, audit=False) as plane:
        yield plane


@pytest.mark.parametrize("runtime", ["local", "ray"])
def test_status_says_that_a_rotated_secret_restarted_the_pods(kube, run_operator, runtime):
    def status():
        text = CliRunner().invoke(main, ["status", "web-01", "--url", replica.url]).output
        return text.replace(f"{kube.namespace}/", "")

    kube.create(manifest(SECRET, "db", stringData={"password": "first-s3cret-value"}))
    owner = manifest(MAP, "web-01", data={"act": "serve", "secret": "db"})
    kube.create(owner | {"metadata": {"name": "web-01", "labels": {"planned": "yes"}}})
    replica = run_operator(OPERATOR, runtime=runtime)
    wait_for(lambda: "created Deployment web-01" in status())
    kube.patch(SECRET, "db", {"stringData": {"password": "0ther-s3cret"}})

    field = "updated Deployment web-01: spec.template.spec.containers[web].env[PW].value"
    wait_for(lambda: field in status())
    runs = json.loads(replica.get("/status?object=web-01")[1])["objects"][0]["runs"]
    (run,) = (one for one in runs if one["changes"] and one["changes"][0]["action"] == "updated")
    assert f"update of Secret {kube.namespace}/db" in run["causes"]
    assert "update of Secret db" in status()

    kube.patch(
        DEPLOYMENT,
        "web-01",
        [{"op": "add", "path": "/spec/template/spec/containers/0/image", "value": "x"}],
    )
    repair = "containers[web].image (last set by kube-test-client)"
    wait_for(lambda: repair in status() and repair in replica.logs())
    assert f"updated Secret {kube.namespace}/web-01-copy: data.password" in replica.logs()
    assert "s3cret" not in status() + replica.logs()


def test_only_a_write_that_changes_something_is_logged(kube, in_process, caplog):
    operator, runs = Operator("changes"), []

    @operator.controller(MAP, field_selector="metadata.name=web-01", owns=[SECRET], prune=True)
    async def owner(obj, ctx):
        for name in obj["data"]["children"].split():
            await ctx.apply(manifest(SECRET, name))
            await ctx.patch(SECRET, name, {"metadata": {"labels": {"a": "b"}}})
        await ctx.patch(MAP, "other", {"data": {"a": "b"}})
        await ctx.delete(MAP, "doomed")
        runs.append(obj["data"]["children"])

    caplog.set_level(logging.INFO, "rayconcile")
    for name in ("other", "doomed", "web-01"):
        kube.create(manifest(MAP, name, data={"children": "a b"}))
    replica = in_process(operator)
    wait_for(lambda: len(runs) > 1)
    assert replica.explain("web-01")[0].last_run_reason.startswith("its own ")
    kube.patch(MAP, "web-01", {"data": {"children": "a"}})
    wait_for(lambda: runs.count("a") > 1)
    lines = [text.replace(f"{kube.namespace}/", "") for text in caplog.messages]
    assert [line for line in lines if line.partition(" ")[0].endswith("ed")] == [
        "created Secret a",
        "updated Secret a: metadata.labels.a",
        "created Secret b",
        "updated Secret b: metadata.labels.a",
        "patched ConfigMap other: data.a",
        "deleted ConfigMap doomed",
        "pruned Secret b",
    ]


def test_a_fight_with_the_aggregation_controller_is_slowed_and_named(kube, in_process):
    operator, runs, role = Operator("fights"), [], "rbac.authorization.k8s.io/v1/ClusterRole"
    selectors = [{"matchLabels": {"rbac.authorization.k8s.io/aggregate-to-view": "true"}}]

    @operator.controller(MAP, field_selector="metadata.name=web-01", owns=[role])
    async def owner(obj, ctx):
        runs.append(obj.get("data"))
        rule = {"clusterRoleSelectors": selectors}
        await ctx.apply(manifest(role, kube.namespace, aggregationRule=rule, rules=[]))

    obj = kube.create(manifest(MAP, "web-01"))
    replica = in_process(operator)
    wait_for(lambda: (replica.explain("web-01")[0].next_run_in or 0) > 2.5)
    assert len(runs) < 20
    (event,) = kube.events(obj)
    assert (event["reason"], event["type"], event["count"]) == ("Fight", "Warning", 1)
    assert event["message"].startswith("clusterrole-aggregation-controller keeps changing rules of")
    assert replica.controller("owner").fighting_count == 1

    kube.patch(MAP, "web-01", {"data": {"a": "b"}})
    wait_for(lambda: runs[-1] == {"a": "b"})
    assert (
        "changed"
        in wait_for(
            lambda: [r for r in replica.explain("web-01")[0].runs if "changed" in r.causes]
        )[0].causes
    )
