import pydantic
import pytest
from ray import cloudpickle

from rayconcile.api.gate import SENTINELS, Gate, marks
from rayconcile.api.watch import KeyFrom, Watch
from rayconcile.errors import ConfigError
from rayconcile.model.resource import Resource

NOTHING = frozenset()
OBJECT = {
    "metadata": {"generation": 1, "labels": {"app.example.com/tier": "web", "n": "7"}},
    "spec": {"on": True, "zero": 0, "image": "nginx:1.10", "ports": [{"port": 80}], "tags": ["a"]},
}
YES, NO = {"field": "spec.on", "equals": True}, {"field": "spec.on", "equals": False}


def test_a_watch_is_frozen_and_has_one_spelling():
    watch = Watch("apps/v1/Deployment", on=["delete", "create"], label_selector="b, a == 1")
    assert (str(watch.target), watch.model) == ("apps/v1/Deployment", None)
    assert (watch.on, watch.label_selector) == (("create", "delete"), "a=1,b")
    assert Watch(apiVersion="v1", kind="Node", labelSelector=" ") in {Watch("v1/Node")}
    with pytest.raises(pydantic.ValidationError):
        watch.name = "other"


def test_declarations_survive_the_trip_to_an_actor():
    class Team(Resource, group="demo.example.com", version="v1"): ...

    gate = Gate(sentinels="labelsChanged", or_=[YES])
    sent = (Watch(Team, map=lambda team: [team]), Watch("v1/Pod", key_from={"label": "a"}), gate)
    mapped, keyed, received = cloudpickle.loads(cloudpickle.dumps(sent))
    assert (mapped.map("x"), mapped.model.__kind__) == (["x"], mapped.target)
    assert (keyed.key_from, received) == (KeyFrom(label="a"), gate)


MISTAKES = {
    "'ConfigMap' is not a kind": lambda: Watch("ConfigMap"),
    "Watch needs a kind": Watch,
    "on[0] is 'updated'; use": lambda: Watch("v1/Pod", on="updated"),
    "did you mean namespace?": lambda: Watch("v1/Pod", namspace="a"),
    "is malformed": lambda: Watch("v1/Pod", label_selector="a in"),
    "map is 'keys'; give a function": lambda: Watch("v1/Pod", map="keys"),
    "sets both map and key_from": lambda: Watch("v1/Pod", map=list, key_from=KeyFrom(name="a")),
    "sets both label and annotation": lambda: KeyFrom(label="a", annotation="b"),
    "sets namespace with annotation": lambda: KeyFrom(annotation="a", namespace="b"),
    "did you mean labelsChanged?": lambda: Gate(sentinels=["labelChanged"]),
    "when[0] compares nothing": lambda: Gate(when={"field": "a"}),
    "sets equals and prefix": lambda: Gate(when={**YES, "prefix": "t"}),
    "templates have no functions": lambda: Gate(when={**YES, "field": "{{ not .spec.on }}"}),
    "only field may be a template": lambda: Gate(when={**YES, "equals": "{{ .spec.b }}"}),
    "is 'many'; give a number": lambda: Gate(when={"field": "a", "lessThan": "many"}),
    "with true or false": lambda: Gate(when={"field": "{{ labelsChanged }}", "equals": "yes"}),
}


@pytest.mark.parametrize("expected", MISTAKES)
def test_a_mistake_in_code_raises_one_short_line(expected):
    with pytest.raises(ConfigError) as caught:
        MISTAKES[expected]()
    assert expected in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("field", "comparison", "holding", "failing"),
    [
        ("spec.on", "equals", "true", 1),
        ("{{ .spec.on }}", "equals", True, False),
        (".spec.zero", "equals", "0", False),
        ("spec.zero", "exists", True, False),
        ("spec.gone.deeper", "notExists", True, False),
        ("spec.ports[1]", "exists", False, True),
        ("spec.ports[0].port", "in", ["80", 443], []),
        ("spec.ports.0.port", "notIn", [443], [80.0]),
        ("metadata.labels.app.example.com/tier", "not_equals", "db", "web"),
        ('metadata.labels["app.example.com/tier"]', "equals", "web", "Web"),
        ("metadata.labels", "contains", "n", "web"),
        ("spec.tags", "contains", "a", "b"),
        ("spec.image", "contains", "x:1", "apache"),
        ("spec.image", "prefix", "nginx", "1.10"),
        ("spec.image", "suffix", "1.10", "nginx"),
        ("metadata.labels.n", "greaterThan", 0, "7"),
        ("spec.zero", "lessThan", "0.5", 0),
    ],
)
def test_each_comparison(field, comparison, holding, failing):
    gates = [Gate(when={"field": field, comparison: value}) for value in (holding, failing)]
    assert [gate.passes(OBJECT, NOTHING) for gate in gates] == [True, False]


def test_an_absent_field_satisfies_only_the_negative_comparisons():
    every = ["equals", "notEquals", "in", "notIn", "contains", "prefix", "suffix", "lessThan"]
    held = [key for key in every if Gate(when={"field": "a.b", key: 1}).passes(OBJECT, NOTHING)]
    assert held == ["notEquals", "notIn"]


CHANGED = {"field": "{{ labelsChanged }}", "equals": "true"}


@pytest.mark.parametrize(
    ("gate", "unchanged", "relabelled", "needs_change"),
    [
        (Gate(), True, True, False),
        (Gate(when=[YES, NO]), False, False, False),
        (Gate(or_=[NO, YES]), True, True, False),
        (Gate(when=[YES], or_=[NO]), False, False, False),
        (Gate(sentinels=["generationChanged", "labelsChanged"]), False, True, True),
        (Gate(sentinels="labelsChanged", when=[NO]), False, False, True),
        (Gate(when=[YES, CHANGED]), False, True, True),
        (Gate(or_=[CHANGED, YES]), True, True, False),
        (Gate(when={**CHANGED, "equals": False}), True, False, False),
    ],
)
def test_every_given_part_must_agree(gate, unchanged, relabelled, needs_change):
    assert gate.passes(OBJECT, NOTHING) == unchanged
    assert gate.passes(OBJECT, frozenset({"labelsChanged"})) == relabelled
    assert gate.needs_change == needs_change


def test_a_sentinel_in_a_field_counts_as_used():
    gate = Gate(sentinels="deletionStarted", or_=[YES, CHANGED])
    assert gate.used_sentinels == {"deletionStarted", "labelsChanged"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"generation": 2}, ["generationChanged"]),
        ({"labels": {"n": "7"}}, ["labelsChanged"]),
        ({"annotations": {"a": ""}}, ["annotationsChanged"]),
        ({"finalizers": ["a/b"]}, ["finalizersChanged"]),
        ({"ownerReferences": [{"uid": "1"}]}, ["ownerReferenceChanged"]),
        ({"deletionTimestamp": "2030-01-01T00:00:00Z"}, ["deletionStarted"]),
        ({"annotations": {}, "finalizers": None, "resourceVersion": "9"}, []),
        ({"labels": {"n": "7", "app.example.com/tier": "web"}}, []),
    ],
)
def test_a_change_moves_the_mark_of_its_own_sentinel_alone(change, expected):
    before, after = (marks({"metadata": OBJECT["metadata"] | c}, SENTINELS) for c in ({}, change))
    assert [name for name, a, b in zip(SENTINELS, before, after, strict=True) if a != b] == expected
