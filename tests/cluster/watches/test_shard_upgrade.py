"""Rolling from release fa95723, which has another hash, to this code, and back."""

import itertools
import os
import signal
from pathlib import Path

import pytest

from rayconcile.leader.fence import fence_manifests
from rayconcile.leader.shard_table import Table
from rayconcile.testing import wait_for

OPERATOR = Path(__file__).parents[2] / "operators/journalled_runs.py"
WIDGET, MAP = "watches.example.com/v1/Widget", "v1/ConfigMap"
LEASE = "coordination.k8s.io/v1/Lease"
# They differ at the front, so that the old hash spreads them too.
NAMES = [f"{number}-widget" for number in range(24)]
SETTINGS = {"runtime": "local", "shards": 8, "fence": "server", "retry_period": 0.3}
SETTINGS |= {"lease_duration": 5, "renew_deadline": 4, "drain_timeout": 120, "cancel_grace": 120}
OLD, NEW = "8 by object", "8 by object (sha256)"


class Installation:
    def __init__(self, kube, run_operator, folder, old_source):
        self._kube, self._run_operator, self._folder = kube, run_operator, folder
        self._variables = {OLD: {"PYTHONPATH": old_source}, NEW: {}}
        self.layouts = {}
        """By the pid of each replica."""

    def start(self, layout):
        variables = {"FOLDER": self._folder, **self._variables[layout]}
        replicas = [
            self._run_operator(OPERATOR, wait=False, env=variables, **SETTINGS) for _ in "ab"
        ]
        self.layouts |= {replica.pid: layout for replica in replicas}
        return [replica.wait_ready() for replica in replicas]

    def table(self):
        return Table.in_force(self._kube.get(LEASE, "journalled"))

    def journal(self):
        lines = (self._folder / "journal").read_text().split("\n")[:-1]
        return [(event, name, int(pid)) for event, name, pid in map(str.split, lines)]

    def settle(self, replicas):
        """Until these have half of the shards each, and each Widget has run where it now is."""

        def settled():
            table, statuses = self.table(), self._statuses()
            assert table is not None and not table.draining
            for replica in replicas:
                terms = table.of(replica.status()["leader"]["member"])
                assert len(terms) == 4
                mine = [one for one in statuses.values() if one.get("pid") == replica.pid]
                assert len(mine) == replica.status()["kinds"][0]["controllers"][0]["objects"]
                assert {one["term"] for one in mine} <= {*terms.values()}
            assert {one.get("pid") for one in statuses.values()} == {one.pid for one in replicas}
            return statuses

        return wait_for(settled, timeout=120)

    def roll(self, going, layout):
        """The member is still ending a run when the leader has gone, and a newcomer leads."""
        before, coming = self.settle(going), self.start(layout)
        for replica in coming:
            wait_for(lambda: replica.status()["leader"]["waiting_for"])  # noqa: B023
        leader = wait_for(lambda: _leader(going))
        (member,) = (replica for replica in going if replica is not leader)
        slow = next(name for name, status in before.items() if status["pid"] == member.pid)
        (self._folder / slow).touch()
        wait_for(lambda: ("held", slow, member.pid) in self.journal())
        os.kill(member.pid, signal.SIGTERM)
        wait_for(lambda: len(self.table().of(member.status()["leader"]["member"])) == 1)
        assert leader.stop() == 0

        successor = wait_for(lambda: _leader(coming))
        renewals = successor.status()["leader"]["renewals"]
        wait_for(lambda: successor.status()["leader"]["renewals"] >= renewals + 2)
        assert (self.table().layout, self.table().entries) == (layout, {})
        if layout == NEW:
            awaited = member.status()["leader"]["member"]
            wait_for(lambda: awaited in (successor.status()["leader"]["waiting_for"] or ""))
        (self._folder / slow).unlink()
        assert member.wait() == 0
        after = self.settle(coming)
        assert all(after[name]["term"] > before[name]["term"] for name in NAMES)
        return coming

    def _statuses(self):
        return {obj["metadata"]["name"]: obj.get("status", {}) for obj in self._kube.list(WIDGET)}


def _leader(replicas):
    return next((one for one in replicas if one.status()["leader"]["leading"]), None)


@pytest.mark.timeout(400)
def test_an_upgrade_and_a_rollback_never_run_both_hashes_and_keep_children_and_finalizers(
    kube, make, namespace, run_operator, release_source, tmp_path
):
    def kept():
        children = {obj["metadata"]["name"]: obj["metadata"]["uid"] for obj in kube.list(MAP)}
        return children, [obj["metadata"].get("finalizers") for obj in kube.list(WIDGET)]

    installation = Installation(kube, run_operator, tmp_path, release_source("fa95723"))
    kube.apply(fence_manifests("journalled", namespace, sharded=True))
    for name in NAMES:
        make(WIDGET, name)
    replicas = installation.start(OLD)
    installation.settle(replicas)
    children, finalizers = before = kept()
    assert (installation.table().layout, set(children), all(finalizers)) == (OLD, set(NAMES), True)

    for layout in (NEW, OLD):
        replicas = installation.roll(replicas, layout)
        assert kept() == before

    journal, running = installation.journal(), {}
    in_turn = itertools.groupby(installation.layouts[pid] for _, _, pid in journal)
    assert [layout for layout, _ in in_turn] == [OLD, NEW, OLD]
    for event, name, pid in journal:
        assert event != "finalized"
        assert running.setdefault(name, pid) == pid, f"{name} ran on two replicas at once"
        if event == "end":
            del running[name]
    for name in NAMES:
        kube.delete(WIDGET, name)
    wait_for(lambda: not kube.list(WIDGET))
    assert {name for event, name, _ in installation.journal() if event == "finalized"} == set(NAMES)
