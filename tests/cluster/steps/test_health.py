"""`health` against the real workload controllers, and against `kubectl rollout status`."""

import subprocess

import pytest

from rayconcile import health
from rayconcile.testing import wait_for

LABELS = {"app": "web"}


def template(image, **more):
    containers = [{"name": "web", "image": image}]
    spec = {"containers": containers, "tolerations": [{"operator": "Exists"}], **more}
    return {"metadata": {"labels": LABELS}, "spec": spec}


def workload(kind, image, **more):
    spec = {"selector": {"matchLabels": LABELS}, "template": template(image), **more}
    spec |= {} if kind == "DaemonSet" else {"replicas": 3}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "web"}, "spec": spec}


@pytest.fixture
def nodes(kube):
    names = ["node-01", "node-02", "node-03"]
    for name in names:
        kube.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
    yield
    for name in names:
        kube.delete("v1/Node", name)


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "DaemonSet"])
def test_a_rollout_is_ready_when_its_last_pod_is(control_plane, kube, kubelet, nodes, kind):
    def state():
        return health(kube.get(f"apps/v1/{kind}", "web")).state

    def kubectl_says_done():
        command = [control_plane.kubectl, "--kubeconfig", control_plane.kubeconfig]
        command += ["-n", kube.namespace, "rollout", "status", "--watch=false", f"{kind}/web"]
        return "Waiting" not in subprocess.check_output(command, text=True)

    def next_pod():
        if state() == "ready":
            pytest.fail("it is ready before all of its Pods are")
        return next(iter(kubelet.pending()), None)

    for image in ("web:1", "web:2"):
        # On the second round, this answer has the old status, in which every Pod is ready.
        assert health(kube.apply(workload(kind, image))).state == "progressing"
        for _ in range(3):
            pod = wait_for(next_pod, interval=0.005)
            assert pod["spec"]["containers"][0]["image"] == image
            assert (state(), kubectl_says_done()) == ("progressing", False)
            kubelet.end(pod, "Running")
        wait_for(lambda: state() == "ready", interval=0.005)
        assert kubectl_says_done()


def test_a_deployment_past_its_deadline_has_failed_until_it_is_mended(kube, kubelet):
    def now():
        return health(kube.get("apps/v1/Deployment", "web"))

    kube.apply(workload("Deployment", "web:1", progressDeadlineSeconds=1))
    wait_for(lambda: now().state == "failed")
    assert "timed out progressing" in now().message
    assert health(kube.apply(workload("Deployment", "web:1"))).state == "progressing"
    kubelet.run_until(now)


@pytest.mark.parametrize(("phase", "state"), [("Succeeded", "ready"), ("Failed", "failed")])
def test_a_job_is_ready_only_when_it_is_complete(kube, kubelet, phase, state):
    def job():
        return kube.get("batch/v1/Job", "migrate")

    spec = {"template": template("web:1", restartPolicy="Never"), "backoffLimit": 0}
    head = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "migrate"}}
    assert health(kube.create(head | {"spec": spec})).state == "progressing"
    (pod,) = wait_for(kubelet.pending)
    kubelet.end(pod, "Running")
    wait_for(lambda: job()["status"].get("ready") == 1)
    assert health(job()).state == "progressing"
    kubelet.end(pod, phase)
    wait_for(lambda: health(job()).state == state)
