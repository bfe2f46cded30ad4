"""Real Helm and kustomize make of a package what `manifests` itself writes for that namespace."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from rayconcile.cli.main import main
from rayconcile.deploy.installation import ANY_NAMESPACE

ROOT = Path(__file__).parents[2]
BACKUPS = ROOT / "examples/backups"
AWKWARD = 'it\'s $(HOME) $$ {{ .Values }} }} "x"\n1e6'
EVERYTHING = ["--runtime=local", "--monitoring"]
CASES = {
    "local": [BACKUPS, *EVERYTHING, f"--env=PLAIN={AWKWARD}", "--secret-env=A=db/key"],
    "ray": [
        *(BACKUPS, "--replicas=3", "--max-workers=5", "--read-only-root", f"--env=A={AWKWARD}"),
        *("--node-selector=os=linux", "--worker-node-selector=pool=gpu", "--toleration=gpu"),
        *("--env=RAY_worker_niceness=1", "--mount-secret=db=/etc/$$db"),
    ],
    "config": [ROOT / "examples/website", "--config", ROOT / "configs/website-in-cluster.yaml"],
    "listed": [BACKUPS, "--runtime=local", "--namespace=shop", "--namespace=ops-01"],
}


def manifests(*arguments, **env):
    words = ["manifests", "--image=backups:1", *map(str, arguments)]
    return CliRunner().invoke(main, words, env={"RAYCONCILE_FENCE": "server", **env})


def written(*arguments, **env):
    result = manifests(*arguments, **env)
    assert result.exit_code == 0, result.output
    return result.stdout


def parsed(text):
    found = [obj for obj in YAML(typ="safe").load_all(text) if obj]
    return [one for obj in found for one in (obj["items"] if obj["kind"] == "List" else [obj])]


@pytest.fixture
def helm(tools, tmp_path):
    def rendered(*flags):
        command = [tools / "helm", "template", "release", tmp_path / "out", *flags]
        return subprocess.run(command, capture_output=True, text=True, env={"HOME": tmp_path})

    return rendered


@pytest.fixture
def render(tools, helm, tmp_path):
    def rendered(tool, namespace):
        overlay = {"resources": ["out"], "namespace": namespace}
        (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
        command = [tools / "kustomize", "build", tmp_path]
        if tool == "helm":
            done = helm("--namespace", namespace)
        else:
            done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert ANY_NAMESPACE not in done.stdout
        return parsed(done.stdout)

    return rendered


def comparable(value):
    if isinstance(value, list):
        items = [comparable(inner) for inner in value]
        is_env = items and all(
            isinstance(i, dict) and {"value", "valueFrom"} & set(i) for i in items
        )
        return sorted(items, key=lambda item: item.get("name", "")) if is_env else items
    if isinstance(value, dict):
        pairs = ((key, comparable(inner)) for key, inner in value.items())
        return {key: inner for key, inner in pairs if inner not in ("", [], {})}
    return value


def by_name(objects):
    """Without what a package adds for its uninstall, and what the server ignores."""
    found = {}
    for obj in objects:
        kind, metadata = obj["kind"], obj["metadata"]
        metadata.get("labels", {}).pop("rayconcile.io/operator", None)
        if metadata["name"].endswith(".rollback.rayconcile.io"):
            continue
        for annotation in ("helm.sh/resource-policy", "rayconcile.io/helm-revision"):
            metadata.get("annotations", {}).pop(annotation, None)
        if kind.startswith("ValidatingAdmissionPolicy"):
            metadata.pop("namespace", None)
        if metadata["name"].endswith("-dashboard"):
            obj["data"] = list(obj["data"].values())
        key = kind, metadata.get("namespace"), metadata["name"]
        assert key not in found
        found[key] = comparable(obj)
    return found


@pytest.mark.parametrize("tool", ["helm", "kustomize"])
@pytest.mark.parametrize(("case", "namespace"), [("local", "123"), ("ray", "on"), ("local", "a-1")])
def test_a_package_becomes_the_plain_manifests(tool, case, namespace, render, tmp_path):
    written(*CASES[case], "--format", tool, "--output", tmp_path / "out")
    plain = parsed(written(*CASES[case], "--install-namespace", namespace))
    assert by_name(render(tool, namespace)) == by_name(plain)


@pytest.mark.parametrize("tool", ["helm", "kustomize"])
@pytest.mark.parametrize("case", ["listed", "config"])
def test_roles_for_other_namespaces_stay_there(tool, case, render, tmp_path):
    def grants(objects):
        found = by_name(objects)
        return {
            (namespace, json.dumps([binding["subjects"], rule, verb], sort_keys=True))
            for (kind, namespace, _), binding in found.items()
            if kind.endswith("RoleBinding")
            for whole in found[kind.removesuffix("Binding"), namespace, binding["roleRef"]["name"]][
                "rules"
            ]
            for rule in [whole | {"verbs": None}]
            for verb in whole["verbs"]
        }

    env = {"RAYCONCILE_LEASE_NAMESPACE": "leases"} if case == "config" else {}
    written(*CASES[case], "--format", tool, "--output", tmp_path / "out", **env)
    for namespace in ("elsewhere", "ops-01"):
        plain = parsed(written(*CASES[case], "--install-namespace", namespace, **env))
        assert grants(render(tool, namespace)) == grants(plain)


def test_an_installation_keeps_the_names_that_the_last_release_gave_it(
    render, release_source, tmp_path
):
    words = [BACKUPS, "--runtime=local"]
    env = os.environ | {"PYTHONPATH": str(release_source("fa95723")), "RAYCONCILE_FENCE": "server"}
    command = [sys.executable, "-m", "rayconcile", "manifests", *words, "--install-namespace=ops"]
    released = by_name(parsed(subprocess.check_output(command, env=env, text=True)))
    assert "runAsUser" in str(released)
    written(*words, "--format=helm", "--output", tmp_path / "out")
    assert by_name(render("helm", "ops")).keys() == released.keys()


def test_values_set_the_image_replicas_resources_environment_and_scheduling(helm, tmp_path):
    written(BACKUPS, "--env=OLD=1", "--format=helm", "--output", tmp_path / "out")
    values = {
        "image": "backups:2",
        "replicas": 3,
        "crds": False,
        "resources": {"limits": {"memory": "8Gi"}},
        "env": {"OLD": None, "SIZE": "10000000", "ON": "true", "RAYCONCILE_LOG_LEVEL": "debug"},
        "nodeSelector": {"os": "linux"},
        "tolerations": [{"operator": "Exists"}],
        "workers": {"replicas": 4, "nodeSelector": {"pool": "gpu"}},
    }
    (tmp_path / "mine.yaml").write_text(json.dumps(values))
    found = by_name(parsed(helm("--values", tmp_path / "mine.yaml").stdout))
    assert "CustomResourceDefinition" not in {kind for kind, *_ in found}
    assert found["PodDisruptionBudget", "default", "backups-ray"]["spec"]["minAvailable"] == 2
    cluster = found["RayCluster", "default", "backups-ray-2"]["spec"]
    [group] = cluster["workerGroupSpecs"]
    head, worker = cluster["headGroupSpec"]["template"]["spec"], group["template"]["spec"]
    assert (group["replicas"], group["maxReplicas"]) == (4, 4)
    assert head["containers"][0]["resources"]["limits"] == {"memory": "8Gi"}
    assert head["nodeSelector"] == {"os": "linux"}
    assert worker["nodeSelector"] == {"os": "linux", "pool": "gpu"}
    for pod in (head, worker):
        [container] = pod["containers"]
        env = {variable["name"]: variable["value"] for variable in container["env"]}
        assert (env["SIZE"], env["ON"], env["RAYCONCILE_LOG_LEVEL"]) == (
            "10000000",
            "true",
            "debug",
        )
        assert "OLD" not in env and container["image"] == "backups:2"
        assert pod["tolerations"] == values["tolerations"]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("replicaCount=3", "replicaCount"),
        ("image.tag=2", "image"),
        ("replicas=2", "replicas"),
        ("env.MODE=755", "env.MODE is not text"),
        ("env.RAYCONCILE_SHARDS=4", "env.RAYCONCILE_SHARDS is a setting"),
    ],
)
def test_helm_refuses_a_value_that_would_do_nothing_or_harm(value, cause, helm, tmp_path):
    alone = {"RAYCONCILE_FENCE": "client", "RAYCONCILE_LEADER_ELECTION": "none"}
    written(BACKUPS, "--runtime=local", "--format=helm", "--output", tmp_path / "out", **alone)
    assert helm().returncode == 0
    assert cause in helm("--set", value).stderr


def test_workers_cannot_start_above_their_maximum(helm, tmp_path):
    written(BACKUPS, "--max-workers=4", "--format=helm", "--output", tmp_path / "out")
    assert "maxReplicas is below" in helm("--set", "workers.replicas=6").stderr


def test_two_fenced_operators_share_a_build_but_not_a_folder(render, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/kustomization.yaml").write_text("resources: [backups, website]")
    for name in ("backups", "website"):
        words = [ROOT / "examples" / name, "--runtime=local", "--format=kustomize", "--output"]
        written(*words, tmp_path / "out" / name)
    names = {obj["metadata"]["name"] for obj in render("kustomize", "ops")}
    assert {"backups.ops.fence.rayconcile.io", "websites.ops.fence.rayconcile.io"} < names
    assert (
        "holds the kustomization of backups" in manifests(*words, tmp_path / "out/backups").output
    )


def test_writing_again_keeps_what_is_the_users_and_removes_what_is_stale(tmp_path):
    words = [BACKUPS, "--format=helm", "--output", tmp_path]
    written(*words)
    (tmp_path / "Chart.yaml").write_text("version: 2.0.0")
    (tmp_path / "templates/mine.yaml").write_text("mine")
    values = tmp_path / "values.yaml"
    values.write_bytes(values.read_bytes().replace(b"\n", b"\r\n"))
    written(*words, "--runtime=local")
    assert (tmp_path / "Chart.yaml").read_text() == "version: 2.0.0"
    assert (tmp_path / "templates/mine.yaml").exists()
    assert not (tmp_path / "templates/4-kuberay.yaml").exists()

    values.write_text(edited := values.read_text().replace("replicas: 2", "replicas: 3"))
    assert "values.yaml was edited" in manifests(*words).output
    assert values.read_text() == edited and (tmp_path / "templates/5-deployment.yaml").exists()


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (["--format=helm"], {}, "name their folder with --output"),
        (["--format=helm", "--output=x", "--install-namespace=a"], {}, "pass --namespace to helm"),
        (["--format=helm", "--output=x", "--only=crds"], {}, "--only would remove the rest"),
        (["--max-workers=1"], {}, "--max-workers is below --workers"),
        ([], {"RAYCONCILE_WEBHOOK_URL": "https://127.0.0.1:9443"}, "unset RAYCONCILE_WEBHOOK_URL"),
        ([], {"RAYCONCILE_WEBHOOK_URL": "https://[::1]"}, "unset RAYCONCILE_WEBHOOK_URL"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, env, cause):
    result = manifests(BACKUPS, *flags, **env)
    assert result.exit_code == 1 and cause in result.stderr and not result.stdout


def test_rays_autoscaler_reads_the_cluster_as_it_is_meant():
    from ray.autoscaler._private.kuberay import autoscaling_config

    flags = ["--only=kuberay", "--workers=0", "--max-workers=6", "--recreate-pods"]
    cluster = parsed(written(BACKUPS, *flags))[-1]
    assert cluster["spec"]["enableInTreeAutoscaling"]
    assert cluster["spec"]["upgradeStrategy"] == {"type": "Recreate"}
    read = autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)
    head, workers = (read["available_node_types"][name] for name in ("headgroup", "workers"))
    assert (workers["min_workers"], workers["max_workers"]) == (0, 6)
    assert (head["resources"]["CPU"], workers["resources"]["CPU"]) == (0, 2)
