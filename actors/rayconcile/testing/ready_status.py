"""The status that an object's own controller writes once the object works."""

from rayconcile.kube.built_in import is_built_in
from rayconcile.kube.kinds import Kind, Object

_REPLICAS = ("replicas", "readyReplicas", "availableReplicas")
_NODES = (
    *("desiredNumberScheduled", "currentNumberScheduled", "updatedNumberScheduled"),
    *("numberAvailable", "numberReady"),
)


def ready_status(obj: Object, now: str) -> Object | None:
    """`None` for a kind that is ready as soon as it exists."""
    kind, spec = Kind.of(obj), obj.get("spec") or {}
    seen, wanted = {"observedGeneration": obj["metadata"]["generation"]}, spec.get("replicas", 1)

    def true(type: str, reason: str) -> Object:
        return {"type": type, "status": "True", "reason": reason, "lastTransitionTime": now}

    if not is_built_in(kind):
        status = obj.get("status") or {}
        unready = ("Ready", "Reconciling", "Stalled")
        others = [one for one in status.get("conditions") or () if one.get("type") not in unready]
        ready = true("Ready", "Ready") | {"message": ""} | seen
        return (
            status
            | (seen if "observedGeneration" in status else {})
            | {"conditions": [*others, ready]}
        )
    replicas = seen | dict.fromkeys(_REPLICAS, wanted)
    rolled_out = [
        true("Available", "MinimumReplicasAvailable"),
        true("Progressing", "NewReplicaSetAvailable"),
    ]
    completed = {"completionTime": now, "conditions": [true("Complete", "CompletionsReached")]}
    statuses: dict[str, Object] = {
        "CustomResourceDefinition": {"conditions": [true("Established", "InitialNamesAccepted")]},
        "DaemonSet": seen | dict.fromkeys(_NODES, 1) | {"numberMisscheduled": 0},
        "Deployment": replicas | {"updatedReplicas": wanted, "conditions": rolled_out},
        "Job": completed | {"succeeded": spec.get("completions") or 1},
        "PersistentVolumeClaim": {"phase": "Bound"},
        "Pod": {"phase": "Running", "conditions": [true("Ready", "Ready")]},
        "ReplicaSet": replicas | {"fullyLabeledReplicas": wanted},
        "StatefulSet": replicas | {"updatedReplicas": wanted, "currentReplicas": wanted},
    }
    return statuses.get(kind.name)
