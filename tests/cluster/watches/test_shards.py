"""Several replicas that each work their shards, against the real API server."""

import asyncio
import threading
from collections import Counter

import pytest

from rayconcile import KeyFrom, Operator, Watch
from rayconcile.components import Watcher
from rayconcile.leader.fence import REFUSAL, fence_manifests
from rayconcile.leader.shard_table import Layout, Table
from rayconcile.testing import wait_for

WIDGET, MAP, SECRET = "watches.example.com/v1/Widget", "v1/ConfigMap", "v1/Secret"
ACCOUNT, LEASE = "v1/ServiceAccount", "coordination.k8s.io/v1/Lease"
TIMINGS = {"lease_duration": 5, "renew_deadline": 4, "retry_period": 0.3}
NAMES = [f"build-{number}" for number in range(10, 50)]


class World:
    """Each Widget gets a child, and a status that says who ran it and what it saw."""

    def __init__(self, kube, in_process):
        self.kube, self._in_process, self.runs, self.deleted = kube, in_process, [], []

    def start(self, who, kubeconfig=None, wait=True, **settings):
        operator = Operator("sharded")

        @operator.controller(WIDGET, owns=[MAP], watches=[Watch(SECRET)])
        async def widget(obj, ctx):
            name = obj["metadata"]["name"]
            self.runs.append((name, who, ctx.shard, ctx.term))
            await ctx.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}})
            ctx.set_status(who=who, term=ctx.term, secrets=len(await ctx.cache.list(SECRET)))
            if obj["spec"].get("census"):
                accepted = [await ctx.enqueue(other) for other in NAMES if other != name]
                ctx.set_status(all=len(await ctx.cache.list(WIDGET)), accepted=sum(accepted))

        widget.deleted(lambda obj, ctx: self.deleted.append(obj["metadata"]["name"]))
        settings = {"shards": 8, **TIMINGS, **settings}
        return self._in_process(operator, kubeconfig, wait, **settings)

    def table(self):
        return Table.in_force(self.kube.get(LEASE, "sharded"))

    def statuses(self):
        return {obj["metadata"]["name"]: obj.get("status", {}) for obj in self.kube.list(WIDGET)}

    def settles(self, owners):
        """Until shares are even, and each object has run in its shard's present term."""

        def settled():
            table = self.table()
            assert table is not None and not table.draining
            layout = Layout(int(table.layout.split()[0]), "object")
            shares = Counter(entry.owner for entry in table.entries.values())
            assert (len(shares), shares.total()) == (owners, layout.count)
            assert max(shares.values()) - min(shares.values()) <= 1
            for name, status in self.statuses().items():
                entry = table.entries[layout.shard_of(self.kube.namespace, name)]
                assert status.get("term") == entry.term
            return table

        return wait_for(settled)

    def terms_only_rose(self):
        latest = {}
        for name, who, _, term in self.runs:
            assert latest.setdefault(name, (term, who)) == (term, who) or term > latest[name][0]
            latest[name] = (term, who)
        return True


@pytest.fixture
def world(kube, make, fault_proxy, in_process):
    for name in NAMES:
        make(WIDGET, name, spec={"size": 1})
    return World(kube, in_process)


def test_replicas_share_the_objects_and_each_stores_and_wakes_its_own(world, kube, make):
    replicas = {who: world.start(who) for who in "abc"}
    world.settles(owners=3)
    shares = Counter(status["who"] for status in world.statuses().values())

    def stored(replica):
        return [watch.objects for watch in replica.kinds()[0].watches[:2]]

    wait_for(lambda: all(stored(one) == [shares[who]] * 2 for who, one in replicas.items()))
    for name in NAMES:
        kube.delete(MAP, name)
    wait_for(lambda: len(kube.list(MAP)) == len(NAMES))
    make(SECRET, "news")
    wait_for(lambda: {status["secrets"] for status in world.statuses().values()} == {1})
    kube.patch(WIDGET, NAMES[0], {"spec": {"census": True}})
    census = wait_for(lambda: "all" in (status := world.statuses()[NAMES[0]]) and status)
    assert (census["all"], census["accepted"]) == (len(NAMES), shares[census["who"]] - 1)

    kept = {name for name, status in world.statuses().items() if status["who"] != "a"}
    before = world.statuses()
    replicas["a"].stop()
    world.settles(owners=2)
    assert all(world.statuses()[name]["term"] == before[name]["term"] for name in kept)
    assert world.terms_only_rose() and world.deleted == []
    kube.delete(WIDGET, NAMES[1])
    assert wait_for(lambda: world.deleted) == [NAMES[1]]


def test_a_leader_that_is_cut_off_loses_its_shards_and_its_held_write_is_refused(
    world, kube, fault_proxy, namespace
):
    kube.apply(fence_manifests("sharded", namespace, sharded=True))
    world.start("a", fault_proxy.kubeconfig, fence="server")
    world.settles(owners=1)
    other = world.start("b", fence="server")
    world.settles(owners=2)
    with fault_proxy.hold(is_write=True, is_lease=False) as held:
        name = next(name for name, status in world.statuses().items() if status["who"] == "a")
        kube.patch(WIDGET, name, {"spec": {"census": True}})
        held.wait()
        with fault_proxy.blackhole(is_lease=True):
            world.settles(owners=1)
            late = held.release()
    assert {(one.status, REFUSAL.encode() in one.response) for one in late} == {(403, True)}
    assert other.kinds()[0].lapsed_grants == 0
    world.settles(owners=2)
    assert world.terms_only_rose()


def test_a_policy_that_was_written_without_shards_is_named_as_the_cause(world, kube, namespace):
    kube.apply(fence_manifests("sharded", namespace))
    membership = world.start("a", wait=False, fence="server").leadership.shards.membership
    wait_for(lambda: "was written without shards" in (membership.problem or ""))
    assert world.runs == []


def test_references_indexes_pruning_and_finalizers_work_in_several_namespaces_after_a_move(
    kube, make, new_namespace, in_process
):
    spaces, finalized = [new_namespace("one"), new_namespace("two")], []
    places = [(space, name) for space in spaces for name in NAMES[:8]]
    for space, name in places:
        make(WIDGET, name, namespace=space, spec={"secret": "key", "child": "old"})

    def start(who):
        operator = Operator("sharded")
        operator.index(WIDGET, "secret", lambda obj: [obj["spec"]["secret"]])
        watches = [
            Watch(SECRET, referenced_by="spec.secret"),
            Watch(ACCOUNT, key_from=KeyFrom(label="for"), broadcast=False),
        ]

        @operator.controller(WIDGET, owns=[MAP], watches=watches, prune=True)
        async def widget(obj, ctx):
            child = {"name": f"{obj['metadata']['name']}-{obj['spec']['child']}"}
            await ctx.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": child})
            ctx.set_status(
                who=who,
                secrets=len(await ctx.cache.list(SECRET)),
                accounts=len(await ctx.cache.list(ACCOUNT)),
                peers=len(await ctx.cache.list(WIDGET, index=("secret", "key"))),
            )

        widget.finalizer(lambda obj, ctx: finalized.append(obj["metadata"]["uid"]))
        own = {"namespace": None, "namespaces": spaces, "lease_namespace": kube.namespace}
        return in_process(operator, shards=8, **own, **TIMINGS)

    def listed(kind):
        return [obj for space in spaces for obj in kube.list(kind, namespace=space)]

    def shown(field):
        return [obj.get("status", {}).get(field) for obj in listed(WIDGET)]

    start("a")
    wait_for(lambda: set(shown("who")) == {"a"})
    start("b")
    wait_for(lambda: set(shown("who")) == {"a", "b"})
    assert set(shown("peers")) == {8}
    for space in spaces:
        make(SECRET, "key", namespace=space)
    wait_for(lambda: set(shown("secrets")) == {1})
    for space, name in places:
        make(ACCOUNT, name, namespace=space, labels={"for": name})
    wait_for(lambda: min(shown("accounts")) > 0)
    for space, name in places:
        kube.patch(WIDGET, name, {"spec": {"child": "new"}}, namespace=space)
    wait_for(lambda: [obj["metadata"]["name"][-3:] for obj in listed(MAP)] == ["new"] * 16)
    uids = {obj["metadata"]["uid"] for obj in listed(WIDGET)}
    assert finalized == []
    for space, name in places:
        kube.delete(WIDGET, name, namespace=space)
    wait_for(lambda: not listed(WIDGET))
    assert set(finalized) == uids


def test_a_shard_waits_for_its_last_run_and_what_changes_meanwhile_is_not_lost(
    world, kube, in_process
):
    layout, may_end, running = Layout(2, "object"), threading.Event(), set()
    slow, changed, doomed, *_ = (one for one in NAMES if layout.shard_of(kube.namespace, one))

    def start(who):
        operator = Operator("sharded")

        @operator.controller(WIDGET)
        async def widget(obj, ctx):
            while obj["spec"].get("slow") and not may_end.is_set():
                running.add(who)
                await asyncio.sleep(0.02)
            ctx.set_status(who=who, term=ctx.term, size=obj["spec"]["size"])

        widget.finalizer(lambda obj, ctx: world.deleted.append((obj["metadata"]["name"], who)))
        return in_process(operator, None, False, shards=2, cancel_grace=60, **TIMINGS)

    first = start("a")
    world.settles(owners=1)
    kube.patch(WIDGET, slow, {"spec": {"slow": True}})
    wait_for(lambda: running)
    start("b")
    kept = sum(not layout.shard_of(kube.namespace, name) for name in NAMES)
    wait_for(lambda: first.kinds()[0].watches[0].objects == kept)
    for name in (slow, changed):
        kube.patch(WIDGET, name, {"spec": {"size": 2}})
    kube.delete(WIDGET, doomed)
    assert (world.table().draining, running) == ({1}, {"a"})
    may_end.set()
    world.settles(owners=2)
    statuses = world.statuses()
    assert {(statuses[name]["who"], statuses[name]["size"]) for name in (slow, changed)} == {
        ("b", 2)
    }
    assert doomed not in statuses and set(world.deleted) == {(doomed, "b")}


def test_what_an_authors_watcher_reported_before_its_shard_came_still_runs(world, kube, in_process):
    objects = kube.list(WIDGET)

    class Once(Watcher):
        async def run(self):
            await self.wiring.feed.replace(objects)
            await asyncio.Event().wait()

    def start():
        operator = Operator("sharded")
        operator.register(Once)

        @operator.controller(WIDGET)
        async def widget(obj, ctx):
            ctx.set_status(term=ctx.term)

        return in_process(operator, shards=4, **TIMINGS)

    first, _ = start(), start()
    world.settles(owners=2)
    first.stop()
    world.settles(owners=1)


def test_terms_rise_across_a_deleted_lease(world, kube):
    world.start("a"), world.start("b")
    before = world.settles(owners=2)
    kube.delete(LEASE, "sharded")
    wait_for(lambda: (table := world.table()) and table.entries and table != before)
    after = world.settles(owners=2)
    assert min(entry.term for entry in after.entries.values()) > before.version
    assert world.terms_only_rose()


def test_replicas_that_disagree_wait_and_take_over_in_turn(world):
    def waits(replica):
        return wait_for(lambda: replica.leadership.elector.disagreement)

    plain = world.start("plain", shards=1)
    wait_for(lambda: {status.get("who") for status in world.statuses().values()} == {"plain"})
    four = world.start("four", wait=False, shards=4)
    assert "shards=4 by object (sha256), and those at work have shards=1" in waits(four)
    plain.stop()
    world.settles(owners=1)
    eight = world.start("eight", wait=False)
    waits(eight)
    four.stop()
    wait_for(lambda: world.table().layout == "8 by object (sha256)")
    world.settles(owners=1)
    waits(world.start("again", wait=False, shards=1))
    eight.stop()
    wait_for(lambda: {status["who"] for status in world.statuses().values()} == {"again"})
    annotations = world.kube.get(LEASE, "sharded")["metadata"]["annotations"]
    assert list(annotations) == ["rayconcile.io/selections"]
    order = [who for _, who, _, _ in world.runs]
    assert order == sorted(order, key=["plain", "four", "eight", "again"].index)
    assert world.terms_only_rose()
