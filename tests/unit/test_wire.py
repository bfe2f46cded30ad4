import dataclasses
import enum
from datetime import UTC, datetime
from typing import Any

import pytest
from pydantic import BaseModel

from rayconcile.kube import codec
from rayconcile.model.wire import to_wire


class Port(BaseModel):
    container_port: int


class Spec(BaseModel):
    free_form: Any


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Probe:
    period_seconds: int
    http_path: str | None = None


def test_values_become_plain_json():
    value = {
        "snake_key": (Colour.RED, {"b", "a"}, datetime(2030, 1, 1, tzinfo=UTC), None, 1.5),
        80: [Probe(5), Port(container_port=1)],
    }
    assert to_wire(value) == {
        "snake_key": ["red", ["a", "b"], "2030-01-01T00:00:00Z", None, 1.5],
        "80": [{"periodSeconds": 5}, {"containerPort": 1}],
    }


def test_models_of_the_kubernetes_package_use_their_own_names():
    from kubernetes.client import V1ContainerPort, V1NetworkPolicyIngressRule

    port = V1ContainerPort(container_port=80, host_ip="::1")
    wire = {"containerPort": 80, "hostIP": "::1"}
    assert to_wire([port]) == [wire]
    assert to_wire(Spec(free_form=[port]))["freeForm"] == [wire]
    assert to_wire(V1NetworkPolicyIngressRule.from_dict({"from": []})) == {"from": []}


def test_what_json_cannot_hold_is_named_with_its_place():
    async def fetch(): ...

    pending = fetch()
    for holder in ({"freeForm": [pending]}, Spec(free_form=[pending])):
        with pytest.raises(TypeError, match=r"coroutine at spec\.freeForm\[0\].*`await`"):
            to_wire({"spec": holder})
    pending.close()
    for value, hint in ((b"x", "base64"), (float("nan"), "NaN"), (object(), "use dicts")):
        with pytest.raises(TypeError, match=f"at data.key.*{hint}"):
            to_wire({"data": {"key": value}})


@pytest.mark.parametrize("depth", [100, 254, 300, 9000])
@pytest.mark.parametrize("brackets", [(b"[", b"]"), (b'{"a_b":', b"}")])
def test_free_form_data_may_be_as_deep_as_the_server_stores(depth, brackets):
    class Outer(BaseModel, extra="allow"):
        inner_specs: list[Spec]
        probe: Probe

    deep = codec.loads(brackets[0] * depth + b"1" + brackets[1] * depth)
    outer = Outer(inner_specs=[Spec(free_form=deep)], probe=Probe(1, deep), other=deep)
    probe = {"periodSeconds": 1, "httpPath": deep}
    wire = {"innerSpecs": [{"freeForm": deep}], "probe": probe, "other": deep}
    assert codec.same(to_wire([outer, deep]), [wire, deep])
    assert outer.inner_specs[0].free_form is deep
