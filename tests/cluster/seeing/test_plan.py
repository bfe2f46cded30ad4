"""`rayconcile plan`. Its fixture checks, for every test, that nothing but dry runs was sent."""

import json
import runpy
import subprocess
from pathlib import Path

import pytest

from rayconcile.kube.ownership import adopt
from rayconcile.leader.fence import fence_manifests
from rayconcile.model.diff import differences
from rayconcile.testing import wait_for

OPERATOR = Path(__file__).parents[2] / "operators/planned.py"
MAP, SECRET, DEPLOYMENT = "v1/ConfigMap", "v1/Secret", "apps/v1/Deployment"
manifest, deployment = map(runpy.run_path(str(OPERATOR)).get, ("manifest", "deployment"))


def asked(name, act, **data):
    obj = manifest(MAP, name, data={"act": act, **data})
    return obj | {"metadata": {"name": name, "labels": {"planned": "yes"}}}


def summary(obj):
    return [(one["action"], one["object"].rpartition("/")[2]) for one in obj["changes"]]


def test_an_upgrade_beside_the_running_fenced_operator(kube, plan, run_operator, runtime, tmp_path):
    kube.apply(fence_manifests("planned", kube.namespace))
    kube.create(manifest(SECRET, "db", stringData={"password": "first-s3cret-value"}))
    for name in ("web-01", "web-02"):
        kube.create(asked(name, "serve", secret="db"))
    run_operator(OPERATOR, fence="server", runtime=runtime)
    wait_for(lambda: len(kube.list(SECRET)) == 5)
    before = [kube.list(kind) for kind in (MAP, SECRET, DEPLOYMENT)]

    settled = plan(OPERATOR, "--check", as_json=False, PLANNED_OUTSIDE=str(tmp_path / "outside"))
    assert settled.startswith("Plan for 2 objects: no changes.")
    assert (tmp_path / "outside").read_text() == "dry_run=True"
    assert "ctx.dry_run" in plan.errors and "a handler's own output" in plan.errors
    assert {one["verb"] for one in plan.requests if "objectRef" in one} == {"list"}

    text = plan(OPERATOR, "web-02", "--check", as_json=False, code=1, PLANNED_IMAGE="web:2")
    assert text.replace(f"{kube.namespace}/", "").splitlines()[:7] == [
        "ConfigMap web-02  controller main",
        "  ~ update Deployment web-02  (restarts Pods)",
        '      ~ spec.template.spec.containers[web].image: "web:1" → "web:2"',
        "  - prune Secret web-02-old",
        "  Event Served: web-02",
        "",
        "Plan for 1 object: 1 to update, 1 to prune, 1 would restart Pods.",
    ]

    rotated = tmp_path / "secret.yaml"
    rotated.write_text(json.dumps(manifest(SECRET, "db", stringData={"password": "0ther-s3cret"})))
    planned = plan(OPERATOR, "-f", rotated)
    assert [summary(obj) for obj in planned] == [
        [("update", name), ("update", f"{name}-copy")] for name in ("web-01", "web-02")
    ]
    hidden = {"before": "[secret]", "after": "[secret]"}
    assert [change["fields"] for change in planned[0]["changes"]] == [
        [{"path": "spec.template.spec.containers[web].env[PW].value", **hidden}],
        [{"path": "data.password", **hidden}],
    ]
    assert [kube.list(kind) for kind in (MAP, SECRET, DEPLOYMENT)] == before


def test_each_way_to_end_is_shown(kube, plan):
    kube.create(manifest("v1/Service", "web", spec={"ports": [{"port": 80}]}))
    for act in ("invalid", "fail", "requeue", "churn", "paused", "proxy"):
        kube.create(asked(act, act))
    ended = {obj["object"].rpartition("/")[2]: obj for obj in plan(OPERATOR)}
    assert {name: obj["outcome"] for name, obj in ended.items()} == {
        "invalid": "refused",
        "fail": "fails",
        "requeue": "requeues",
        "churn": "unsettled",
        "paused": "skipped",
        "proxy": "fails",
    }
    assert "RFC 1123" in ended["invalid"]["message"]
    assert "cannot try the subresource proxy" in ended["proxy"]["message"]
    text = plan(OPERATOR, "fail", "--check", as_json=False, code=1)
    assert r"would fail: ValueError: no [red]database[/red]\x1b[2J" in text


def test_later_reads_see_planned_writes(kube, plan, tmp_path):
    kube.create(manifest(SECRET, "doomed"))
    (tmp_path / "new.yaml").write_text(json.dumps(asked("web-01", "read back")))
    # Its second run finds the Secret that the first one made.
    (obj,) = plan(OPERATOR, "-f", tmp_path / "new.yaml")
    assert summary(obj) == [("create", "made"), ("delete", "doomed")]
    assert [one["path"] for one in obj["changes"][0]["fields"]] == [
        "metadata.labels.new",
        "stringData.a",
    ]
    assert obj["message"] == f"saw {[{'new': 'yes'}] * 3} and (None, None)"
    assert [one["metadata"]["name"] for one in kube.list(SECRET)] == ["doomed"]
    assert kube.list(MAP) == []


def test_several_writes_to_one_object_add_up_as_on_the_server(kube, plan, run_operator):
    ports = [{"containerPort": 80}]
    old = [{"name": "web", "image": "web:0", "ports": ports}, {"name": "side", "image": "side:1"}]
    kube.create(deployment("web-01", *old, minReadySeconds=5))
    kube.create(asked("web-01", "recreate"))
    (change,) = plan(OPERATOR)[0]["changes"]
    before = kube.get(DEPLOYMENT, "web-01")
    run_operator(OPERATOR)

    def real():
        found = differences(before, kube.get(DEPLOYMENT, "web-01"))
        return {one.path: one.after for one in found}

    said = {one["path"]: one["after"] for one in change["fields"]}
    assert said["spec.template.spec.containers[side]"] is said["spec.minReadySeconds"] is None
    wait_for(lambda: real() == said, 10)


def test_what_the_server_cannot_try_is_marked(kube, plan):
    kube.create(asked("web-01", "new namespace", space="team-01"))
    changes = plan(OPERATOR)[0]["changes"]
    assert [(one["object"], one["checked"]) for one in changes] == [
        ("team-01", True),
        ("team-01/inside", False),
    ]


@pytest.mark.parametrize(
    ("act", "said"), [("no ray", "started: False"), ("ray", "another process: True")]
)
def test_ray_starts_only_when_a_handler_uses_it(kube, plan, act, said):
    kube.create(asked("web-01", act))
    assert plan(OPERATOR, PLANNED_RUNTIME="ray")[0]["message"] == said


def test_old_copies_of_a_secret_are_hidden(kube, plan):
    kube.create(manifest(SECRET, "db", stringData={"password": "current-s3cret"}))
    env = [{"name": "PW", "value": "retired-s3cret"}, {"name": "X", "value": "current-s3cret"}]
    for name, act in (("web-01", "by reference"), ("web-02", "serve")):
        owner = kube.create(asked(name, act, secret="db"))
        child = deployment(name, {"name": "web", "image": "web:1", "env": env})
        child["metadata"]["namespace"] = kube.namespace
        adopt(child, owner)
        kube.create(child)
    text = plan(OPERATOR, as_json=False)
    assert text.count("env[PW].value:") == 2 and "env[X]" in text
    assert "s3cret" not in text


def test_a_binding_is_listed(kube, plan):
    kube.create(manifest("v1/ServiceAccount", "default"))
    kube.create(manifest("v1/Pod", "web-0", spec={"containers": [{"name": "web", "image": "a"}]}))
    kube.create(asked("web-01", "bind"))
    (change,) = plan(OPERATOR)[0]["changes"]
    assert change["fields"] == [{"path": "spec.nodeName", "before": None, "after": "node-01"}]
    assert "nodeName" not in kube.get("v1/Pod", "web-0")["spec"]


def test_a_file_is_applied_as_kubectl_would(control_plane, kube, plan, tmp_path):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim, file = manifest("v1/PersistentVolumeClaim", "data", spec=spec), tmp_path / "all.json"
    file.write_text(
        json.dumps(
            {"apiVersion": "v1", "kind": "List", "items": [claim, asked("web-01", "requeue")]}
        )
    )
    kubectl = [
        control_plane.kubectl,
        "--kubeconfig",
        control_plane.kubeconfig,
        "-n",
        kube.namespace,
    ]
    subprocess.run([*kubectl, "--cache-dir", tmp_path, "apply", "-f", file], check=True)
    kube.patch("v1/PersistentVolumeClaim", "data", {"spec": {"volumeName": "bound"}})
    assert [obj["outcome"] for obj in plan(OPERATOR, "-f", file)] == ["requeues"]

    file.write_text(json.dumps(manifest(MAP, "web-01", data={"act": "requeue"})))
    (unlabelled,) = plan(OPERATOR, "-f", file)
    assert unlabelled["message"].startswith("no controller selects it")


def test_a_narrowed_selector_releases_the_finalizers_of_the_installation(
    kube, plan, run_operator, tmp_path
):
    def version(selector):
        (tmp_path / "operator.py").write_text(
            "from rayconcile import Operator\n"
            f"operator = Operator({kube.namespace!r}, runtime='local')\n"
            f"@operator.controller('v1/ConfigMap', label_selector={selector!r})\n"
            "def main(obj, ctx): ...\n"
            "main.finalizer(lambda obj, ctx: None)\n"
        )
        return tmp_path / "operator.py"

    kube.create(asked("web-01", ""))
    replica = run_operator(version("planned"), runtime="local", lease_namespace="kube-public")
    wait_for(lambda: kube.get(MAP, "web-01")["metadata"].get("finalizers"))
    replica.stop()
    (obj,) = plan(version("planned=never"))
    assert [(one["path"], one["after"]) for one in obj["changes"][0]["fields"]] == [
        ("metadata.finalizers", None)
    ]


def test_mistakes_are_named(kube, plan, tmp_path):
    plan(OPERATOR, "web-99", code=1)
    assert "no controller of planned selects an object named web-99" in plan.errors
    (tmp_path / "bad.yaml").write_text(json.dumps(asked("Not_A_Name", "fail")))
    plan(OPERATOR, "-f", tmp_path / "bad.yaml", code=1)
    assert "ConfigMap Not_A_Name cannot be applied" in plan.errors
    (tmp_path / "lacking.py").write_text(
        OPERATOR.read_text().replace("    MAP,\n", "    'a.b/v1/C',\n")
    )
    plan(tmp_path / "lacking.py", code=1)
    assert "cannot plan" in plan.errors and "is its CRD installed?" in plan.errors
