"""Ray work that belongs to a run, on real Ray. One replica serves all the tests."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from rayconcile.testing import wait_for

OPERATOR = Path(__file__).parents[1] / "operators/ray_work.py"
LEASE = "coordination.k8s.io/v1/Lease"


@pytest.fixture(scope="module")
def replica(run_module_operator):
    # A grace this long, so that no work ends merely because the watchdog ended its worker.
    return run_module_operator(OPERATOR, cancel_grace=600, retry_period=0.5)


class Scene:
    def __init__(self, kube, folder):
        self.kube, self.folder, self.names = kube, folder, []

    def start(self, name, by, scenario, **data):
        data = {"folder": str(self.folder), "scenario": scenario, **data}
        meta = {"name": name, "labels": {"by": by}}
        self.kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, "data": data})
        self.names.append(name)

    def delete(self):
        while self.names:
            self.kube.delete("v1/ConfigMap", self.names.pop())

    def pids(self, what):
        file = self.folder / what
        lines = file.read_text().splitlines() if file.exists() else []
        return [int(line.split()[0]) for line in lines]

    def wait(self, *what):
        wait_for(lambda: all(map(self.pids, what)), 120)

    def answer(self, name):
        return wait_for(lambda: self.kube.get("v1/ConfigMap", f"{name}-answer"), 120)["data"]

    def tasks_have_ended(self):
        return self.pids("task") and sorted(self.pids("task")) == sorted(self.pids("task-ended"))

    def group_is_removed(self):
        name, group = f"groups-{os.urandom(4).hex()}", (self.folder / "group").read_text()
        self.start(name, "task", "groups")
        return f"'{group}': 'REMOVED'" in self.answer(name)["ordered"]


@pytest.fixture
def scene(replica, module_kube, tmp_path):
    scene = Scene(module_kube, tmp_path)
    yield scene
    (tmp_path / "unblock").touch()
    scene.delete()


def are_dead(pids):
    return not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("by", ["task", "pool"])
def test_results_come_in_order_and_as_they_complete(scene, by):
    scene.start(f"sums-{by}", by, "sums", numbers="3 1 2")
    assert scene.answer(f"sums-{by}") == {"ordered": "[6, 2, 4]", "arrived": "[2, 4, 6]"}


def test_a_failed_task_fails_the_run_with_its_error(scene, replica):
    scene.start("failing", "pool", "sums", numbers="1 -1")
    wait_for(lambda: "ValueError: negative" in replica.get("/status?object=failing")[1], 60)


def test_a_run_that_returns_takes_its_tasks_with_it_and_their_lines_name_it(scene, replica):
    scene.start("brief", "task", "backlog", wait="briefly", tasks="1")
    wait_for(scene.tasks_have_ended, 60)
    wait_for(lambda: f"[on_task {scene.kube.namespace}/brief] still at it" in replica.logs())


def test_a_delete_ends_every_kind_of_work_and_the_pool_stays_warm(scene):
    scene.start("everything", "pool", "everything")
    scene.wait("actor", "child", "stubborn")
    scene.delete()
    scene.wait("child-ended", "run-ended")
    wait_for(lambda: are_dead(scene.pids("actor")))
    # What is left of its grace ends with the term.
    assert not are_dead(scene.pids("stubborn"))
    theft = {"holderIdentity": "thief", "leaseDurationSeconds": 1}
    scene.kube.patch(LEASE, "raywork", {"spec": theft})
    wait_for(lambda: are_dead(scene.pids("stubborn")))
    wait_for(scene.group_is_removed, 60)
    assert psutil.pid_exists(scene.pids("run")[0])


def test_tasks_end_while_the_handler_blocks_the_event_loop(scene):
    scene.start("blocker", "task", "backlog", wait="blocking")
    scene.wait("task")
    scene.delete()
    wait_for(scene.tasks_have_ended)
    assert not scene.pids("run-ended")


def test_a_killed_workers_placement_group_is_removed(scene):
    scene.start("doomed", "pool", "everything")
    scene.wait("actor", "stubborn")
    group, doomed = (
        (scene.folder / "group").read_text(),
        scene.pids("actor") + scene.pids("stubborn"),
    )
    os.kill(scene.pids("run")[0], signal.SIGKILL)
    scene.delete()
    wait_for(lambda: are_dead(doomed))
    (scene.folder / "group").write_text(group)
    wait_for(scene.group_is_removed, 60)


def test_a_lost_lease_ends_running_tasks_and_those_that_wait(scene):
    scene.start("deposed", "pool", "backlog")
    scene.wait("task")
    scene.kube.patch(LEASE, "raywork", {"spec": {"holderIdentity": "thief"}})
    scene.wait("run-ended")
    scene.delete()
    wait_for(scene.tasks_have_ended)
    assert len(scene.pids("task")) < 20
