"""Whether an object has become what its spec asks for, judged from the object alone.

The rules are those of kstatus. It differs where kstatus calls something done that does not work:
a Job that is still running, a Pod that failed, and an `OnDelete` StatefulSet with no ready Pod.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rayconcile.api.results import FAILED, waiting_for
from rayconcile.kube.kinds import Object
from rayconcile.model.resource import whole_wire

_NO_DEADLINE = 2**31 - 1


@dataclass(frozen=True)
class Health:
    state: Literal["ready", "progressing", "failed", "terminating"]
    message: str = ""

    def __bool__(self) -> bool:
        """So that `if health(obj):` does not pass whatever the state."""
        return self.state == "ready"


_READY = Health("ready")
_UNSEEN = Health("progressing", "its controller has yet to see the latest spec")


def health(obj: Any) -> Health:
    """Judge a dict or a model, such as the answer of `ctx.apply`. `None` is not there yet."""
    if obj is None:
        return Health("progressing", "it does not exist")
    obj = _whole(obj)
    if (obj.get("metadata") or {}).get("deletionTimestamp"):
        return Health("terminating", "it is being deleted")
    view = _View(obj)
    if view.is_stale(view.status):
        return _UNSEEN
    if stalled := view.condition("Stalled", "True"):
        return Health("failed", _said(stalled))
    if reconciling := view.condition("Reconciling", "True"):
        return Health("progressing", _said(reconciling))
    group = obj["apiVersion"].rpartition("/")[0]
    return _RULES.get((group, obj["kind"]), _by_ready_condition)(view)


def require_ready(*objects: Any) -> None:
    """Raise `Waiting` for the first of these that is not ready."""
    for given in objects:
        if given is None:
            raise waiting_for(None, "an object that it needs does not exist")
        if not (found := health(obj := _whole(given))):
            what = f"{obj['kind']} {(obj.get('metadata') or {}).get('name')}"
            if found.state == "failed":
                raise waiting_for(obj, f"{what} has failed: {found.message}", FAILED)
            raise waiting_for(obj, f"{what} is not ready: {found.message}")


def _whole(obj: Any) -> Object:
    if isinstance(obj, list | tuple):
        raise TypeError("give each object by itself, as in require_ready(*objects)")
    wire = obj if type(obj) is dict else whole_wire(obj)
    if not (isinstance(wire, dict) and wire.get("apiVersion") and wire.get("kind")):
        raise TypeError(
            f"cannot judge a {type(obj).__name__} with no apiVersion and kind; "
            "give a whole object, such as the answer of ctx.apply or ctx.get"
        )
    return wire


class _View:
    def __init__(self, obj: Object) -> None:
        self.spec, self.status = (_section(obj, name) for name in ("spec", "status"))
        self.wanted = 1 if self.spec.get("replicas") is None else self.spec["replicas"]
        self._generation = (obj.get("metadata") or {}).get("generation")

    def is_stale(self, holder: Mapping[str, Any]) -> bool:
        """Some controllers write the generation as text, and others a hash in its place."""
        seen = str(holder.get("observedGeneration", ""))
        return seen.isdecimal() and self._generation not in (None, int(seen))

    def condition(self, type: str, status: str | None = None) -> Object | None:
        listed = self.status.get("conditions")
        for one in listed if isinstance(listed, list) else ():
            if isinstance(one, dict) and one.get("type") == type:
                return one if status in (None, str(one.get("status"))) else None
        return None

    def count(self, field: str) -> int:
        return self.status.get(field) or 0

    def shortfall(self, wanted: int, **fields: str) -> Health | None:
        """For the first of these counts of Pods, by its word, that is below `wanted`."""
        if "observedGeneration" not in self.status:
            return _UNSEEN
        for word, field in fields.items():
            if self.count(field) < wanted:
                return Health("progressing", f"{self.count(field)} of {wanted} Pods are {word}")
        return None

    def surplus(self) -> Health:
        extra = self.count("replicas") - self.wanted
        return Health("progressing", f"old Pods still to end: {extra}") if extra > 0 else _READY


def _section(obj: Object, name: str) -> Object:
    return section if isinstance(section := obj.get(name), dict) else {}


def _said(condition: Object) -> str:
    plain = f"{condition['type']} is {condition.get('status')}"
    return str(condition.get("message") or condition.get("reason") or plain)


def _by_ready_condition(view: _View) -> Health:
    if (ready := view.condition("Ready")) is None:
        return _READY
    if view.is_stale(ready):
        return _UNSEEN
    return _READY if view.condition("Ready", "True") else Health("progressing", _said(ready))


def _deployment(view: _View) -> Health:
    progress = view.condition("Progressing") or {}
    if progress.get("reason") == "ProgressDeadlineExceeded":
        return Health("failed", _said(progress))
    counts = {"updated": "updatedReplicas", "available": "availableReplicas"}
    if (short := view.shortfall(view.wanted, **counts, ready="readyReplicas")) is not None:
        refusal = view.condition("ReplicaFailure", "True")
        return Health("progressing", _said(refusal)) if refusal else short
    if not (surplus := view.surplus()):
        return surplus
    # One with no deadline never says that its rollout is over.
    silent = view.spec.get("progressDeadlineSeconds") == _NO_DEADLINE
    rolled_out = silent or progress.get("reason") == "NewReplicaSetAvailable"
    if rolled_out and view.condition("Available", "True"):
        return _READY
    return Health("progressing", "its rollout is not complete")


def _replica_set(view: _View) -> Health:
    if refusal := view.condition("ReplicaFailure", "True"):
        return Health("progressing", _said(refusal))
    short = view.shortfall(view.wanted, available="availableReplicas", ready="readyReplicas")
    return view.surplus() if short is None else short


def _stateful_set(view: _View) -> Health:
    if (short := view.shortfall(view.wanted, ready="readyReplicas")) is not None:
        return short
    strategy = view.spec.get("updateStrategy") or {}
    if strategy.get("type") != "OnDelete":
        spared = (strategy.get("rollingUpdate") or {}).get("partition") or 0
        if (short := view.shortfall(view.wanted - spared, updated="updatedReplicas")) is not None:
            return short
    return view.surplus()


def _daemon_set(view: _View) -> Health:
    short = view.shortfall(
        view.count("desiredNumberScheduled"),
        scheduled="currentNumberScheduled",
        updated="updatedNumberScheduled",
        available="numberAvailable",
        ready="numberReady",
    )
    return _READY if short is None else short


def _job(view: _View) -> Health:
    if failed := view.condition("Failed", "True"):
        return Health("failed", _said(failed))
    if view.condition("Complete", "True"):
        return _READY
    state = "suspended" if view.spec.get("suspend") else "not complete"
    return Health("progressing", f"it is {state}")


def _pod(view: _View) -> Health:
    phase = view.status.get("phase") or "Pending"
    if phase == "Failed":
        return Health("failed", view.status.get("message") or "its containers ended in failure")
    if phase == "Succeeded" or view.condition("Ready", "True"):
        return _READY
    for name in ("initContainerStatuses", "containerStatuses"):
        for container in view.status.get(name) or ():
            waiting = (container.get("state") or {}).get("waiting") or {}
            if waiting.get("reason") == "CrashLoopBackOff":
                return Health("failed", f"its container {container['name']} keeps crashing")
    unmet = view.condition("PodScheduled", "False") or view.condition("Ready")
    return Health("progressing", _said(unmet) if unmet else f"it is {phase}")


def _claim(view: _View) -> Health:
    bound = view.status.get("phase") == "Bound"
    return _READY if bound else Health("progressing", "it is not bound to a volume")


def _service(view: _View) -> Health:
    lacks = view.spec.get("type") == "LoadBalancer" and not view.spec.get("clusterIP")
    return Health("progressing", "it has no cluster IP") if lacks else _READY


def _definition(view: _View) -> Health:
    if refused := view.condition("NamesAccepted", "False"):
        return Health("failed", _said(refused))
    established = view.condition("Established", "True")
    return _READY if established else Health("progressing", "it is not established")


_RULES: dict[tuple[str, str], Callable[[_View], Health]] = {
    ("", "PersistentVolumeClaim"): _claim,
    ("", "Pod"): _pod,
    ("", "Service"): _service,
    ("apiextensions.k8s.io", "CustomResourceDefinition"): _definition,
    ("apps", "DaemonSet"): _daemon_set,
    ("apps", "Deployment"): _deployment,
    ("apps", "ReplicaSet"): _replica_set,
    ("apps", "StatefulSet"): _stateful_set,
    ("batch", "Job"): _job,
}
