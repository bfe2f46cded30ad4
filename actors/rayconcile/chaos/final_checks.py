"""What must hold once faults stop: objects converge, finalizers complete, and nothing is left."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator

import psutil

from rayconcile.api.maps import batches
from rayconcile.backends.reaper import session_members
from rayconcile.chaos.history import Rule, Violation
from rayconcile.chaos.testbed import Testbed
from rayconcile.testing.wait import wait_for


def unconverged(testbed: Testbed) -> list[Violation]:
    testbed.churn.pause()

    def problems() -> Iterator[str]:
        testbed.churn.restore()
        yield from _terminating(testbed)
        yield from _behind(testbed)
        if not testbed.holders():
            yield "no replica leads"
            return
        kinds = (kind for slot in testbed.slots for kind in slot.replica.status()["kinds"])
        working = (kind for kind in kinds if kind["term"] is not None)
        for controller in (one for kind in working for one in kind["controllers"]):
            yield from (f"{one['object']} fails: {one['error']}" for one in controller["failing"])

    return _lasting(testbed, "convergence", problems)


def bad_checkpoints(testbed: Testbed) -> list[Violation]:
    """A result that is there twice was stored by two runs that overlapped, or was computed anew."""
    problems, counts = [], Counter[tuple[str, str]]()
    owner = batches.OWNER_LABEL
    for part in testbed.kube.list("v1/ConfigMap", label_selector=owner, all_namespaces=True):
        meta = part["metadata"]
        labels, [reference] = meta["labels"], meta["ownerReferences"]
        title = f"the checkpoint {labels[batches.NAME_LABEL]} of {reference['name']}"
        for key, text in (part.get("data") or {}).items():
            entries = batches.unpack(key, text)
            problems += [] if entries else [f"{title} has a damaged batch in {meta['name']}"]
            counts.update((title, f"{labels} {entry}") for entry in entries)
    repeats = Counter(title for (title, _), count in counts.items() if count > 1)
    problems += [f"{title} holds {count} results twice" for title, count in repeats.items()]
    return [Violation("checkpoint", time.monotonic(), problem) for problem in problems]


def unfinalized(testbed: Testbed) -> list[Violation]:
    """Delete every sample. Each object that ever got a finalizer must have had it run."""
    churn = testbed.churn
    uids = set(churn.floors) - churn.forced
    for sample in churn.primaries:
        churn.delete(sample)
    if stuck := _lasting(testbed, "finalizer", lambda: _terminating(testbed)):
        return stuck
    # An object that leaves a selector is released without its finalizer.
    bound = {s.name for s in testbed.plan.controllers if s.finalizers and not s.has_selector}
    runs = [run for run in testbed.record.runs() if run.controller in bound and run.uid in uids]
    reconciled = {(run.controller, run.uid): run for run in runs if run.hook == "reconcile"}
    finalized = {
        (r.controller, r.uid) for r in runs if r.hook == "finalizer" and r.outcome == "done"
    }
    return [
        Violation("finalizer", run.start, f"{run.object} went before {run.controller} finalized it")
        for key, run in reconciled.items()
        if key not in finalized
    ]


def leftovers(testbed: Testbed) -> list[Violation]:
    """Stop the replicas as a user would, and see what remains on the Ray cluster."""
    replicas = {slot.name: slot.replica for slot in testbed.slots}
    testbed.slots = []
    for replica in replicas.values():
        if replica.returncode is None:
            psutil.Process(replica.pid).terminate()

    def problems() -> Iterator[str]:
        for name, replica in replicas.items():
            yield from (f"process {pid} of {name} remains" for pid in session_members(replica.pid))
        for pid in testbed.ray_pids():
            with contextlib.suppress(psutil.NoSuchProcess):
                title = " ".join(psutil.Process(pid).cmdline()).strip()
                if title.startswith("ray::") and not title.startswith(_RAYS_OWN):
                    yield f"{title} remains, as process {pid}"

    return _lasting(testbed, "leftover", problems)


_RAYS_OWN = ("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent")


def _lasting(
    testbed: Testbed, rule: Rule, problems: Callable[[], Iterator[str]]
) -> list[Violation]:
    """The problems that do not go away."""

    def gone() -> bool:
        if found := list(problems()):
            raise AssertionError(*found)
        return True

    try:
        wait_for(gone, testbed.setup.patience)
    except AssertionError as error:
        details = (error.__cause__ or error).args
        return [Violation(rule, time.monotonic(), str(detail)) for detail in details]
    return []


def _terminating(testbed: Testbed) -> Iterator[str]:
    for sample in testbed.churn.primaries:
        meta = (testbed.churn.live(sample) or {}).get("metadata", {})
        if "deletionTimestamp" in meta:
            finalizers = ", ".join(meta.get("finalizers", ()))
            yield f"{sample.kind.name} {sample.name} is still held by {finalizers}"


def _behind(testbed: Testbed) -> Iterator[str]:
    """Objects whose last change no successful run has seen. A gate may rightly hide a change."""
    floors, scope = testbed.churn.floors, _watched_namespaces(testbed)
    seen = {
        (run.controller, run.uid)
        for run in testbed.record.runs()
        if run.hook == "reconcile"
        and run.outcome in ("done", "requeue")
        and run.version >= floors.get(run.uid, 0)
    }
    for spec in (spec for spec in testbed.plan.controllers if spec.gate is None):
        for obj in testbed.kube.list(
            spec.kind, field_selector=spec.field_selector, all_namespaces=True
        ):
            meta = obj["metadata"]
            if scope is not None and "namespace" in meta and meta["namespace"] not in scope:
                continue
            selected = spec.label_selector is None or spec.label_selector.matches(obj)
            if selected and meta["uid"] in floors and (spec.name, meta["uid"]) not in seen:
                yield f"{spec.name} has not reconciled the last change to {meta['name']}"


def _watched_namespaces(testbed: Testbed) -> Collection[str] | None:
    """`None` for all."""
    settings = testbed.plan.settings
    if settings.namespace_selector is None:
        return settings.named_namespaces or None
    chosen = testbed.kube.list("v1/Namespace", label_selector=settings.namespace_selector)
    return {one["metadata"]["name"] for one in chosen}
