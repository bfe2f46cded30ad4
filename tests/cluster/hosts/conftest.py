"""Hosts and pods. Each is a network namespace with no route to anywhere else."""

import contextlib
import ipaddress
import runpy
import secrets
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

containers = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("containers.py"))))
NOBODY = "02:00:00:00:00:ff"


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@dataclass
class Host:
    name: str
    netns: str
    address: str

    @property
    def prefix(self):
        return ["ip", "netns", "exec", self.netns]

    @property
    def for_ray(self):
        return {"prefix": self.prefix, "node_ip": self.address, "env": {"NODE_NAME": self.name}}

    def reaches(self, address):
        host, port = address.removeprefix("https://").split(":")
        knock = f"import socket; socket.create_connection(({host!r}, {port}), 1)"
        command = [*self.prefix, sys.executable, "-I", "-S", "-c", knock]
        return subprocess.run(command, capture_output=True).returncode == 0


class Network:
    """A bridge, on which this process has the first address."""

    def __init__(self, cleanup):
        self._cleanup = cleanup
        self._bridge = f"rc{secrets.token_hex(3)}"
        self.hosts = {}
        # The range is reserved for tests of networks.
        subnets, routes = ipaddress.ip_network("198.18.0.0/15").subnets(new_prefix=24), ip("route")
        free = [subnet for subnet in subnets if str(subnet) not in routes]
        self._addresses = map(str, secrets.choice(free).hosts())
        self.address = next(self._addresses)
        ip("link", "add", "name", self._bridge, "type", "bridge")
        cleanup.callback(ip, "link", "delete", "dev", self._bridge)
        # Left alone, a bridge changes its hardware address as ports join.
        ip("link", "set", "dev", self._bridge, "address", "02:00:00:00:00:01", "up")
        ip("address", "add", f"{self.address}/24", "dev", self._bridge)

    def add(self, name):
        port = f"{self._bridge}-{len(self.hosts)}"
        host = self.hosts[name] = Host(name, port, next(self._addresses))
        ip("netns", "add", host.netns)
        self._cleanup.callback(ip, "netns", "delete", host.netns)
        ip("link", "add", "name", port, "type", "veth", "peer", "name", "eth0", "netns", host.netns)
        # Sockets that are still closing can keep a deleted namespace and its link alive.
        self._cleanup.callback(ip, "link", "delete", "dev", port)
        ip("link", "set", "dev", port, "master", self._bridge, "up")
        ip("-n", host.netns, "address", "add", f"{host.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            ip("-n", host.netns, "link", "set", "dev", device, "up")
        assert "default" not in ip("-n", host.netns, "route")
        return host

    def isolate(self, host):
        """Frames to and from other hosts go to nobody, so that neither side gets an error."""
        for other in self.hosts.values():
            for here, there in ((host, other), (other, host)) if other is not host else ():
                neighbour = [there.address, "lladdr", NOBODY, "dev", "eth0", "nud", "permanent"]
                ip("-n", here.netns, "neigh", "replace", *neighbour)


@pytest.fixture(scope="module")
def network():
    with contextlib.ExitStack() as cleanup:
        try:
            network = Network(cleanup)
            network.add("spare")
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or error
            pytest.skip(f"network namespaces need root and iproute2: {cause}")
        yield network


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The layers that every operator's image shares."""
    return containers.Image(tmp_path_factory.mktemp("base")).build(
        containers.dockerfile()[0], containers.ROOT
    )


@pytest.fixture
def build(network, base, tmp_path):
    def built(context, **arguments):
        image = base.layer(tmp_path / "image")
        return image.build(containers.dockerfile()[1], context, **arguments)

    return built


@pytest.fixture
def start(network, control_plane, kube, namespace, tmp_path):
    def started(name, template, image, namespace=namespace):
        own, host = image.layer(tmp_path / name), network.add(name)
        pod = containers.Pod(template, own, host, control_plane, kube, namespace)
        cleanup.callback(lambda: print(pod.logs()))
        cleanup.callback(pod.process.kill)
        return pod

    with contextlib.ExitStack() as cleanup:
        yield started
