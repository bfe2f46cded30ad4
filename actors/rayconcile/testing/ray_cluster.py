"""A Ray cluster of its own for tests, which several replicas can join as they would a real one."""

import contextlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from json import dumps
from pathlib import Path

from rayconcile.backends.ray import internals
from rayconcile.backends.ray.private_head import LOOPBACK_ONLY, head_environment, private_folder
from rayconcile.backends.reaper import Reaper
from rayconcile.testing.lifecycle import Startable
from rayconcile.testing.process import Process, free_port

_START_TIMEOUT = 180


class RayNode:
    """One `ray start`, with everything that it started."""

    def __init__(self, process: Process, folder: Path) -> None:
        self._process = process
        self.folder = folder
        self.pid = process.pid

    def pids(self) -> list[int]:
        return self._process.pids()

    def logs(self) -> str:
        return self._process.output()

    def freeze(self) -> None:
        self._process.signal_all(signal.SIGSTOP)

    def thaw(self) -> None:
        self._process.signal_all(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()


class RayCluster(Startable):
    """A head on loopback, with token authentication. A client needs `address` and `env`.

    `prefix` goes before the command, as in `["ip", "netns", "exec", "a"]`. With a `node_ip` Ray
    listens beyond loopback and looks up a route to a public address, so give one only inside a
    network namespace. `env` adds to the environment of every node, and so of every worker.
    """

    address: str
    env: dict[str, str]
    folder: Path
    head: RayNode
    dashboard_url: str | None = None

    def __init__(
        self,
        num_cpus: int = 4,
        resources: Mapping[str, float] | None = None,
        *,
        dashboard: bool = False,
        prefix: Sequence[str] = (),
        node_ip: str | None = None,
        env: Mapping[str, str] | None = None,
        flags: Sequence[str] = (),
    ) -> None:
        self._num_cpus = num_cpus
        self._resources = resources
        self._dashboard = dashboard
        self._prefix = prefix
        self._node_ip = node_ip
        self._extra_env = dict(env or {})
        self._flags = flags

    def add_node(
        self,
        num_cpus: int = 1,
        resources: Mapping[str, float] | None = None,
        *,
        prefix: Sequence[str] = (),
        node_ip: str | None = None,
        env: Mapping[str, str] | None = None,
        flags: Sequence[str] = (),
    ) -> RayNode:
        folder = private_folder()
        self._reaper.hold(folder)
        flags = [f"--address={self.address}", *flags]
        return self._start_node(folder, flags, num_cpus, resources, prefix, node_ip, env or {})

    def _start(self, cleanup: contextlib.ExitStack) -> None:
        self._reaper = cleanup.enter_context(contextlib.closing(Reaper()))
        self.folder = private_folder()
        self._reaper.hold(self.folder)
        self.env = head_environment(self.folder)
        del self.env["HOME"]
        if self._node_ip:
            self.env[LOOPBACK_ONLY] = "1"
        host, port = self._node_ip or "127.0.0.1", free_port()
        self.address = f"{host}:{port}"
        flags = [
            "--head",
            f"--port={port}",
            f"--ray-client-server-port={free_port()}",
            f"--include-dashboard={self._dashboard}",
            "--disable-usage-stats",
            "--no-monitor",
            *self._flags,
        ]
        if self._dashboard:
            port = free_port()
            flags += [f"--dashboard-host={host}", f"--dashboard-port={port}"]
            self.dashboard_url = f"http://{host}:{port}"
        self.head = self._start_node(
            self.folder, flags, self._num_cpus, self._resources, self._prefix, self._node_ip, {}
        )

    def _start_node(
        self,
        folder: Path,
        flags: Sequence[str],
        num_cpus: int,
        resources: Mapping[str, float] | None,
        prefix: Sequence[str],
        node_ip: str | None,
        env: Mapping[str, str],
    ) -> RayNode:
        assert self._cleanup is not None, "start the cluster first"
        joins = "--head" not in flags and not self._node_ip
        cli = internals.CLI_ON_LOOPBACK if joins else internals.CLI
        command = [
            *prefix,
            *(sys.executable, "-P", *cli, "start", "--block"),
            f"--num-cpus={num_cpus}",
            f"--resources={dumps(dict(resources or {}))}",
            f"--temp-dir={folder}",
            f"--object-store-memory={200 * 2**20}",
            f"--dashboard-agent-listen-port={free_port()}",
            # The default range is the same for every cluster on the machine.
            "--min-worker-port=0",
            "--max-worker-port=0",
            *([f"--node-ip-address={node_ip}"] if node_ip else []),
            *flags,
        ]
        variables = {
            **inherited_environment(),
            **self.env,
            "HOME": os.fspath(self.folder),
            # A job's entrypoint finds this Python and its scripts first.
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),
            # By default workers yield to Ray's own processes, which on a busy machine starves them.
            "RAY_worker_niceness": "0",
            **({} if self._dashboard else {"RAY_enable_metrics_collection": "0"}),
            **self._extra_env,
            **env,
        }
        process = Process("Ray", command, folder / "ray-start.log", variables, cwd=folder)
        self._cleanup.callback(process.kill)
        process.wait_until(lambda: "Ray runtime started" in process.output(), _START_TIMEOUT)
        return RayNode(process, folder)


def inherited_environment() -> dict[str, str]:
    """This process's environment, less all that could lead a child to the user's own clusters."""
    dropped = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_", "RAYCONCILE_")
    dropped_too = ("KUBECONFIG", "KUBERNETES_SERVICE_")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(dropped + dropped_too)}
    return kept | {"PYTHONUNBUFFERED": "1"}
