"""`Waiting`, the `Ready` condition, `keep`, `delete_children`, and the Events of long runs."""

import asyncio
import contextlib
import threading

import pytest

from rayconcile import ApiError, Operator, Requeue, TerminalError, Waiting, Watch, require_ready
from rayconcile.reconcile import polling
from rayconcile.testing import wait_for

OWNER, MAP, CLAIM = "writes.example.com/v1/Owner", "v1/ConfigMap", "v1/PersistentVolumeClaim"
HEAD = {"apiVersion": "writes.example.com/v1", "kind": "Owner", "metadata": {"name": "web-01"}}


def config_map(name, **metadata):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, **metadata}}


def claim():
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    head = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}}
    return head | {"spec": spec}


class Bench:
    def __init__(self, kube, proxy, in_process):
        self.kube, self.proxy, self._in_process = kube, proxy, in_process
        self.operator, self.runs = Operator("steps"), 0

    def controller(self, **options):
        return self.operator.controller(OWNER, name="main", ready_condition=True, **options)

    def start(self, spec=(), **settings):
        self.kube.create(HEAD | {"spec": dict(spec)})
        self.replica = self._in_process(self.operator, self.proxy.kubeconfig, **settings)

    def change(self, **spec):
        self.kube.patch(OWNER, "web-01", {"spec": spec})

    def ready(self):
        (condition,) = wait_for(lambda: self.kube.get(OWNER, "web-01").get("status"))["conditions"]
        return condition["status"], condition["reason"], condition["message"]

    def names(self):
        return sorted(one["metadata"]["name"] for one in self.kube.list(MAP))

    def events(self):
        return {one["reason"]: one["count"] for one in self.kube.events(HEAD)}

    def explained(self):
        return self.replica.explain("web-01")[0]


@pytest.fixture
def bench(owner_kind, kube, fault_proxy, in_process):
    return Bench(kube, fault_proxy, in_process)


@pytest.mark.parametrize("form", ["async", "plain", "task group", "returned"])
def test_waiting_prunes_nothing_and_counts_no_failure(bench, form):
    def step(obj):
        if obj["spec"]:
            with contextlib.suppress(Exception):
                raise Waiting("for approval", reason="Unapproved")

    async def in_task(obj):
        step(obj)

    async def awaited(obj, ctx):
        ctx.set_status(seen=len(obj["spec"]))
        if form == "returned" and obj["spec"]:
            return Waiting("for approval", reason="Unapproved")
        async with asyncio.TaskGroup() as group:
            group.create_task(in_task(obj)) if form == "task group" else step(obj)
        await ctx.apply(config_map("child"))

    def plain(obj, ctx):
        ctx.set_status(seen=len(obj["spec"]))
        step(obj)
        ctx.apply(config_map("child"))

    bench.controller(owns=[MAP], prune=True)(plain if form == "plain" else awaited)
    bench.start()
    wait_for(lambda: bench.ready() == ("True", "Reconciled", ""))
    bench.change(hold=True)
    wait_for(lambda: bench.ready() == ("False", "Unapproved", "for approval"))
    shown = wait_for(lambda: bench.explained().waits_for and bench.explained())
    assert (shown.state, shown.waits_for, shown.failures) == ("waiting", "for approval", 0)
    assert bench.kube.get(OWNER, "web-01")["status"]["seen"] == 1
    assert (bench.names(), bench.events()) == (["child"], {})


@pytest.mark.parametrize("watched", [True, False])
def test_a_waiting_object_polls_only_if_nothing_watches(bench, monkeypatch, watched):
    monkeypatch.setattr(polling, "POLL", 0.05)

    @bench.controller(owns=[CLAIM] * watched)
    async def main(obj, ctx):
        bench.runs += 1
        require_ready(await ctx.apply(claim()))

    bench.start()
    if watched:
        # The second run is for the child's own creation.
        wait_for(lambda: bench.runs == 2)
        bench.replica.wait_idle()
        before = len(bench.proxy.requests(is_lease=False))
        renewals = len(bench.proxy.requests(is_lease=True))
        wait_for(lambda: len(bench.proxy.requests(is_lease=True)) > renewals + 1)
        assert len(bench.proxy.requests(is_lease=False)) == before
        assert (bench.runs, bench.explained().next_run_in) == (2, None)
    else:
        wait_for(lambda: bench.runs > 5)
    assert (
        bench.ready()[2] == "PersistentVolumeClaim data is not ready: it is not bound to a volume"
    )
    bench.kube.patch(CLAIM, "data", {"status": {"phase": "Bound"}}, subresource="status")
    wait_for(lambda: bench.ready()[0] == "True")


@pytest.mark.parametrize("when", ["in mid-run", "later"])
def test_an_annotation_wakes_a_waiting_object(bench, when):
    def approve():
        bench.kube.patch(OWNER, "web-01", {"metadata": {"annotations": {"approved": "yes"}}})

    @bench.controller()
    async def main(obj, ctx):
        if "annotations" not in obj["metadata"]:
            if when == "in mid-run":
                await asyncio.to_thread(approve)
                while "annotations" not in (await ctx.cache.list(OWNER))[0]["metadata"]:
                    await asyncio.sleep(0.01)
            raise Waiting("for approval")

    bench.start()
    if when == "later":
        wait_for(lambda: bench.explained().waits_for)
        approve()
    wait_for(lambda: bench.ready()[0] == "True")


@pytest.mark.parametrize(("names", "polls"), [(["data"], False), (["other"], True)])
def test_a_watch_spares_the_poll_only_if_it_wakes_this_owner(bench, names, polls):
    @bench.controller(watches=[Watch(CLAIM, referenced_by="spec.claims")])
    async def main(obj, ctx):
        require_ready(await ctx.apply(claim()))

    bench.start({"claims": names})
    wait_for(lambda: bench.explained().waits_for)
    wait_for(lambda: bench.explained().state == "waiting")
    wait_for(lambda: (bench.explained().next_run_in is not None) == polls)


def test_two_waiting_controllers_do_not_keep_each_other_busy(bench):
    for name in ("one", "two"):

        @bench.operator.controller(OWNER, name=name)
        async def handler(obj, ctx, name=name):
            bench.runs += 1
            ctx.set_status(**{name: bench.runs})
            raise Waiting("for ever")

    bench.start()
    wait_for(lambda: any((one.next_run_in or 0) > 0.6 for one in bench.replica.explain("web-01")))
    assert bench.runs < 25


def test_ready_follows_each_way_to_end(bench):
    @bench.controller()
    async def main(obj, ctx):
        ctx.record_event(f"Ran{obj['metadata']['generation']}", "")
        match obj["spec"].get("end"):
            case "error":
                raise ValueError("no database")
            case "terminal":
                raise TerminalError("bad spec")
            case "requeue":
                return Requeue("1h")
            case "own":
                ctx.set_condition("Ready", False, "Mine")
                await ctx.flush_status()
            case "after" if ctx.event == "modified" and (runs := bench.runs) < 2:
                bench.runs = runs + 1
                raise Waiting("a moment", after=0.01)

    bench.start()
    for generation, (end, expected) in enumerate(
        [
            ("requeue", ("True", "Reconciled", "")),
            ("error", ("False", "ReconcileFailed", "ValueError: no database")),
            ("terminal", ("False", "ReconcileFailed", "bad spec")),
            ("own", ("False", "Mine", "")),
            ("after", ("True", "Reconciled", "")),
        ],
        start=2,
    ):
        wait_for(lambda n=generation: f"Ran{n - 1}" in bench.events())
        bench.change(end=end)
        wait_for(lambda n=generation: f"Ran{n}" in bench.events())
        wait_for(lambda expected=expected: bench.ready() == expected)
    assert bench.runs == 2


def test_keep_spares_children_and_excuses_a_failed_apply(bench):
    @bench.controller(owns=[MAP], prune=True)
    async def main(obj, ctx):
        for name in obj["spec"]["apply"]:
            await ctx.apply(config_map(name))
        if obj["spec"].get("break"):
            with contextlib.suppress(ApiError):
                await ctx.apply(config_map("b") | {"data": {"not a key": ""}})
        for name in obj["spec"].get("keep", ()):
            ctx.keep(MAP, name or None)
        ctx.set_status(seen=obj["metadata"]["generation"])

    def after(**spec):
        bench.change(**spec)
        generation = bench.kube.get(OWNER, "web-01")["metadata"]["generation"]
        wait_for(lambda: bench.kube.get(OWNER, "web-01")["status"]["seen"] == generation)
        bench.replica.wait_idle()
        return bench.names()

    bench.start({"apply": list("abcd")})
    wait_for(lambda: bench.names() == list("abcd"))
    assert after(apply=[], keep=[""]) == list("abcd")
    assert after(keep=list("abc")) == list("abc")
    assert after(keep=["a"], **{"break": True}) == list("abc")
    assert after(keep=["a", "b"]) == list("ab")


@pytest.mark.parametrize("orphan", [False, True])
def test_delete_children_deletes_only_this_owners(bench, kube, orphan):
    far = f"{kube.namespace}-far"
    kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": far}})

    @bench.controller(owns=[MAP])
    def main(obj, ctx):
        name = obj["metadata"]["name"]
        ctx.apply(config_map(name))
        ctx.apply(config_map(name, namespace=far))

    @main.finalizer
    def teardown(obj, ctx):
        ctx.delete_children(MAP, "foreign")
        ctx.delete_children(MAP)

    def going():
        found = [*kube.list(MAP), *kube.list(MAP, far)]
        return [one["metadata"] for one in found if "deletionTimestamp" in one["metadata"]]

    kube.create(config_map("foreign"))
    kube.create(HEAD | {"metadata": {"name": "web-02"}})
    bench.start(namespace=None, namespaces=[kube.namespace, far])
    wait_for(lambda: len(kube.list(MAP, far)) == 2)
    policy = {"propagationPolicy": "Orphan" if orphan else "Background"}
    kube.request("DELETE", kube.endpoint(OWNER).path(kube.namespace, "web-01"), policy)
    if orphan:
        wait_for(lambda: kube.get(OWNER, "web-01")["metadata"]["finalizers"] == ["orphan"])
        assert going() == []
        return
    wait_for(
        lambda: bench.ready()[1:] == ("DeletingChildren", "deleting ConfigMap web-01 and 1 more")
    )
    assert [(one["name"], one["finalizers"]) for one in going()] == [
        ("web-01", ["foregroundDeletion"])
    ] * 2
    # This server has no garbage collector.
    for one in going():
        assert kube.get(OWNER, "web-01")
        kube.patch(MAP, one["name"], {"metadata": {"finalizers": None}}, one["namespace"])
    wait_for(lambda: kube.get(OWNER, "web-01") is None)
    assert bench.names() == ["foreign", "web-02"]


@pytest.mark.parametrize("form", ["async", "plain"])
def test_a_long_run_posts_events_when_it_flushes_and_when_it_is_cancelled(bench, form):
    working = threading.Event()

    async def awaited(obj, ctx):
        if not obj["spec"]:
            ctx.record_event("Started", "")
            await ctx.flush_status()
            ctx.record_event("HalfWay", "")
            working.set()
            await asyncio.Future()

    def plain(obj, ctx):
        if not obj["spec"]:
            ctx.record_event("Started", "")
            ctx.flush_status()
            ctx.record_event("HalfWay", "")
            working.set()
            wait_for(ctx.check)

    bench.controller(cancel_on_change=True)(plain if form == "plain" else awaited)
    bench.start()
    assert working.wait(30)
    assert bench.events() == {"Started": 1}
    bench.change(again=True)
    wait_for(lambda: bench.ready()[0] == "True")
    assert bench.events() == {"Started": 1, "HalfWay": 1}


def test_a_deposed_run_posts_no_event(bench):
    working, ended = threading.Event(), threading.Event()

    @bench.controller()
    async def main(obj, ctx):
        ctx.record_event("HalfWay", "")
        working.set()
        try:
            await asyncio.Future()
        finally:
            ended.set()

    bench.start(lease_duration=3, renew_deadline=2, retry_period=0.2)
    assert working.wait(30)
    bench.proxy.refuse(is_lease=True)
    assert ended.wait(30)
    wait_for(lambda: not bench.replica.controller("main").running)
    assert bench.proxy.requests(path="/events") == []
