"""A cluster with Kubernetes' own controllers. The test plays the kubelet, and nothing else."""

import pytest

from rayconcile.testing import ControlPlane, wait_for

MONITORS = "servicemonitors.monitoring.coreos.com"
CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"


@pytest.fixture(scope="module")
def control_plane():
    with ControlPlane(controller_manager=True, audit=False) as plane:
        yield plane


class Kubelet:
    def __init__(self, kube):
        self._kube = kube

    def pending(self):
        return [pod for pod in self._kube.list("v1/Pod") if pod["status"]["phase"] == "Pending"]

    def end(self, pod, phase):
        ready = {"type": "Ready", "status": str(phase == "Running")}
        status = {"phase": phase, "conditions": [ready]}
        self._kube.patch(
            "v1/Pod", pod["metadata"]["name"], {"status": status}, subresource="status"
        )

    def run_until(self, condition):
        """Every Pod of a Job succeeds, and every other one becomes ready."""

        def step():
            for pod in self.pending():
                self.end(
                    pod, "Running" if pod["spec"]["restartPolicy"] == "Always" else "Succeeded"
                )
            return condition()

        return wait_for(step, timeout=60)


@pytest.fixture
def kubelet(kube):
    wait_for(lambda: kube.get("v1/ServiceAccount", "default"))
    return Kubelet(kube)


class Monitors:
    kind = "monitoring.coreos.com/v1/ServiceMonitor"

    def __init__(self, kube):
        self._kube = kube

    def install(self):
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        spec = {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        }
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        self._kube.apply(head | {"metadata": {"name": MONITORS}, "spec": spec})

    def remove(self):
        self._kube.delete(CRD, MONITORS)
        wait_for(lambda: self._kube.get(CRD, MONITORS) is None)


@pytest.fixture
def monitors(control_plane):
    """An optional kind, which is not installed at first."""
    yield (monitors := Monitors(control_plane.kube))
    monitors.remove()
