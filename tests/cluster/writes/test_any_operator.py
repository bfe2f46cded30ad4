"""Draws an operator, and things that happen to it. Whatever is drawn, nothing may be lost.

`MORE_SEEDS=100-200 pytest test_any_operator.py` tries more. A failure shows what was drawn.
"""

import asyncio
import base64
import os
import random
from dataclasses import dataclass, field

import pytest

from rayconcile import Operator, Waiting
from rayconcile.api.operator import plan_of
from rayconcile.kube.credentials import Credentials, Source
from rayconcile.model.diff import differences
from rayconcile.preview.dry_client import DryRunClient
from rayconcile.preview.findings import findings_of
from rayconcile.preview.session import Session
from rayconcile.testing import Recorder, wait_for
from rayconcile.watch.store import key_of

OWNER, MAP, SPACE = "writes.example.com/v1/Owner", "v1/ConfigMap", "v1/Namespace"
FOREIGN = "example.com/theirs"
WAYS = ("apply", "apply", "named", "named", "create", "create apply", "apply patch", None, None)
WAYS += ("once", "replace", "take_over", "keep")
TIMINGS = {"lease_duration": 30, "renew_deadline": 20, "retry_period": 0.1}
SEEDS = range(*map(int, os.environ.get("MORE_SEEDS", "0-10").split("-")))


async def write_children(name, obj, ctx):
    """The spec lists, for each controller, its children with a way to write them and their keys."""
    for suffix, (way, keys) in obj["spec"].get(name, {}).items():
        child = f"{obj['metadata']['name']}-{suffix}"
        head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": child}}
        data = {f"{name}-{key}": "1" for key in keys}
        if way == "keep":
            ctx.keep(MAP, child)
            continue
        if way == "once":
            await ctx.apply(head | {"binaryData": {"once": fresh_value()}}, once=True)
            continue
        if "create" in way and not await ctx.get(MAP, child):
            await ctx.create(head | {"binaryData": {f"{name}-password": "MQ=="}})
        if way != "create":
            manager = f"{name}-creds" if way == "named" else None
            more = {"replace": way == "replace", "take_over": ["kopf"] * (way == "take_over")}
            await ctx.apply(head | {"data": data}, field_manager=manager, **more)
        if "patch" in way:
            await ctx.patch(MAP, child, {"metadata": {"annotations": {name: "patched"}}})
    ctx.set_status(**{name: obj["spec"]["round"]})
    if obj["spec"].get("waits") == name:
        raise Waiting("for the next edit")


def fresh_value():
    return base64.b64encode(os.urandom(6)).decode()


@dataclass
class Child:
    """What the manual promises of one child."""

    applied_by: set = field(default_factory=set)
    created_by: set = field(default_factory=set)
    uid: str | None = None
    once: str | None = None
    """The value that `once=True` gave it."""
    foreign: bool = False
    restored: bool = False


@dataclass
class Owner:
    name: str
    namespace: str
    side: str
    uid: str
    spec: dict
    children: dict = field(default_factory=dict)
    foreign: bool = False


class Draw:
    def __init__(self, seed, kube, in_process, kubeconfig):
        self.kubeconfig = kubeconfig
        self.rng = rng = random.Random(seed)
        self.kube, self.in_process, self.name = kube, in_process, kube.namespace
        names = ["one", "two"][: rng.choice([1, 2, 2, 2])]
        self.prunes = {name: rng.random() < 0.65 for name in names}
        self.finalizing = [name for name in names if rng.random() < 0.7]
        self.split = rng.choice([None, "labels", "labels", "namespaces"])
        self.sides = ["a", "b"] if self.split and rng.random() < 0.7 else ["a"]
        self.shards = rng.choice([{}, {}, {"shards": 4}])
        self.replicas, self.owners, self.made = {}, [], 0
        self.finalized, self.hooked, self.ever_had = set(), set(), set()
        self.recorder = Recorder()
        self.recorded = self.declare(Operator("recorded"), "a")
        self.spaces = {}
        for side in "ab":
            meta = {"name": f"{self.name}-{side}", "labels": {self.name: side}}
            kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": meta})
            self.spaces[meta["name"]] = side
        print(f"prunes {self.prunes}, finalizers {self.finalizing}, {self.shards},")
        print(f"installations {self.sides}, split by {self.split}")

    def declare(self, operator, side):
        controllers = []
        for name, prune in self.prunes.items():

            async def handler(obj, ctx, name=name):
                await write_children(name, obj, ctx)

            async def finalize(obj, ctx, name=name):
                await ctx.delete_children(MAP, f"{obj['metadata']['name']}-x")
                # Another object's child, or nothing.
                await ctx.delete_children(
                    MAP, "web-01-y" if obj["metadata"]["name"] != "web-01" else "web-02-y"
                )
                self.finalized.add((obj["metadata"]["uid"], name))

            async def deleted(obj, ctx):
                self.hooked.add((obj["metadata"]["uid"], side))

            selector = f"side={side}" if self.split == "labels" else None
            options = {"name": name, "owns": [MAP], "prune": prune, "label_selector": selector}
            controllers.append(controller := operator.controller(OWNER, **options)(handler))
            controller.deleted(deleted)
            if name in self.finalizing:
                controller.finalizer(finalize)
        return controllers

    def settings(self, side):
        settings = {**TIMINGS, **self.shards, "lease_namespace": f"{self.name}-{side}"}
        if self.split == "namespaces":
            settings |= {"namespace": None, "namespace_selector": f"{self.name}={side}"}
        else:
            settings["namespace"] = f"{self.name}-a"
        return settings

    def start(self, side):
        self.declare(operator := Operator(self.name), side)
        self.replicas[side] = self.in_process(operator, **self.settings(side))

    def live(self, owner):
        return self.kube.get(OWNER, owner.name, owner.namespace)

    def selected(self):
        return [owner for owner in self.owners if owner.side in self.sides]

    def stored(self, owner):
        """Each child that there should be, with its name and the live object."""
        for suffix, child in owner.children.items():
            name = f"{owner.name}-{suffix}"
            yield child, name, self.kube.get(MAP, name, owner.namespace)

    # What can happen.

    def create(self, _=None):
        self.made += 1
        side = self.rng.choice(self.sides)
        namespace = self.rng.choice(list(self.spaces))
        if self.split == "namespaces":
            side = self.spaces[namespace]
        else:
            namespace = f"{self.name}-a"
        meta = {"name": f"web-{self.made:02}", "namespace": namespace, "labels": {"side": side}}
        head = {"apiVersion": "writes.example.com/v1", "kind": "Owner", "metadata": meta}
        spec = {"round": 0, **{name: {} for name in self.prunes}}
        uid = self.kube.create(head | {"spec": spec})["metadata"]["uid"]
        self.owners.append(Owner(meta["name"], namespace, side, uid, spec))
        self.ever_had.add((uid, side))

    def edit(self, owner):
        """One controller's children at a time: of two that run, either may be the first."""
        rng, name = self.rng, self.rng.choice(list(self.prunes))
        before = owner.spec[name]
        ways = {suffix: rng.choice(WAYS) for suffix in "xyz"}
        for suffix, child in owner.children.items():
            # To create it only if it is missing would write nothing, and so claim nothing.
            if ways[suffix] == "create" and name not in child.created_by:
                ways[suffix] = None
        owner.spec[name] = {
            suffix: [way, rng.sample("pqr", rng.randint(1, 3))]
            for suffix, way in ways.items()
            if way is not None
        }
        owner.spec["round"] += 1
        # When the other stops waiting, it prunes what it had to leave.
        resumed, owner.spec["waits"] = owner.spec.get("waits"), rng.choice([None] * 4 + [name])
        if resumed not in (None, name):
            owner.spec[name], owner.spec["waits"], name = before, None, resumed
        print(f"  {owner.spec}")
        step = {"op": "add", "path": "/spec", "value": owner.spec}
        self.kube.patch(OWNER, owner.name, [step], owner.namespace)
        head = {"metadata": {"name": owner.name, "namespace": owner.namespace}}
        for controller in [self.recorded[list(self.prunes).index(name)], *self.recorded * 2]:
            self.recorder.run(controller, head | {"spec": owner.spec})
        self.expect(owner, name)

    def expect(self, owner, name):
        for suffix in "xyz":
            way = owner.spec[name].get(suffix, [""])[0]
            if way == "keep" or (not way and owner.spec["waits"] == name):
                continue
            if way and suffix not in owner.children:
                owner.children[suffix] = Child(created_by={name} if "create" in way else set())
            if (child := owner.children.get(suffix)) is None:
                continue
            if way not in ("", "create"):
                child.applied_by.add(name)
            elif self.prunes[name] and owner.spec["waits"] != name and name in child.applied_by:
                child.applied_by.remove(name)
                child.created_by -= set() if way else {name}
            if not child.applied_by and not child.created_by:
                del owner.children[suffix]

    def foreign_write(self, owner):
        for child, name, _ in self.stored(owner):
            self.kube.patch(MAP, name, {"data": {"theirs": "1"}}, owner.namespace)
            self.recorder.get(MAP, name, owner.namespace).setdefault("data", {})["theirs"] = "1"
            child.foreign = True
        if not owner.foreign:
            self.set_finalizers(owner, lambda present: [*present, FOREIGN])
            owner.foreign = True

    def strip_finalizers(self, owner):
        if owner.side in self.replicas:
            self.set_finalizers(owner, lambda present: [FOREIGN] * (FOREIGN in present))

    def set_finalizers(self, owner, change):
        present = self.live(owner)["metadata"].get("finalizers", [])
        edit = {"metadata": {"finalizers": change(present)}}
        self.kube.patch(OWNER, owner.name, edit, owner.namespace)

    def move(self, owner):
        side = "b" if owner.side == "a" else "a"
        moved = [owner]
        if self.split == "namespaces":
            self.kube.patch(SPACE, owner.namespace, {"metadata": {"labels": {self.name: side}}})
            self.spaces[owner.namespace] = side
            moved = [one for one in self.owners if one.namespace == owner.namespace]
        elif self.split == "labels":
            edit = {"metadata": {"labels": {"side": side}}}
            self.kube.patch(OWNER, owner.name, edit, owner.namespace)
        else:
            return
        for one in moved:
            one.side = side
            self.ever_had.add((one.uid, side))

    def delete(self, owner):
        self.kube.delete(OWNER, owner.name, owner.namespace)
        if down := owner.side not in self.replicas:
            for side in list(self.replicas):
                self.restart_side(side)
            assert not self.finalizing or self.live(owner), "it went with no installation running"
            self.start(owner.side)
        print(f"  while its installation was {'down' if down else 'up'}")
        if self.finalizing and "x" in owner.children:
            self.collect(f"{owner.name}-x", owner.namespace)
        if owner.foreign:
            wait_for(lambda: self.live(owner)["metadata"]["finalizers"] == [FOREIGN])
            self.set_finalizers(owner, lambda present: [])
        wait_for(lambda: self.live(owner) is None)
        assert {(owner.uid, name) for name in self.finalizing} <= self.finalized
        self.owners.remove(owner)

    def collect(self, name, namespace):
        """As the garbage collector ends a foreground deletion."""
        wait_for(lambda: self.kube.get(MAP, name, namespace)["metadata"].get("finalizers"))
        self.kube.patch(MAP, name, {"metadata": {"finalizers": None}}, namespace)

    def restore(self, owner):
        """As from a backup. It loses who wrote which field."""
        for child, name, _ in self.stored(owner):
            self.kube.patch(MAP, name, {"metadata": {"managedFields": [{}]}}, owner.namespace)
            child.restored = True
        self.edit(owner)

    def restart(self, owner):
        self.replicas.pop(side := owner.side).stop()
        meanwhile = self.rng.choice([self.edit, self.delete, self.restore, self.move, None])
        if meanwhile is not None:
            print(f"  meanwhile: {meanwhile.__name__}")
            meanwhile(owner)
        if meanwhile in (self.edit, self.restore):
            self.start_as_planned(side)
        elif side not in self.replicas:
            self.start(side)

    def start_as_planned(self, side):
        """The installation changes the children that a plan lists, in the fields that it lists."""

        def children():
            found = (obj for space in self.spaces for obj in self.kube.list(MAP, space))
            return {str(key_of(obj)): obj for obj in found}

        def changes(before, after):
            found = dict.fromkeys(after.keys() - before.keys(), "create")
            found |= dict.fromkeys(before.keys() - after.keys(), "prune")
            for name in before.keys() & after.keys():
                if fields := differences(before[name], after[name]):
                    found[name] = {one.path for one in fields}
            return found

        before, planned = children(), asyncio.run(self.planned(side))
        assert children() == before
        self.start(side)
        self.check()
        wait_for(lambda: changes(before, children()) == planned, message=str(planned))

    async def planned(self, side):
        self.declare(operator := Operator(self.name, **self.settings(side)), side)
        client = DryRunClient(Credentials(Source.from_kubeconfig(self.kubeconfig)))
        session = Session(plan_of(operator), client, None)
        await session.run((), (), lambda done, total: None)
        await client.close()
        found = {}
        for change in (one for obj in findings_of(session) for one in obj.changes):
            if change.kind == MAP and change.action != "update":
                found[change.object] = change.action
            elif change.kind == MAP and not isinstance(
                known := found.get(change.object, set()), str
            ):
                found[change.object] = known | {one.path for one in change.fields}
        return found

    def restart_side(self, side):
        self.replicas.pop(side).stop()
        self.start(side)
        self.replicas[side].wait_idle()

    # What must hold.

    def check(self):
        for owner in self.selected():
            wait_for(lambda owner=owner: self.has_converged(owner), interval=0.01)
        for replica in self.replicas.values():
            replica.wait_idle()
        for owner in self.owners:
            assert (FOREIGN in self.live(owner)["metadata"].get("finalizers", ())) == owner.foreign
            for child, name, live in self.stored(owner):
                child.uid = child.uid or live["metadata"]["uid"]
                assert live["metadata"]["uid"] == child.uid, f"the wanted child {name} was replaced"
                assert "deletionTimestamp" not in live["metadata"]
                child.once = child.once or live.get("binaryData", {}).get("once")
                assert live.get("binaryData", {}).get("once") == child.once
                assert not child.foreign or "theirs" in live["data"]
                assert {f"{one}-password" for one in child.created_by} <= set(
                    live.get("binaryData", ())
                )
        assert self.hooked <= self.ever_had, "a deleted hook ran for another installation's object"

    def has_converged(self, owner):
        live = self.live(owner)
        assert live.get("status") == dict.fromkeys(self.prunes, owner.spec["round"])
        ours = {f"{self.name}.rayconcile.io/{name}" for name in self.finalizing}
        assert set(live["metadata"].get("finalizers", ())) - {FOREIGN} == ours
        children = {one["metadata"]["name"]: one for one in self.kube.list(MAP, owner.namespace)}
        for suffix in "xyz":
            name, expected = f"{owner.name}-{suffix}", owner.children.get(suffix)
            real, recorded = children.get(name), self.recorder.get(MAP, name, owner.namespace)
            assert bool(real) == bool(recorded) == bool(expected), name
            if expected and not expected.restored:
                assert content(real) == content(recorded), name
        return True


def content(child):
    return (
        child.get("data"),
        sorted(child.get("binaryData", ())),
        child["metadata"].get("annotations"),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_lost_and_the_recorder_agrees(control_plane, owner_kind, kube, in_process, seed):
    draw = Draw(seed, kube, in_process, control_plane.kubeconfig)
    for side in draw.sides:
        draw.start(side)
    steps = [draw.edit] * 9 + [draw.restart] * 3 + [draw.foreign_write, draw.move] * 2
    steps += [draw.create, draw.delete, draw.strip_finalizers]
    for _ in range(25):
        owner = draw.rng.choice(draw.selected() or [None])
        step = draw.rng.choice(steps) if owner and len(draw.owners) > 1 else draw.create
        if owner is None and draw.owners and draw.rng.random() < 0.5:
            step, owner = draw.move, draw.rng.choice(draw.owners)
        print(step.__name__, owner and f"{owner.name} on side {owner.side}")
        step(owner)
        draw.check()
