"""Moves live objects from real kopf, with the code of docs/from-kopf.md."""

import contextlib
import os
import re
import sys
from pathlib import Path

from rayconcile import Operator
from rayconcile.testing import wait_for
from rayconcile.testing.process import Process

ROOT, MAP = Path(__file__).parents[3], "v1/ConfigMap"
NAMES = ("stays", "deleted-in-the-gap", "namesake")


def documented_operator(kind):
    page = (ROOT / "docs/from-kopf.md").read_text().partition("## Switching a running operator")[2]
    scope = {"operator": Operator("sites"), "SITE": kind}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope)
    return scope["operator"]


def test_nothing_leaks_and_kopfs_fields_can_go(
    control_plane, owner_kind, kube, in_process, tmp_path
):
    command = [sys.executable, "-m", "kopf", "run", "--standalone", "-n", kube.namespace]
    variables = os.environ | {"KUBECONFIG": str(control_plane.kubeconfig)}
    head = {"apiVersion": "writes.example.com/v1", "kind": "Owner", "spec": {"colour": "blue"}}
    with contextlib.ExitStack() as cleanup:
        file = str(ROOT / "tests/operators/on_kopf.py")
        kopf = Process("kopf", [*command, file], tmp_path / "kopf.log", variables)
        cleanup.callback(kopf.kill)
        for name in NAMES:
            kube.create(head | {"metadata": {"name": name}})
        kopf.wait_until(lambda: all("status" in one for one in kube.list(owner_kind)), 60)

    kube.patch(MAP, "stays", {"data": {"foreign": "1"}})
    kube.delete(MAP, "namesake")
    theirs = kube.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "namesake"}}
    )
    before = kube.get(MAP, "stays")
    for name in NAMES[1:]:
        kube.delete(owner_kind, name)
    in_process(documented_operator(owner_kind))

    def collect(name):
        """This server has no garbage collector to end a foreground deletion."""
        wait_for(lambda: kube.get(MAP, name)["metadata"].get("finalizers"))
        kube.patch(MAP, name, {"metadata": {"finalizers": None}})
        wait_for(lambda: kube.get(owner_kind, name) is None)
        assert kube.get(MAP, name) is None

    wait_for(lambda: kube.get(MAP, "stays")["data"] == {"colour": "blue", "foreign": "1"})
    assert kube.get(MAP, "stays")["metadata"]["uid"] == before["metadata"]["uid"]
    collect("deleted-in-the-gap")
    wait_for(lambda: kube.get(owner_kind, "namesake") is None)
    assert kube.get(MAP, "namesake") == theirs
    kube.delete(owner_kind, "stays")
    collect("stays")
