"""With no replica up, everything that an operator's pods wait for can still be made.

The objects have the names and labels that KubeRay's RayCluster controller gives them.
"""

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from rayconcile import ApiError
from rayconcile.cli.main import main
from rayconcile.testing import wait_for

OPERATOR = """
from rayconcile import Operator

operator = Operator({name!r}, namespaces={namespaces!r}, webhook_cert_dir="tls")
operator.controller("v1/ConfigMap", name="main")(lambda obj, ctx: None)
for kind in {kinds!r}:
    operator.validator(kind, name="check")(lambda obj, request: None)
    operator.mutator(kind, name="change")(lambda obj, request: None)
"""
SLICE = "discovery.k8s.io/v1/EndpointSlice"
BODIES = {
    "v1/Secret": {},
    "v1/ConfigMap": {},
    "v1/Endpoints": {},
    "v1/Service": {"spec": {"clusterIP": "None"}},
    "v1/Pod": {"spec": {"containers": [{"name": "ray", "image": "ray"}]}},
    SLICE: {"addressType": "IPv4", "endpoints": []},
}


@pytest.fixture(scope="module")
def installed(request, module_kube, control_plane, tmp_path_factory):
    """The RayClusters of an operator whose webhooks are installed, and reach nothing."""
    home = module_kube.namespace
    control_plane.kube.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": f"{home}-other"}}
    )
    file = tmp_path_factory.mktemp("own") / "own_objects.py"
    namespaces = [home, f"{home}-other"]
    file.write_text(OPERATOR.format(name="9lives", namespaces=namespaces, kinds=list(BODIES)))
    flags = ["--only=kuberay", "--only=webhooks", "--replicas=9", "--install-namespace", home]
    written = CliRunner().invoke(main, ["manifests", str(file), *flags])
    assert written.exit_code == 0, written.output
    objects = list(YAML(typ="safe").load_all(written.stdout))
    for one in (one for one in objects if "webhooks" in one):
        module_kube.apply(one)
        key = (f"{one['apiVersion']}/{one['kind']}", one["metadata"]["name"])
        request.addfinalizer(lambda key=key: module_kube.delete(*key))
    return [one for one in objects if one["kind"] == "RayCluster"]


@pytest.fixture
def passes(installed, module_kube):
    def dry_run(kind, name, labels=None, namespace=module_kube.namespace):
        version, _, word = kind.rpartition("/")
        root = "/api" if version == "v1" else "/apis"
        path = f"{root}/{version}/namespaces/{namespace}/{word.lower().removesuffix('s')}s"
        body = {"metadata": {"name": name, "labels": labels}, **BODIES[kind]}
        try:
            return bool(module_kube.request("POST", f"{path}?dryRun=All", body))
        except ApiError as error:
            assert "failed calling webhook" in error.message
            return False

    wait_for(lambda: not dry_run("v1/Secret", "any"))
    return dry_run


def test_what_kuberay_makes_for_each_replica_is_not_sent(installed, passes):
    for cluster in (installed[0], installed[-1]):
        name = cluster["metadata"]["name"]
        own = {"ray.io/cluster": name}
        head = own | {"ray.io/node-type": "head", "app.kubernetes.io/name": "kuberay"}
        assert passes("v1/Secret", name, own)
        # Kubernetes copies a Service's labels to its endpoints.
        for kind in ("v1/Service", "v1/Endpoints", SLICE):
            assert passes(kind, f"{name}-head-svc", head)
        template = cluster["spec"]["headGroupSpec"]["template"]
        assert passes("v1/Pod", f"{name}-head", template["metadata"]["labels"] | head)


def test_what_kuberay_makes_for_others_is_sent(installed, passes, module_kube):
    name = installed[0]["metadata"]["name"]
    for other in ("training", f"x{name}", f"{name}-ray-0", name.removesuffix("0") + "x"):
        assert not passes("v1/Secret", other, {"ray.io/cluster": other})
    assert not passes("v1/Secret", name)
    assert not passes("v1/ConfigMap", name, {"ray.io/cluster": name})
    elsewhere = f"{module_kube.namespace}-other"
    assert not passes("v1/Secret", name, {"ray.io/cluster": name}, elsewhere)


@pytest.mark.parametrize(
    ("kind", "name", "other_kind"),
    [
        ("v1/Secret", "9lives-webhook-tls", "v1/ConfigMap"),
        ("v1/ConfigMap", "kube-root-ca.crt", "v1/Secret"),
    ],
)
def test_the_certificates_that_a_pod_mounts_are_not_sent(
    passes, module_kube, kind, name, other_kind
):
    assert passes(kind, name)
    assert not passes(other_kind, name)
    assert not passes(kind, name, namespace=f"{module_kube.namespace}-other")
