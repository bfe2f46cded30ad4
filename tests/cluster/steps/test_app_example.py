"""The whole life of an App, with the generated CRD and RBAC, under the server's fence."""

import base64
from pathlib import Path

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from rayconcile import health
from rayconcile.cli.main import main
from rayconcile.testing import wait_for

EXAMPLE = Path(__file__).parents[3] / "examples/app"
APP, DEPLOYMENT, JOB = "demo.example.com/v1/App", "apps/v1/Deployment", "batch/v1/Job"
SECRET, INGRESS = "v1/Secret", "networking.k8s.io/v1/Ingress"


@pytest.fixture
def start(control_plane, kube, run_operator):
    def start(**settings):
        arguments = ["manifests", str(EXAMPLE), "--install-namespace", kube.namespace]
        variables = {f"RAYCONCILE_{name.upper()}": str(value) for name, value in settings.items()}
        variables |= {"RAYCONCILE_FENCE": "server", "RAYCONCILE_NAMESPACE": kube.namespace}
        written = CliRunner(catch_exceptions=False).invoke(main, arguments, env=variables)
        documents = YAML(typ="safe").load_all(written.stdout)
        kube.apply([one for one in documents if one["kind"] not in ("RayCluster", "Deployment")])
        kubeconfig = control_plane.kubeconfig_for(
            token=control_plane.token_for("apps", kube.namespace)
        )
        return run_operator(EXAMPLE, kubeconfig=kubeconfig, fence="server", **settings)

    return start


def secret(name, **values):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}


@pytest.mark.parametrize(
    "settings", [{"runtime": "ray"}, {"runtime": "local", "shards": 4}], ids=str
)
def test_an_app_is_rolled_out_changed_and_taken_down_in_order(
    start, kube, kubelet, monitors, settings
):
    def ready():
        (condition,) = kube.get(APP, "web-01")["status"]["conditions"]
        return condition["status"], condition["reason"], condition["message"]

    def change(**spec):
        kube.patch(APP, "web-01", {"spec": spec})

    def rolled_out():
        kubelet.run_until(lambda: health(kube.get(APP, "web-01")))
        return kube.get(DEPLOYMENT, "web-01")

    replica = start(**settings)
    spec = {"image": "web:1", "replicas": 5, "envSecret": "env", "host": "web.example.com"}
    head = {"apiVersion": "demo.example.com/v1", "kind": "App", "metadata": {"name": "web-01"}}
    assert health(kube.create(head | {"spec": spec})).state == "progressing"
    wait_for(lambda: ready() == ("False", "SecretMissing", "the Secret env does not exist"))
    kube.apply(secret("env", mode="a"))

    migrating = "Job web-01-migrate is not ready: it is not complete"
    wait_for(lambda: ready() == ("False", "Waiting", migrating))
    wait_for(lambda: migrating in replica.get("/status")[1])
    assert kube.get(DEPLOYMENT, "web-01") is None
    first = rolled_out()
    password = kube.get(SECRET, "web-01-password")
    assert len(base64.b64decode(password["data"]["DATABASE_PASSWORD"])) == 32
    assert first["status"]["readyReplicas"] == 5
    assert kube.get(APP, "web-01")["status"]["url"] == "http://web.example.com"

    monitors.install()
    wait_for(lambda: kube.get(monitors.kind, "web-01"))

    # A migration that fails leaves the old version serving, and prunes nothing.
    change(image="web:2", host=None, autoscale={"maxReplicas": 10})
    (pod,) = wait_for(kubelet.pending)
    kube.patch(JOB, "web-01-migrate", {"spec": {"activeDeadlineSeconds": 1}})
    wait_for(lambda: ready()[1] == "Failed")
    wait_for(lambda: {"Failed", "ChildReplaced"} <= {one["reason"] for one in kube.events(head)})
    assert pod["spec"]["containers"][0]["image"] == "web:2"
    assert kube.get(DEPLOYMENT, "web-01")["spec"] == first["spec"]
    assert kube.get(INGRESS, "web-01")

    change(image="web:3")
    second = rolled_out()
    assert second["metadata"]["uid"] == first["metadata"]["uid"]
    assert second["spec"]["replicas"] == 5
    assert kube.get("autoscaling/v2/HorizontalPodAutoscaler", "web-01")
    assert kube.get(INGRESS, "web-01") is None

    monitors.remove()
    kube.apply(secret("env", mode="b"))
    wait_for(lambda: kube.get(DEPLOYMENT, "web-01")["spec"] != second["spec"])
    rolled_out()

    held = kube.list("v1/Pod", label_selector="demo.example.com/app")[0]["metadata"]["name"]
    kube.patch("v1/Pod", held, {"metadata": {"finalizers": ["example.com/slow"]}})
    kube.delete(APP, "web-01")
    wait_for(lambda: ready() == ("False", "DeletingChildren", "deleting Deployment web-01"))
    wait_for(lambda: "deletionTimestamp" in kube.get("v1/Pod", held)["metadata"])
    assert kube.get(SECRET, "web-01-password") == password
    kube.patch("v1/Pod", held, {"metadata": {"finalizers": None}})
    wait_for(lambda: kube.get(APP, "web-01") is None)
    assert [one["metadata"]["name"] for one in kube.list(SECRET)] == ["env"]
