"""The models of the `kubernetes` package as kinds, and a status given as a model."""

import pytest
from kubernetes import client
from kubernetes.client import V1ConfigMap, V1Deployment, V1Probe
from pydantic import BaseModel

from rayconcile import ConfigError, Operator, Resource
from rayconcile.kube.built_in import class_of_kind
from rayconcile.model.resource import kind_of, read_as, whole_wire
from rayconcile.testing import Recorder, admit

NEWER = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "web", "creationTimestamp": "2030-01-01T00:00:00Z"},
    "spec": {
        "novelty": {"a": 1},
        "template": {"spec": {"containers": [{"name": "web", "novelty": [1]}]}},
    },
}


def test_every_model_of_a_whole_object_is_a_kind():
    models = [getattr(client, name) for name in dir(client.models) if name[0].isupper()]
    lists = {model.__name__ for model in models if "items" in model.attribute_map}
    whole = [model for model in models if f"{model.__name__}List" in lists]
    # A discovery document has a list too, but is no resource.
    whole = [model for model in whole if "Discovery" not in model.__name__]
    assert len(whole) > 60
    assert [model for model in whole if class_of_kind(kind_of(model)) is not model] == []
    with pytest.raises(ConfigError, match="V1Probe is a part of an object"):
        kind_of(V1Probe)


def test_a_newer_servers_object_is_read_and_written_back_whole():
    read = read_as(V1Deployment, NEWER)
    assert (read.spec.selector, read.metadata.creation_timestamp.year) == (None, 2030)
    assert whole_wire(read) == NEWER


def test_a_mutator_drops_no_field_that_the_model_lacks():
    operator = Operator("mutates")

    @operator.mutator(V1Deployment)
    def scale(obj, request):
        obj.spec.replicas = 2

    assert admit(operator, NEWER).patch == [{"op": "add", "path": "/spec/replicas", "value": 2}]


def test_a_controller_gets_the_model_and_applies_one_with_no_kind():
    @Operator("copies").controller(V1ConfigMap)
    def copy(obj, ctx):
        ctx.apply(V1ConfigMap(metadata={"name": "copy"}, data=obj.data))
        assert ctx.get(V1ConfigMap, "copy").data == {"snake_key": "1"}

    recorder = Recorder()
    recorder.run(copy, V1ConfigMap(metadata={"name": "web-01"}, data={"snake_key": "1"}))
    assert (recorder.applied[0]["apiVersion"], recorder.applied[0]["kind"]) == ("v1", "ConfigMap")


class Status(BaseModel):
    ready_replicas: int = 0
    phase: str = "New"
    url: str | None = None
    hosts: list[str] = []


class Site(Resource, group="demo.example.com", version="v1"):
    status: Status | None = None


def test_a_status_model_writes_only_the_fields_that_were_set():
    def handler(obj, ctx):
        status = Status(ready_replicas=0, url=None)
        status.hosts.append("web-01")
        ctx.set_status(status)

    recorder = Recorder()
    recorder.run(handler, Site(metadata={"name": "a"}, status={"phase": "Old", "url": "x"}))
    assert recorder.status == {"readyReplicas": 0, "phase": "Old", "hosts": ["web-01"]}
