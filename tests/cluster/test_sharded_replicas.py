"""Shards as users run them: `rayconcile run` on both runtimes, under what `manifests` writes."""

import contextlib
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from rayconcile.cli.main import main
from rayconcile.leader.shard_table import Layout, Table
from rayconcile.testing import wait_for

OPERATOR = str(Path(__file__).parents[2] / "examples/website/operator.py")
WEBSITE, LEASE = "demo.example.com/v1/Website", "coordination.k8s.io/v1/Lease"
NAMES = [f"site-{number}" for number in range(10, 34)]
SETTINGS = {"shards": 6, "fence": "server", "lease_duration": 8, "renew_deadline": 6}


def command(*arguments, **variables):
    return CliRunner().invoke(main, arguments, env=variables)


def metrics(replica):
    families = text_string_to_metric_families(replica.get("/metrics")[1])
    return {one.name: one.value for family in families for one in family.samples}


@pytest.mark.timeout(400)
def test_replicas_of_both_runtimes_share_shards_and_say_who_has_what(
    control_plane, kube, namespace, run_operator
):
    variables = {f"RAYCONCILE_{name.upper()}": str(value) for name, value in SETTINGS.items()}
    variables |= {"RAYCONCILE_NAMESPACE": namespace, "RAYCONCILE_LEASE_NAMESPACE": namespace}
    written = command(
        "manifests",
        OPERATOR,
        "--only=crds",
        "--only=rbac",
        "--only=fence",
        "--skip=keeper",
        **variables,
    )
    kube.apply(list(YAML(typ="safe").load_all(written.stdout)))
    kubeconfig = control_plane.kubeconfig_for(token=control_plane.token_for("websites", namespace))
    variables["KUBECONFIG"] = str(kubeconfig)
    wait_for(lambda: command("validate", OPERATOR, "--cluster", **variables).exit_code == 0)
    since = len(control_plane.audit())

    def start(**options):
        return run_operator(OPERATOR, kubeconfig=kubeconfig, wait=False, **SETTINGS | options)

    def scale_all(count):
        for name in NAMES:
            head = {"apiVersion": "demo.example.com/v1", "kind": "Website"}
            spec = {"image": "nginx", "replicas": count}
            kube.apply({**head, "metadata": {"name": name}, "spec": spec})
        wanted = [count] * len(NAMES)

        def scaled():
            assert [one["spec"]["replicas"] for one in kube.list("apps/v1/Deployment")] == wanted
            return True

        wait_for(scaled, timeout=120)

    def shared(*replicas):
        for replica in replicas:
            shown = command("status", "--url", replica.url).output
            assert f"has {6 // len(replicas)} of 6 shards" in shown
            assert len(re.findall(r" owned +\d +\d.* in term \d", shown)) == len(replicas)
        return Table.in_force(kube.get(LEASE, "websites"))

    on_ray, first, second = start(runtime="ray"), start(runtime="local"), start(runtime="local")
    on_ray.wait_ready()
    table = wait_for(lambda: shared(on_ray, first, second))
    scale_all(1)

    member, layout = on_ray.status()["leader"]["member"], Layout(6, "object")
    name = next(name for name in NAMES if layout.shard_of(namespace, name) in table.of(member))
    for replica in (on_ray, first):
        shown = command("status", f"{namespace}/{name}", "--url", replica.url).output
        assert re.search(rf"Shard +{layout.shard_of(namespace, name)}, on {member}", shown)
        assert ("elsewhere" in shown) == (replica is first)

    with contextlib.closing(start(runtime="local", shards=4)) as stray:
        wait_for(
            lambda: "this replica has shards=4" in command("status", "--url", stray.url).output
        )
        assert metrics(stray)["rayconcile_shards_disagree"] == 1

    moves = metrics(on_ray)["rayconcile_shard_moves_total"]
    assert first.stop() == 0
    wait_for(lambda: shared(on_ray, second))
    second.kill()
    scale_all(2)
    assert on_ray.status()["leader"]["leading"]
    after = metrics(on_ray)
    assert after["rayconcile_shards_owned"] == 6
    assert after["rayconcile_shard_moves_total"] >= moves + 4
    assert "rayconcile_shard_unowned_seconds_total" in after

    refused = control_plane.audit(
        since=since, user=f"system:serviceaccount:{namespace}:websites", code=403
    )
    assert [one for one in refused if "old term" not in one["responseStatus"]["message"]] == []
