"""What is written for an operator, and what is granted to it, with no cluster at hand."""

import importlib.metadata
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from rayconcile import Operator, Resource, Watch
from rayconcile.api.operator import plan_of
from rayconcile.cli.main import main
from rayconcile.deploy.crd import crds_of
from rayconcile.deploy.manifests import as_yaml
from rayconcile.deploy.rbac import Identity, needs, rbac_manifests

ROOT = Path(__file__).parents[2]
WEBSITE = ROOT / "examples/website"
REGENERATE = (
    "manifests examples/website --config configs/website-in-cluster.yaml "
    "--install-namespace websites --image websites:dev --output"
)


class Zoo(Resource, group="rbac.example.com", version="v1"):
    spec: dict


class Ox(Resource, group="rbac.example.com", version="v1", plural="oxen", scope="Cluster"):
    spec: dict


class Certificate(Resource, group="others.example.com", version="v1"):
    spec: dict


def operator_for(kind, settings=None, **declared):
    operator = Operator("zoos", **settings or {})
    return operator, operator.controller(kind, name="main", **declared)(lambda obj, ctx: None)


def verbs(operator, resource):
    return {need.verb for need in needs(plan_of(operator), "home") if need.resource == resource}


def run(*arguments, **env):
    return CliRunner().invoke(main, ["manifests", *map(str, arguments)], env=env)


def objects(result):
    assert result.exit_code == 0, result.output
    return list(YAML(typ="safe").load_all(result.stdout))


def test_a_primary_is_writable_only_for_a_finalizer():
    operator, controller = operator_for(Zoo)
    assert verbs(operator, "zoos") == {"get", "list", "watch"}
    assert verbs(operator, "zoos/status") == {"patch"}
    controller.finalizer(lambda obj, ctx: None)
    assert verbs(operator, "zoos") == {"get", "list", "watch", "patch"}


def test_allow_adds_only_its_verbs_in_its_namespace():
    operator, _ = operator_for("v1/ConfigMap", {"namespace": "zoo"})
    operator.allow("v1/Secret", "get", namespace="vault")
    operator.allow("v1/Pod", "delete")
    granted = set(map(str, needs(plan_of(operator), "zoo")))
    assert {text for text in granted if "secrets" in text or "pods" in text} == {
        "get secrets in namespace vault",
        "delete pods in namespace zoo",
    }


def test_a_namespaced_operator_has_no_cluster_role():
    operator, _ = operator_for(Zoo, {"namespace": "zoo"}, owns=["apps/v1/Deployment"])
    kinds = [obj["kind"] for obj in rbac_manifests(plan_of(operator), "zoo")]
    assert kinds == ["ServiceAccount", "Role", "RoleBinding"]


def test_a_cluster_scoped_primary_records_events_in_default():
    operator, _ = operator_for(Ox, {"namespace": "zoo"})
    granted = set(map(str, needs(plan_of(operator), "zoo")))
    assert {
        "create events in namespace default",
        "list oxen.rbac.example.com across the cluster",
    } <= granted


def test_only_an_elected_operator_gets_a_lease():
    assert verbs(operator_for(Zoo, {"leader_election": "none"})[0], "leases") == set()


def test_a_person_under_the_fence_impersonates_only_themselves():
    plan = plan_of(operator_for(Zoo, {"fence": "server"})[0])
    wanted = needs(plan, "zoo", Identity("ada", "keepers"))
    assert {(need.resource, need.name) for need in wanted if need.verb == "impersonate"} == {
        ("users", "ada"),
        ("groups", "keepers"),
        ("userextras/rayconcile.io/term", None),
    }


def test_crds_cover_owned_models_but_not_other_groups():
    operator, _ = operator_for(Zoo, owns=[Ox], watches=[Watch(Certificate)])
    names = [crd["metadata"]["name"] for crd in crds_of(plan_of(operator))]
    assert names == ["zoos.rbac.example.com", "oxen.rbac.example.com"]


def test_strings_stay_strings_for_a_yaml_1_1_reader():
    values = {"on": ["no", "Y", "1:30", "0o7", "1_000", "1e3", "null", "", "a\nb \n"]}
    assert YAML(typ="safe", pure=True).load("%YAML 1.1\n" + as_yaml([values])) == values


def test_the_website_manifests_are_current(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    arguments = [*REGENERATE.split()[1:], tmp_path]
    assert run(*arguments, RAYCONCILE_FENCE="server").exit_code == 0

    def files(folder):
        return {path.name: path.read_text() for path in folder.iterdir()}

    # Manifests name the Ray that is installed, and those in the repository the pinned one.
    [pinned] = re.findall(r"(?m)^ray==(.+)", (ROOT / "constraints.txt").read_text())
    ours, theirs = (f'rayVersion: "{one}"' for one in (pinned, importlib.metadata.version("ray")))
    stored = files(ROOT / "cluster/website")
    remedy = f"run: RAYCONCILE_FENCE=server rayconcile {REGENERATE} cluster/website"
    assert ours in stored["4-kuberay.yaml"], remedy
    expected = {name: text.replace(ours, theirs) for name, text in stored.items()}
    assert expected == files(tmp_path), remedy


def test_the_fence_is_written_only_while_it_is_set(tmp_path):
    run(WEBSITE, "--output", tmp_path, RAYCONCILE_FENCE="server")
    assert (tmp_path / "3-fence.yaml").exists()
    run(WEBSITE, "--output", tmp_path)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["1-crds.yaml", "2-rbac.yaml", "4-kuberay.yaml"]


def test_a_file_of_the_users_is_not_overwritten(tmp_path):
    (tmp_path / "2-rbac.yaml").write_text("mine")
    assert "move it away" in run(WEBSITE, "--output", tmp_path).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def by_kind(*arguments, **env):
    return {obj["kind"]: obj for obj in objects(run(WEBSITE, *arguments, **env))}


def templates(*arguments, **env):
    """Of a Deployment's pod, a Ray head and a Ray worker."""
    local = by_kind("--only=deployment", *arguments, **env)["Deployment"]["spec"]
    cluster = by_kind("--only=kuberay", *arguments, **env)["RayCluster"]["spec"]
    return [
        of["template"] for of in (local, cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
    ]


def container(template):
    return template["spec"]["containers"][0]


def variables(template):
    return {one["name"]: one.get("value") for one in container(template)["env"]}


def selected(selector, pods):
    return [selector.items() <= pod["metadata"]["labels"].items() for pod in pods]


def test_pods_run_with_the_settings_that_the_roles_were_made_for():
    arguments = ["--namespace", "shop", "--install-namespace", "ops", "--image", "i:1"]
    result = run(WEBSITE, *arguments)
    clusters = [obj for obj in objects(result) if obj["kind"] == "RayCluster"]
    assert [cluster["metadata"]["namespace"] for cluster in clusters] == ["ops", "ops"]
    assert result.stderr == ""
    for given in map(variables, templates(*arguments)[:2]):
        assert given["RAYCONCILE_NAMESPACE"] == given["RAYCONCILE_LEASE_NAMESPACE"] == "shop"


def test_the_network_policy_opens_no_port_of_rays_to_other_pods():
    policy = by_kind()["NetworkPolicy"]["spec"]
    own = policy["podSelector"]
    assert selected(own["matchLabels"], templates()) == [False, True, True]
    for_metrics = {"ports": [{"protocol": "TCP", "port": "operator"}]}
    assert policy["ingress"] == [{"from": [{"podSelector": own}]}, for_metrics]


def test_a_host_of_loopback_is_kept_and_then_nothing_is_opened():
    made = by_kind(RAYCONCILE_HTTP_HOST="127.0.0.1")
    assert "Service" not in made and len(made["NetworkPolicy"]["spec"]["ingress"]) == 1


def test_one_service_covers_both_runtimes_and_each_has_its_own_budget():
    pods, local, ray = templates(), by_kind("--runtime=local"), by_kind()
    assert local["Service"] == ray["Service"]
    assert selected(ray["Service"]["spec"]["selector"], pods) == [True, True, False]
    budgets = [made["PodDisruptionBudget"]["spec"]["selector"] for made in (local, ray)]
    assert [selected(budget["matchLabels"], pods) for budget in budgets] == [
        [True, False, False],
        [False, True, False],
    ]


def test_every_pod_is_given_time_to_drain():
    pods = templates(RAYCONCILE_DRAIN_TIMEOUT="120")
    assert [pod["spec"]["terminationGracePeriodSeconds"] for pod in pods] == [170] * 3
    assert 120 + 5 < int(variables(pods[2])["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) < 170


def test_an_update_never_runs_two_replicas_that_have_no_lease():
    elected = by_kind("--runtime=local")["Deployment"]["spec"]
    assert elected["strategy"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}
    alone = by_kind("--runtime=local", RAYCONCILE_LEADER_ELECTION="none")["Deployment"]["spec"]
    assert (alone["replicas"], alone["strategy"]) == (1, {"type": "Recreate"})


def test_an_edit_of_a_mounted_config_file_changes_the_pods(tmp_path):
    def written(level):
        (tmp_path / "config.yaml").write_text(f"settings: {{logLevel: {level}}}")
        return templates("--config", tmp_path / "config.yaml")[0]

    assert written("info") == written("info") != written("debug")


def test_a_default_size_gives_way_to_the_flags():
    flags = ["--request=memory=8Gi", "--limit=cpu=10m", "--worker-limit=nvidia.com/gpu=2"]
    local, head, worker = (container(pod)["resources"] for pod in templates(*flags))
    asked = {"cpu": "10m", "memory": "8Gi"}
    assert local == head == {"requests": asked, "limits": asked}
    assert worker["limits"] == {"cpu": "2", "memory": "2048Mi", "nvidia.com/gpu": "2"}


def test_workers_can_be_placed_apart_from_the_head():
    flags = ["--node-selector=pool=system", "--node-selector=zone=a", "--toleration=gpu:NoSchedule"]
    specs = [pod["spec"] for pod in templates(*flags, "--worker-node-selector=pool=gpu")]
    assert [spec["nodeSelector"] for spec in specs] == [
        {"pool": pool, "zone": "a"} for pool in ("system", "system", "gpu")
    ]
    tolerated = [{"key": "gpu", "operator": "Exists", "effect": "NoSchedule"}]
    assert all(spec["tolerations"] == tolerated for spec in specs)


def test_both_kinds_of_pod_serve_webhooks(tmp_path):
    validator = (
        "from rayconcile import Operator\n"
        "operator = Operator('checks', leader_election='none', webhook_cert_dir='/etc/tls')\n"
        "@operator.validator('v1/ConfigMap')\n"
        "def check(obj, request): pass\n"
    )
    controller = "operator.controller('v1/ConfigMap')(lambda obj, ctx: None)\n"
    for name, text in (("alone.py", validator), ("both.py", validator + controller)):
        (tmp_path / name).write_text(text)
    local, ray = (
        {obj["kind"]: obj["spec"] for obj in objects(run(tmp_path / name)) if "spec" in obj}
        for name in ("alone.py", "both.py")
    )
    assert local["Deployment"]["replicas"] == 2
    assert {"protocol": "TCP", "port": "webhooks"} in ray["NetworkPolicy"]["ingress"][1]["ports"]
    for pod in (local["Deployment"]["template"], ray["RayCluster"]["headGroupSpec"]["template"]):
        assert selected(local["Service"]["selector"], [pod]) == [True]
        [port] = local["Service"]["ports"]
        assert {"name": "webhooks", "containerPort": port["targetPort"]} in container(pod)["ports"]
        assert container(pod)["readinessProbe"]["httpGet"]["port"] == port["targetPort"]
        assert variables(pod)["RAYCONCILE_WEBHOOK_HOST"] == "::"
        assert pod["spec"]["volumes"][0]["secret"] == {"secretName": "checks-webhook-tls"}
    assert "pass --runtime local" in run(tmp_path / "alone.py", "--only=kuberay").stderr
    assert "cannot reach a pod" in run(tmp_path / "both.py", RAYCONCILE_WEBHOOK_HOST="::1").stderr


def test_a_local_operator_gets_a_deployment_unless_ray_is_asked_for():
    made = by_kind(RAYCONCILE_RUNTIME="local")
    assert "Deployment" in made and "RayCluster" not in made
    pods = templates(RAYCONCILE_RUNTIME="local")[:2]
    assert [variables(pod)["RAYCONCILE_RUNTIME"] for pod in pods] == ["local", "ray"]


def test_several_namespaces_reach_the_pods():
    given = variables(templates("--namespace=shop", "--namespace=bank")[0])
    assert given["RAYCONCILE_NAMESPACES"] == "shop,bank"


def test_a_change_of_runtime_replaces_the_file_of_the_pods(tmp_path):
    run(WEBSITE, "--output", tmp_path)
    run(WEBSITE, "--output", tmp_path, "--runtime=local")
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["1-crds.yaml", "2-rbac.yaml", "5-deployment.yaml"]


def test_the_keeper_comes_with_the_fence_unless_it_is_skipped():
    def names(*arguments):
        written = objects(run(WEBSITE, "--only=fence", *arguments, RAYCONCILE_FENCE="server"))
        return {obj["metadata"]["name"] for obj in written}

    assert names() - names("--skip=keeper") == {"keeper.rayconcile.io"}


@pytest.mark.parametrize(
    "flag",
    [
        *("--env=NAME", "--env=1A=b", "--secret-env=A=database", "--env-from-secret=Upper"),
        *("--mount-secret=database=relative", "--mount-secret=database=/", "--request=cpus=1"),
        *("--limit=memory=1GB", "--node-selector=a b=c", "--toleration=gpu:Never"),
    ],
)
def test_a_malformed_flag_is_shown_with_an_example(flag):
    result = run(WEBSITE, flag)
    assert result.exit_code == 2
    assert repr(flag.partition("=")[2]) in result.stderr and "write it as in" in result.stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--only=deployment", "resources="),
        ("--workers=0", "pass --workers 1"),
        ("--worker-limit=cpu=2", "raise --worker-limit cpu"),
    ],
)
def test_pods_that_a_run_would_never_fit_are_refused(flag, message, tmp_path):
    (tmp_path / "operator.py").write_text(
        "from rayconcile import Operator\n"
        "operator = Operator('large')\n"
        "operator.controller('v1/ConfigMap', resources={'cpu': 4})(lambda obj, ctx: None)\n"
    )
    result = run(tmp_path, flag)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["--replicas", 2], {"RAYCONCILE_LEADER_ELECTION": "none"}, "would all write at once"),
        ([], {"RAYCONCILE_HTTP_PORT": "0"}, "a probe must know the port"),
        ([], {"RAYCONCILE_HTTP_PORT": "6379"}, "which Ray uses"),
        (["--only=deployment", "--runtime=ray"], {}, "one at a time"),
        (["--request=cpu=2", "--limit=cpu=500m"], {}, "above its limit"),
        (["--env=RAYCONCILE_FENCE=server"], {}, "in the environment of this command"),
        (["--mount-secret=database=/app/"], {}, "would hide"),
        (["--install-namespace", "A_b"], {}, "lower-case letters"),
        (["--image", " "], {}, "--image is ' '"),
        (["--only", "rbac", "--skip", "rbac"], {}, "nothing to write"),
    ],
)
def test_an_installation_that_could_not_work_is_refused(arguments, env, message):
    result = run(WEBSITE, *arguments, **env)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
