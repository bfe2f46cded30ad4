"""From a clean environment to a pod. It needs a package index, so scripts/test-shipping runs it."""

import json
import os
import re
import runpy
import shutil
import signal
import ssl
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from ruamel.yaml import YAML

from rayconcile.testing import ControlPlane, wait_for
from rayconcile.testing.binaries import cache_folder
from rayconcile.testing.process import Process, free_port

containers = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("containers.py"))))
ROOT = containers.ROOT
MOST_MEGABYTES = 200


def shell(script, folder, **env):
    """With no trace of the checkout's environment."""
    outer = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "VIRTUAL_ENV"))}
    path = os.pathsep.join((f"{sys.base_prefix}/bin", "/usr/sbin", os.defpath))
    command = ["bash", "-eo", "pipefail", "-c", script]
    done = subprocess.run(
        command, cwd=folder, env=outer | {"PATH": path} | env, capture_output=True, text=True
    )
    assert done.returncode == 0, f"$ {script}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


@pytest.fixture(scope="module")
def control_plane(network):
    with ControlPlane(bind_address=network.address) as plane:
        yield plane


@pytest.fixture(scope="module", params=["wheel", "git"])
def project(request, tmp_path_factory):
    """Made by a Rayconcile that is then gone, and moved, as a colleague's clone would be."""
    home = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":
        shell(f"{sys.executable} -m build --wheel --outdir {home}/source", ROOT)
        [source] = (home / "source").iterdir()
    else:
        shell(f"git clone --quiet {ROOT} source", home)
        source = f"git+file://{home}/source"
    shell(f"python3 -m venv tool && tool/bin/pip install {source}", home)
    shell("tool/bin/python -c 'import ray' && tool/bin/rayconcile init web-01", home)
    assert str(source) in (home / "web-01/README.md").read_text()
    shell("rm -rf tool source && mv web-01 'my project'", home)
    folder = home / "my project"
    assert "2 passed" in shell(blocks(folder)[0], folder)
    return folder


def blocks(project):
    return re.findall(r"```sh\n(.*?)```", (project / "README.md").read_text(), re.S)


def test_the_readme_runs_the_operator_and_installs_its_chart(project, tools, tmp_path):
    _, run, use, _, ship = blocks(project)
    activate = ". .venv/bin/activate"
    env = {"PATH": os.defpath, "HOME": str(Path.home()), "RAYCONCILE_HTTP_PORT": str(free_port())}
    command = ["bash", "-c", f"{activate}; exec {run}"]
    operator = Process("sandbox", command, tmp_path / "log", env, project)
    try:
        operator.wait_until(lambda: "leading, in term" in operator.output(), 180)
        terminal = f"{activate}; {re.search('^export .*', operator.output(), re.M)[0]}\n"
        assert shell(terminal + use, project).endswith("Hello")
        # The sandbox has installed the CRD itself.
        ship = f"PATH=$PATH:{tools}\n{ship.strip()} --set crds=false"
        assert "STATUS: deployed" in shell(terminal + ship, project)
        operator.popen.send_signal(signal.SIGINT)
        assert operator.popen.wait(60) == 0
    finally:
        operator.kill()


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    options = f"--root {store}/root --runroot {store}/run --storage-driver vfs"

    def run(words, folder=store):
        return shell(f"buildah {options} {words}", folder, BUILDAH_ISOLATION="chroot").strip()

    yield run
    shutil.rmtree(store)


@pytest.fixture(scope="module")
def stand_in(buildah):
    """Debian with `python` and pip, in place of python:slim. Returns its size."""
    root = cache_folder() / "stand-in-base"
    if not (root / "opt/python/bin/pip").exists():
        shutil.rmtree(root, ignore_errors=True)
        packages = "--variant=minbase --include=python3-venv,ca-certificates"
        shell(f"debootstrap {packages} bookworm {root}", "/")
        shell(f"chroot {root} python3 -m venv /opt/python", "/")
    container = buildah("from scratch")
    buildah(f"add {container} {root} /")
    # The build reaches the index as this machine does.
    buildah(f"add {container} {ssl.get_default_verify_paths().cafile} /etc/ssl/index.pem")
    settings = "--env PATH=/opt/python/bin:/usr/sbin:/usr/bin --env PIP_CERT=/etc/ssl/index.pem"
    buildah(f"config {settings} {container}")
    buildah(f"commit {container} stand-in")
    return megabytes(buildah(f"mount {container}"))


def megabytes(folder):
    return int(shell("du --summarize --bytes .", folder).split()[0]) / 10**6


def built(buildah, project, runtime):
    buildah(
        f"build --build-arg BASE=stand-in --build-arg RUNTIME={runtime} -t web-01:dev .", project
    )
    container = buildah("from web-01:dev")
    config = json.loads(buildah(f"inspect {container}"))["OCIv1"]["config"]
    image = object.__new__(containers.Image)
    image.root, image.shared = Path(buildah(f"mount {container}")), []
    image.env = dict(pair.split("=", 1) for pair in config["Env"])
    image.user, image.workdir = config["User"], config["WorkingDir"]
    return image


def installed(project, kube, namespace, runtime):
    flags = f"--image web-01:dev --read-only-root --runtime {runtime} --namespace {namespace}"
    text = shell(f".venv/bin/python -m rayconcile manifests main.py {flags}", project)
    objects = {obj["kind"]: obj for obj in YAML(typ="safe").load_all(text)}
    for kind, obj in objects.items():
        if kind != "RayCluster":
            kube.apply(obj)
    return objects


def check_that_it_reconciles(pod, project, kube):
    pod.wait_ready()
    assert pod.passes("startup") and pod.passes("liveness")
    kube.apply(project / "sample.yaml")
    assert wait_for(lambda: kube.get("v1/ConfigMap", "web-01"))["data"] == {"message": "Hello"}
    pod.terminate()
    assert pod.exit_code() == 0


def test_the_local_image_is_small_and_reconciles_under_any_uid(
    buildah, stand_in, project, kube, namespace, start
):
    (project / ".env").write_text("PASSWORD=hunter2")
    (project / "main.py").chmod(0o600)
    image = built(buildah, project, "local")
    added = megabytes(image.root) - stand_in
    print(f"\nThe local runtime's image adds {added:.0f} MB to its base")
    assert added <= MOST_MEGABYTES
    packages = {path.name for path in image.root.glob("opt/python/lib/*/site-packages/*")}
    assert "rayconcile" in packages and not packages & {"ray", "rattler", "pytest"}
    assert not {".env", ".venv"} & {path.name for path in image.path("/app").iterdir()}

    template = installed(project, kube, namespace, "local")["Deployment"]["spec"]["template"]
    check_that_it_reconciles(start(namespace, template, image), project, kube)

    [container] = template["spec"]["containers"]
    container["command"].append("--runtime=ray")
    mistaken = start(f"{namespace}-ray", template, image)
    assert mistaken.exit_code() == 1 and "--build-arg RUNTIME=ray" in mistaken.logs()


@pytest.mark.parametrize("project", ["wheel"], indirect=True)
def test_the_ray_image_reconciles_under_any_uid(buildah, stand_in, project, kube, namespace, start):
    image = built(buildah, project, "ray")
    print(f"\nRay's image adds {megabytes(image.root) - stand_in:.0f} MB to its base")
    cluster = installed(project, kube, namespace, "ray")["RayCluster"]
    secret = {"apiVersion": "v1", "kind": "Secret", "stringData": {"auth_token": "0" * 64}}
    kube.create(secret | {"metadata": {"name": cluster["metadata"]["name"]}})
    head = containers.as_kuberay_makes(cluster, cluster["spec"]["headGroupSpec"], "127.0.0.1")
    check_that_it_reconciles(start(namespace, head, image), project, kube)
