"""The driver's way onto Ray. Each driver is a process, since Ray allows one for each process."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from rayconcile.backends.ray.cluster import connect
from rayconcile.errors import RayconcileError
from rayconcile.testing import wait_for
from rayconcile.testing.process import Process, free_port
from rayconcile.testing.ray_cluster import inherited_environment

DRIVER = """
import json, os, signal, sys, threading, time
from rayconcile.errors import RayconcileError
from rayconcile.backends.ray.cluster import connect

received = []
for number in (signal.SIGHUP, signal.SIGTERM):
    signal.signal(number, lambda number, frame: received.append(number))
try:
    with connect(None, num_cpus=1):
        import ray

        @ray.remote(num_cpus=0)
        class Witness:
            def report(self, stage):
                print(json.dumps({"worker": "same line"}))
                token = os.environ["RAY_AUTH_TOKEN_PATH"]
                return {stage: os.getpid(), "home": os.environ["HOME"], "token": token}

        witness = Witness.remote()
        print(json.dumps(ray.get(witness.report.remote("started"))))
        while len(received) < 2:
            time.sleep(0.02)
        print(json.dumps(ray.get(witness.report.remote("drained"))))
        while len(received) < 3:
            time.sleep(0.02)
except RayconcileError as error:
    sys.exit(str(error))
"""


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as cleanup:

        def start(env=(), prefix=(), first_line=""):
            command = [*prefix, sys.executable, "-c", first_line + DRIVER]
            variables = inherited_environment() | {"HOME": str(tmp_path)} | dict(env)
            driver = Process("the driver", command, tmp_path / "log", variables, tmp_path)
            cleanup.callback(driver.kill)
            return driver

        yield start


def report(driver, stage):
    driver.wait_until(lambda: re.search(f'"{stage}".*\n', driver.output()), 120)
    return json.loads(next(line for line in driver.output().splitlines() if stage in line))


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.parametrize("first_line", ["", "import ray"])
def test_embedded_ray_keeps_to_loopback_survives_signals_and_leaves_nothing(
    start, tmp_path, first_line
):
    trace = tmp_path / "trace"
    # -DD keeps the driver as our own child, and strace out of its process group.
    strace = ["strace", "-DD", "-f", "--seccomp-bpf", "-e", "trace=bind,connect", "-o", trace]
    driver = start(prefix=strace if shutil.which("strace") else (), first_line=first_line)
    started = report(driver, "started")
    assert started["home"] == str(tmp_path)

    processes = psutil.Process(driver.pid).children(recursive=True)
    addresses = set()
    for process in [psutil.Process(driver.pid), *processes]:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}

    os.killpg(driver.pid, signal.SIGHUP)
    os.killpg(driver.pid, signal.SIGTERM)
    assert report(driver, "drained")["drained"] == started["started"]
    wait_for(lambda: driver.output().count('{"worker": "same line"}\n') == 2)
    os.kill(driver.pid, signal.SIGTERM)
    assert driver.popen.wait(60) == 0

    assert all(line.startswith("{") for line in driver.output().splitlines()), driver.output()
    assert [process for process in processes if not is_gone(process)] == []
    assert not Path(started["token"]).parent.exists()
    if trace.exists():
        traced = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text())
        assert traced
        addresses.update(traced)
    assert addresses
    assert {address for address in addresses if not is_loopback(address)} == set()


def test_embedded_ray_ends_with_a_killed_driver(start):
    driver = start()
    folder = Path(report(driver, "started")["token"]).parent
    processes = psutil.Process(driver.pid).children(recursive=True)
    assert any(process.name() == "raylet" for process in processes)
    os.killpg(driver.pid, signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, processes)) and not folder.exists())


def test_an_actor_on_an_existing_cluster_ends_with_its_driver(start, ray_cluster):
    driver = start({**ray_cluster.env, "RAY_ADDRESS": ray_cluster.address})
    actor = psutil.Process(report(driver, "started")["started"])
    assert actor.pid in ray_cluster.head.pids()
    wait_for(lambda: '{"worker": "same line"}' in driver.output().splitlines())
    driver.kill()
    wait_for(lambda: is_gone(actor))


@pytest.mark.parametrize("first_line", ["", "import ray"])
def test_naming_the_token_is_enough(start, ray_cluster, first_line):
    env = {**ray_cluster.env, "RAY_ADDRESS": ray_cluster.address}
    del env["RAY_AUTH_MODE"]
    assert report(start(env, first_line=first_line), "started")


def test_a_refused_token_is_one_line(start, ray_cluster):
    driver = start({"RAY_ADDRESS": ray_cluster.address, "RAY_AUTH_TOKEN": "wrong"})
    assert driver.popen.wait(60) == 1
    [line] = driver.output().splitlines()
    assert "refused this process's token" in line


def test_a_port_that_is_not_ray_is_one_line(start, control_plane):
    address = control_plane.server.removeprefix("https://")
    driver = start({"RAY_ADDRESS": address, "RAY_AUTH_TOKEN": "any"})
    assert driver.popen.wait(60) == 1
    [line] = driver.output().splitlines()
    assert "does not answer as a Ray head" in line


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{port}", "cannot reach Ray at 127.0.0.1"),
        ("127.0.0.1", "write HOST:PORT"),
        ("127.0.0.1:port", "write HOST:PORT"),
        ("127.0.0.1:99999", "write HOST:PORT"),
        ("ray://127.0.0.1:{port}", "rayconcile submit"),
    ],
)
def test_a_bad_address_is_explained(address, message):
    with pytest.raises(RayconcileError, match=message), connect(address.format(port=free_port())):
        pass
