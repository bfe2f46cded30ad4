import pickle

import pytest
from kubernetes.client import V1Deployment

from rayconcile import ConfigError, Waiting, health, require_ready
from rayconcile.model.resource import read_as
from rayconcile.testing import Recorder

KINDS = (
    *("apps/v1/Deployment", "apps/v1/StatefulSet", "apps/v1/DaemonSet", "apps/v1/ReplicaSet"),
    *("batch/v1/Job", "v1/Pod", "v1/PersistentVolumeClaim"),
)


def thing(kind="demo.example.com/v1/Thing", conditions=(), **status):
    version, _, name = kind.rpartition("/")
    head = {"apiVersion": version, "kind": name, "metadata": {"name": "web-01", "generation": 2}}
    return head | {"spec": {}, "status": status | {"conditions": list(conditions)}}


def condition(type, status, **more):
    return {"type": type, "status": status, **more}


CRASHING = [{"name": "web", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]


@pytest.mark.parametrize(
    ("obj", "state"),
    [
        (None, "progressing"),
        (thing("v1/ConfigMap"), "ready"),
        (thing(), "ready"),
        (thing() | {"status": "odd", "spec": None}, "ready"),
        (thing() | {"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}}, "terminating"),
        (thing(conditions=[condition("Ready", "True", observedGeneration=2)]), "ready"),
        (thing(conditions=[condition("Ready", "True", observedGeneration=1)]), "progressing"),
        (thing(conditions=[condition("Ready", "True")], observedGeneration="1"), "progressing"),
        (thing(conditions=[condition("Ready", "Unknown")]), "progressing"),
        (thing(conditions=[condition("Reconciling", "True")]), "progressing"),
        (thing(conditions=[condition("Stalled", "True")]), "failed"),
        (thing(conditions=[condition("Stalled", "True")], observedGeneration=1), "progressing"),
        (thing("example.com/v1/Job"), "ready"),
        (thing("v1/Pod", phase="Succeeded"), "ready"),
        (thing("v1/Pod", phase="Failed"), "failed"),
        (thing("v1/Pod", phase="Running", containerStatuses=CRASHING), "failed"),
    ],
)
def test_the_state(obj, state):
    assert health(obj).state == state
    assert bool(health(obj)) == (state == "ready")


@pytest.mark.parametrize("kind", [*KINDS, "demo.example.com/v1/Thing"])
def test_make_ready_holds_until_the_spec_changes(kind):
    recorder = Recorder(thing(kind, [condition("Ready", "False")]))
    assert not health(recorder.get(kind, "web-01"))
    recorder.make_ready(kind, "web-01")
    ready = recorder.get(kind, "web-01")
    assert health(ready)
    if not kind.startswith(("v1", "batch")):
        recorder.add(ready | {"spec": {"minReadySeconds": 1}})
        assert recorder.get(kind, "web-01")["metadata"]["generation"] == 3
        assert not health(recorder.get(kind, "web-01"))


def test_require_ready_names_the_first_that_is_not():
    failed = thing("batch/v1/Job", [condition("Failed", "True", message="too many tries")])
    slow = read_as(V1Deployment, thing("apps/v1/Deployment", observedGeneration=2))
    require_ready()
    with pytest.raises(Waiting, match="Deployment web-01 is not ready: 0 of 1 Pods are updated"):
        require_ready(thing(), slow, failed)
    with pytest.raises(Waiting, match="Job web-01 has failed: too many tries") as raised:
        require_ready(failed, slow)
    assert pickle.loads(pickle.dumps(raised.value)).reason == "Failed"


def test_bad_input_is_named():
    with pytest.raises(TypeError, match=r"\*objects"):
        require_ready([thing()])
    with pytest.raises(TypeError, match="no apiVersion and kind"):
        health({"readyReplicas": 1})
    with pytest.raises(ConfigError, match="give one word"):
        Waiting("for it", reason="not yet")
