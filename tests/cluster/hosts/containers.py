"""Builds cluster/Dockerfile and runs pods, with chroot and namespaces for a container runtime.

An image is a folder. It sees this machine's /usr, read-only, and of the repository only what the
Dockerfile copies.
"""

import base64
import contextlib
import os
import re
import secrets
import shlex
import shutil
import ssl
import subprocess
import sys
import sysconfig
import time
import venv
from copy import copy
from functools import partial
from http.client import HTTPConnection, HTTPSConnection
from json import loads
from pathlib import Path

import psutil

from rayconcile.deploy.installation import amount
from rayconcile.testing.process import Process

ROOT = Path(__file__).parents[3]
# An image has this environment's packages, and scripts/test-versions pins those in the environment.
CONSTRAINTS = next(
    filter(Path.exists, (Path(top, "constraints.txt") for top in (sys.prefix, ROOT)))
)
PYTHON = "/opt/python"
PRIVATE = ["unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]
_NO_HOOK = {"sleep": {"seconds": 0}}


class Image:
    """It starts as `python:slim` would, except that Rayconcile's dependencies are there."""

    def __init__(self, folder):
        self.root, self.user, self.workdir, self.command = folder, "0:0", "/", []
        self.env = {"PATH": f"{PYTHON}/bin:/usr/sbin:/usr/bin", "LANG": "C.UTF-8"}
        self.shared = ["/usr", sys.base_prefix, sysconfig.get_path("purelib")]
        # The index is out of reach, so a wheel is built with this environment's hatchling.
        self.build_env = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
        self.build_prefix = ["unshare", "--net"]
        folder.chmod(0o755)
        self.write("/etc/passwd", "root:x:0:0::/root:/bin/sh\n")
        self.write("/etc/group", "root:x:0:\n")
        for name in ("bin", "sbin", "lib", "lib64"):
            (folder / name).symlink_to(f"usr/{name}")
        self.path("/var").mkdir()
        self.path("/var/run").symlink_to("../run")
        self.path("/tmp").mkdir()
        self.path("/tmp").chmod(0o1777)
        venv.create(self.path(PYTHON), symlinks=True)
        packages = sysconfig.get_path("purelib", vars={"base": PYTHON})
        self.write(f"{packages}/dependencies.pth", sysconfig.get_path("purelib"))
        for script in ("pip", "ray"):
            body = Path(sys.executable).with_name(script).read_text().partition("\n")[2]
            self.write(f"{PYTHON}/bin/{script}", f"#!{PYTHON}/bin/python\n{body}").chmod(0o755)

    def path(self, inside):
        return self.root / os.fspath(inside).lstrip("/")

    def write(self, inside, text):
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)
        return self.path(inside)

    def layer(self, folder):
        """A copy to build on, or to run."""
        other = copy(self)
        other.root, other.env = folder, dict(self.env)
        subprocess.run(["cp", "-a", self.root, folder], check=True)
        return other

    def build(self, steps, context, **arguments):
        for word, rest in steps:
            if word == "ARG":
                arguments.setdefault(*rest.split("="))
            elif word == "COPY":
                *sources, target = re.sub(r"\$\{(\w+)}", lambda m: arguments[m[1]], rest).split()
                for source in sources:
                    self._copy(context, context / source, self.path(target))
            elif word == "RUN":
                command = [*self.build_prefix, *self.entering(["sh", "-c", rest])]
                subprocess.run(command, env=self.env | self.build_env, check=True)
            elif word == "ENV":
                self.env |= dict(pair.split("=") for pair in rest.split())
            elif word == "CMD":
                self.command = loads(rest)
            elif word != "FROM":
                setattr(self, {"USER": "user", "WORKDIR": "workdir"}[word], rest)
        return self

    def entering(self, command, hostname="builder", read_only=False, scratch=()):
        """The command line that runs `command` as the first process of a container."""
        setup, root = [f"hostname {hostname}"], shlex.quote(str(self.root))
        if read_only:
            setup.append(f"mount -o bind,ro {root} {root}")
        for folder, how in (("dev", "--bind /dev"), ("proc", "-t proc proc")):
            self.path(folder).mkdir(exist_ok=True)
            setup.append(f"mount {how} {shlex.quote(str(self.path(folder)))}")
        for folder in ("/dev/shm", *scratch):
            setup.append(f"mount -t tmpfs tmpfs {shlex.quote(str(self.path(folder)))}")
        # Last, since the checkout may be below a scratch folder, such as /tmp.
        for folder in self.shared:
            self.path(folder).mkdir(parents=True, exist_ok=True)
            setup.append(shlex.join(["mkdir", "-p", str(self.path(folder))]))
            setup.append(shlex.join(["mount", "-o", "bind,ro", folder, str(self.path(folder))]))
        script = " && ".join([*setup, 'exec "$@"'])
        enter = ["chroot", f"--userspec={self.user}", self.root, "env", "-C", self.workdir]
        return [*PRIVATE, "sh", "-c", script, "sh", *enter, *command]

    def _copy(self, context, source, target):
        assert source.exists(), f"COPY finds no {source}"
        for file in source.rglob("*") if source.is_dir() else [source]:
            if file.is_file() and not is_ignored(file.relative_to(context).as_posix()):
                place = target / file.relative_to(source if source.is_dir() else source.parent)
                place.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(CONSTRAINTS if file == ROOT / "constraints.txt" else file, place)


def dockerfile():
    """Its steps: those that all operators share, and the rest."""
    lines = (ROOT / "cluster/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    steps = [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]
    first_own = [word for word, _ in steps].index("ARG")
    return steps[:first_own], steps[first_own:]


def is_ignored(name):
    ignored = False
    for line in (ROOT / "cluster/Dockerfile.dockerignore").read_text().split():
        pattern = re.escape(line.lstrip("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
        if re.fullmatch(f"{pattern}(/.+)?", name):
            ignored = not line.startswith("!")
    return ignored


class Pod:
    """Does the kubelet's work for a template with one container, on a host of its own."""

    def __init__(self, template, image, host, plane, kube, namespace):
        self._spec, self._kube, self.host = template["spec"], kube, host
        self._container = container = self._spec["containers"][0]
        identity = self._spec["securityContext"]
        # The kubelet needs a number to check runAsNonRoot. OpenShift then chooses its own.
        assert int(image.user.partition(":")[0]) > 0
        user = identity.get("runAsUser", 1_000_000_000 + secrets.randbelow(10**6))
        image.user = f"{user}:{identity.get('runAsGroup', 0)}"
        image.workdir = container.get("workingDir", image.workdir)
        image.write("/etc/hosts", f"127.0.0.1 localhost\n{host.address} {host.name}\n")
        account = {
            "token": plane.token_for(self._spec["serviceAccountName"], namespace),
            "ca.crt": plane.ca_file.read_text(),
            "namespace": namespace,
        }
        for name, text in account.items():
            image.write(f"/run/secrets/kubernetes.io/serviceaccount/{name}", text)
        volumes = {volume["name"]: volume for volume in self._spec.get("volumes", ())}
        scratch = []
        for mount in container.get("volumeMounts", ()):
            if "emptyDir" in volumes[mount["name"]]:
                assert not mount.get("readOnly")
                scratch.append(mount["mountPath"])
                continue
            for name, text in self._files(volumes[mount["name"]]).items():
                image.write(f"{mount['mountPath']}/{name}", text)
        address, port = plane.server.removeprefix("https://").split(":")
        service = {"KUBERNETES_SERVICE_HOST": address, "KUBERNETES_SERVICE_PORT": port}
        self._env = {"HOME": "/", **image.env, **service, **self._variables()}
        command = [self._expanded(word) for word in container["command"]]
        if self._spec.get("shareProcessNamespace"):
            command = ["sh", "-c", '"$@"; exit', "pause", *command]
        read_only = container["securityContext"].get("readOnlyRootFilesystem")
        command = [*host.prefix, *image.entering(command, host.name, read_only, scratch)]
        self.process = Process(host.name, command, image.root.with_suffix(".log"), self._env)

    def logs(self):
        return self.process.output()

    def passes(self, probe):
        action = self._container[f"{probe}Probe"]
        if "httpGet" in action:
            return self.get(**action["httpGet"])[0] == 200
        try:
            enter = ["nsenter", f"-t{self._main().pid}", "--net", "--mount", "--root", "--wd"]
        except ValueError:
            return False
        command = [*enter, *action["exec"]["command"]]
        return subprocess.run(command, env=self._env, capture_output=True).returncode == 0

    def get(self, port, path, scheme="HTTP"):
        """`port` is a number, or the name of one. The status is 0 if nothing answers."""
        named = {one["name"]: one["containerPort"] for one in self._container.get("ports", ())}
        # The kubelet does not verify a pod's certificate.
        tls = partial(HTTPSConnection, context=ssl._create_unverified_context())
        connect = tls if scheme == "HTTPS" else HTTPConnection
        connection = connect(self.host.address, named.get(port, port), timeout=10)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except OSError as error:
            return 0, str(error)
        finally:
            connection.close()

    def wait_ready(self):
        self.process.wait_until(lambda: self.passes("readiness"), 180)
        return self

    def fits_its_memory_request(self):
        used = 0
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                used += process.memory_full_info().pss
        print(f"{self.host.name} uses {used // 2**20} MiB")
        return used < amount(self._container["resources"]["requests"]["memory"])

    def terminate(self):
        time.sleep(
            self._container.get("lifecycle", {}).get("preStop", _NO_HOOK)["sleep"]["seconds"]
        )
        self._main().terminate()

    def exit_code(self):
        return self.process.popen.wait(self._spec["terminationGracePeriodSeconds"])

    def _main(self):
        """Raises `ValueError` until the container has started."""
        [first] = psutil.Process(self.process.pid).children()
        if self._spec.get("shareProcessNamespace"):
            return min(first.children(), key=lambda child: (child.create_time(), child.pid))
        return first

    def _secret(self, name):
        data = self._kube.get("v1/Secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _files(self, volume):
        if "secret" in volume:
            return self._secret(volume["secret"]["secretName"])
        return self._kube.get("v1/ConfigMap", volume["configMap"]["name"])["data"]

    def _variables(self):
        self._env = {}
        for source in self._container.get("envFrom", ()):
            self._env |= self._secret(source["secretRef"]["name"])
        for variable in self._container["env"]:
            if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                self._env[variable["name"]] = self._secret(reference["name"])[reference["key"]]
            else:
                self._env[variable["name"]] = self._expanded(variable["value"])
        return self._env

    def _expanded(self, text):
        return re.sub(
            r"\$\$|\$\((\w+)\)", lambda m: self._env.get(m[1], m[0]) if m[1] else "$", text
        )


def as_kuberay_makes(cluster, group, head_address):
    """The group's template, with the token and the command that KubeRay adds to it."""
    [container] = group["template"]["spec"]["containers"]
    token = {"secretKeyRef": {"name": cluster["metadata"]["name"], "key": "auth_token"}}
    added = [
        {"name": "RAY_AUTH_MODE", "value": cluster["spec"]["authOptions"]["mode"]},
        {"name": "RAY_AUTH_TOKEN", "valueFrom": token},
        {"name": "RAY_ADDRESS", "value": f"{head_address}:6379"},
    ]
    start = (
        f"ulimit -n 65536; ray start --address={head_address}:6379 --block "
        "--dashboard-agent-listen-port=52365 --metrics-export-port=8080 "
        f"--num-cpus={container['resources']['limits'].get('cpu')}"
    )
    container = {"command": ["bash", "-c", "--", start], **container}
    container["env"] = container["env"] + added
    return {"spec": {**group["template"]["spec"], "containers": [container]}}
