"""Operators as jobs on a running Ray cluster, whose Python has Ray but not Rayconcile."""

import importlib.metadata
import json
import os
import platform
import secrets
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import rayconcile
from rayconcile.testing import RayCluster, wait_for
from rayconcile.testing.process import Process
from rayconcile.testing.ray_cluster import inherited_environment

LEASE = "coordination.k8s.io/v1/Lease"
BIN = Path(sys.executable).parent
# What installing Rayconcile on the nodes would give a job.
INSTALLED = {
    "PYTHONPATH": str(Path(rayconcile.__file__).parents[1]),
    "PATH": f"{BIN}{os.pathsep}{os.defpath}",
}
FILES = {
    "operator.py": """
import asyncio

from rayconcile import Operator
from wording.greeting import greet

operator = Operator("greeter")

@operator.controller("v1/ConfigMap", label_selector="greet")
async def greeter(obj, ctx):
    name = obj["metadata"]["name"]
    def answer(suffix):
        head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name + suffix}}
        return ctx.apply({**head, "data": {"text": greet(name)}})
    await answer("-begun")
    while name == "slow" and not await ctx.get("v1/ConfigMap", "go-on"):
        await asyncio.sleep(0.2)
    await answer("-done")
""",
    "wording/__init__.py": "",
    "wording/greeting.py": """
from pathlib import Path

def greet(name):
    from wording.late import MARK
    return Path(__file__).with_name("salute.txt").read_text() + name + MARK
""",
    "wording/late.py": "MARK = '!'",
    "wording/salute.txt": "hello ",
}


@pytest.fixture(scope="module")
def cluster(control_plane, tmp_path_factory):
    bare = tmp_path_factory.mktemp("bare")
    venv.create(bare, symlinks=True)
    own = Path(sysconfig.get_path("purelib", vars={"base": str(bare)}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "rayconcile" not in entry.name:
            (own / entry.name).symlink_to(entry)
    python = str(bare / "bin/python")
    assert subprocess.run([python, "-Ic", "import rayconcile"], capture_output=True).returncode
    # The nodes have credentials of their own, and the submitter has none. Ray turns an empty
    # PYTHONPATH into an entry for the current folder, which an operator.py must survive.
    env = {"KUBECONFIG": str(control_plane.kubeconfig), "PYTHONPATH": "", "PIP_NO_INDEX": "1"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", python)
        started = RayCluster(dashboard=True, env=env).start()
    with started:
        yield started


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "project" / "greeter"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def client_environment(cluster):
    address = {"RAY_API_SERVER_ADDRESS": cluster.dashboard_url, "KUBECONFIG": os.devnull}
    return {**inherited_environment(), **cluster.env, **address, "HOME": str(cluster.folder)}


def call(cluster, program, *arguments, **env):
    command = [BIN / program, *map(str, arguments)]
    variables = client_environment(cluster) | env
    return subprocess.run(command, capture_output=True, text=True, env=variables, cwd="/")


def ray_job(cluster, *arguments):
    result = call(cluster, "ray", "job", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def ask(kube, name, message=""):
    """Returns the operator's first answer."""
    metadata = {"name": name, "labels": {"greet": "yes"}}
    kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
    return wait_for(lambda: kube.get("v1/ConfigMap", f"{name}-begun"), 180, message)["data"]["text"]


def holder(kube):
    return kube.get(LEASE, "greeter")["spec"]["holderIdentity"]


def test_a_submitted_operator_reconciles_then_drains_and_releases_the_lease(
    cluster, kube, namespace, folder, tmp_path
):
    with zipfile.ZipFile(folder / "marks-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("marks.py", "MARK = '?'")
        wheel.writestr(
            "marks-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: marks\nVersion: 1"
        )
        wheel.writestr("marks-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("marks-1.dist-info/RECORD", "")
    (folder / "requirements.txt").write_text("rayconcile\n./marks-1-py3-none-any.whl\n")
    (folder / "wording/late.py").write_text("from marks import MARK")
    (folder / "admin.yaml").write_text("clusters: []\nusers: []\n")
    command = [
        BIN / "rayconcile",
        "submit",
        "operator.py",
        "--namespace",
        namespace,
        "--http-port=0",
    ]
    env = client_environment(cluster) | {"RAYCONCILE_DRAIN_TIMEOUT": "120"}
    client = Process("submit", command, tmp_path / "log", env, folder)
    try:
        client.wait_until(lambda: "leading, in term" in client.output(), 180)
        assert ask(kube, "ada", message=client.output) == "hello ada?"
        [unpacked] = cluster.folder.glob("session_latest/runtime_resources/*/*/operator-files")
        assert (unpacked / "operator.py").exists() and not (unpacked / "admin.yaml").exists()

        ask(kube, "slow")
        stopper = subprocess.Popen([BIN / "rayconcile", "submit", "--stop", "greeter"], env=env)
        client.wait_until(lambda: "draining" in client.output(), 60)
        # Unless told otherwise, Ray kills a job three seconds after it asks it to stop.
        with pytest.raises(subprocess.TimeoutExpired):
            stopper.wait(4)
        assert holder(kube)
        kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "go-on"}})
        assert stopper.wait(60) == 0
        assert kube.get("v1/ConfigMap", "slow-done")
        assert holder(kube) == ""
        assert client.popen.wait(60) == 0
        assert client.output().count("leading, in term") == 1
    finally:
        client.kill()


def test_a_job_that_fails_shows_why_and_fails_the_command(cluster, folder):
    broken = "KUBECONFIG=" + str(folder / "absent")
    result = call(cluster, "rayconcile", "submit", folder, "--no-install", "--env", broken)
    assert result.returncode == 1
    assert "no kubeconfig at" in result.stdout and "exited with code 1" in result.stderr


@pytest.mark.parametrize("first_line", ["", "import ray"])
def test_naming_the_token_is_enough(cluster, folder, first_line):
    (folder / "operator.py").write_text(first_line + FILES["operator.py"])
    env = client_environment(cluster)
    del env["RAY_AUTH_MODE"]
    broken = "KUBECONFIG=" + str(folder / "absent")
    command = [BIN / "rayconcile", "submit", folder, "--no-install", "--env", broken]
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert "Submitted greeter-" in result.stderr


def test_a_client_with_the_wrong_token_is_refused(cluster, folder, tmp_path):
    (tmp_path / "token").write_text(secrets.token_hex(32))
    wrong = {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "token")}
    result = call(cluster, "rayconcile", "submit", folder, **wrong)
    assert result.returncode == 1
    assert "refused this machine's token" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("bound", "named"),
    [
        ("OLDEST_RAY", f"Ray {importlib.metadata.version('ray')}"),
        ("OLDEST_PYTHON", f"Python {platform.python_version()}"),
    ],
    ids=["ray", "python"],
)
def test_an_unsupported_cluster_is_refused_before_anything_is_sent(cluster, folder, bound, named):
    # The cluster is real, so it is the client that asks for more.
    client = (
        f"from rayconcile.backends.ray import versions; versions.{bound} = (9, 0)\n"
        "from rayconcile.cli.main import main; main()"
    )
    log = cluster.folder / "session_latest/logs/dashboard_JobHead.log"
    uploads = log.read_text().count("Uploading package")
    result = call(cluster, "python", "-c", client, "submit", folder, "--no-install")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert f"{cluster.dashboard_url} runs {named}, but" in line and "9.0" in line
    assert log.read_text().count("Uploading package") == uploads


def test_rays_own_commands_submit_and_stop_an_operator(cluster, kube, namespace, folder):
    options = ["--submission-id", "plain", "--no-wait", "--working-dir", folder.parent]
    options += ["--runtime-env-json", json.dumps({"env_vars": INSTALLED})]
    run = ["rayconcile", "run", "greeter/operator.py", "--namespace", namespace, "--http-port=0"]
    ray_job(cluster, "submit", *options, "--", *run)
    assert ask(kube, "bob", message=lambda: ray_job(cluster, "logs", "plain")) == "hello bob!"
    assert holder(kube)
    ray_job(cluster, "stop", "plain")
    assert holder(kube) == ""
