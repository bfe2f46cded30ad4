"""A mutator's patch holds what it changed, and nothing else."""

import copy
from datetime import timedelta
from typing import Annotated
from uuid import uuid4

import jsonpatch
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, AnyHttpUrl, BaseModel, Field, create_model

from rayconcile import Operator, RayconcileError, Resource
from rayconcile.kube import codec
from rayconcile.testing import admit
from rayconcile.webhook.changes import carry_over
from rayconcile.webhook.patch import json_patch


class Port(BaseModel, frozen=True):
    number: int
    protocol: str = "TCP"


class Tls(BaseModel):
    issuer: str = "default"
    days: int = 90


class Spec(BaseModel):
    host: str
    note: str | None = None
    every: timedelta = timedelta(hours=1)
    tls: Tls = Tls()
    ports: list[Port] = []
    unordered: set[Port] = set()


class Route(Resource, group="mutation.example.com", version="v1"):
    spec: Spec


SPEC = {"host": "a", "note": "n", "every": "90m", "unknown": {"kept": None}}
SPEC |= {"ports": [{"number": 1, "x": 1}, {"number": 2}]}
SPEC |= {"unordered": [{"number": 2}, {"number": 1}]}


def mutated(change, kind=Route, **spec):
    operator = Operator("test")
    operator.mutator(kind)(lambda obj, request: change(obj))
    head = {"apiVersion": "mutation.example.com/v1", "kind": "Route", "metadata": {"name": "r"}}
    return admit(operator, head | {"spec": spec or SPEC})


@pytest.mark.parametrize(
    ("change", "patch"),
    [
        (lambda obj: None, []),
        (lambda obj: setattr(obj.spec, "host", "b"), [("replace", "/spec/host", "b")]),
        (lambda obj: setattr(obj.spec, "note", None), [("remove", "/spec/note")]),
        (lambda obj: setattr(obj.spec.tls, "days", 1), [("add", "/spec/tls", {"days": 1})]),
        (
            lambda obj: obj.metadata.labels.update({"a/b": "c"}),
            [("add", "/metadata/labels", {"a/b": "c"})],
        ),
        (
            lambda obj: obj.spec.ports.reverse() or obj.spec.ports.__delitem__(0),
            [("replace", "/spec/ports", [{"number": 1, "x": 1}])],
        ),
    ],
)
def test_the_patch_has_no_defaults_and_no_respelling(change, patch):
    assert [tuple(step.values()) for step in mutated(change).patch] == patch


def test_a_set_keeps_its_members_though_the_model_reorders_them():
    spec = mutated(lambda obj: obj.spec.unordered.remove(Port(number=2))).object["spec"]
    assert [port["number"] for port in spec["unordered"]] == [1]


def test_a_mutator_may_fill_in_a_required_field_and_is_not_blamed_for_a_bad_one():
    assert (
        mutated(lambda obj: setattr(obj.spec, "host", "b"), note="n").object["spec"]["host"] == "b"
    )
    verdict = mutated(lambda obj: obj.spec.host.lower() and None, host=1)
    assert (verdict.allowed, "spec.host: " in verdict.message) == (False, True)


def test_returning_a_change_is_an_error_that_says_what_to_do():
    with pytest.raises(
        RayconcileError, match="returned a dict; it must change the object in place"
    ):
        mutated(lambda obj: {"spec": {}})


def test_an_untyped_mutator_may_use_models_and_leave_deep_data_alone():
    deep = codec.loads(b"[" * 5000 + b"]" * 5000)
    sent = {"deep": deep, "flag": 1}
    after = codec.loads(codec.dumps(sent)) | {"port": Port(number=1), "flag": True}
    patch = json_patch(sent, carry_over(sent, sent, after))
    assert [step["value"] for step in patch] == [True, {"number": 1, "protocol": "TCP"}]


KEYS = st.sampled_from(["name", "a/b", "~", "c"])
VALUES = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from("xy"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
)


@given(st.dictionaries(KEYS, VALUES), st.dictionaries(KEYS, VALUES))
def test_another_library_gets_the_mutators_object_from_the_patch(sent, after):
    patch = list(json_patch(sent, carry_over(sent, sent, after)))
    assert jsonpatch.apply_patch(copy.deepcopy(sent), patch) == after


class Hook(BaseModel, frozen=True):
    url: AnyHttpUrl
    retries: int = 3


class Named(BaseModel):
    name: str
    url: AnyHttpUrl
    mirrors: list[AnyHttpUrl] = []
    retries: int = 3
    salt: str = Field(default_factory=lambda: uuid4().hex)


def hooked(annotation, sent, change):
    """The list as it is stored, after `change` has been given the model's."""
    keywords = {"group": "mutation.example.com", "version": "v1"}
    spec = create_model("Spec", hooks=annotation)
    kind = create_model("Route", __base__=Resource, __cls_kwargs__=keywords, spec=spec)
    verdict = mutated(lambda obj: change(obj.spec.hooks) and None, kind, hooks=sent)
    return verdict.object["spec"]["hooks"]


A, B, C = ({"url": f"https://{host}.example.com"} for host in "abc")
ADDED, NEW = Hook(url="https://new.example.com"), {"url": "https://new.example.com/", "retries": 3}
SORTED = AfterValidator(lambda hooks: sorted(hooks, key=lambda hook: str(hook.url)))
UNIQUE = AfterValidator(lambda hooks: list(dict.fromkeys(hooks)))
ACTIVE = AfterValidator(lambda hooks: [hook for hook in hooks if hook.retries])


def insert_and_change(hooks):
    hooks[1] = Hook(url=hooks[1].url, retries=5)
    hooks.insert(0, ADDED)


@pytest.mark.parametrize(
    ("annotation", "sent", "change", "stored"),
    [
        (list[Hook], [B, A], lambda hooks: hooks.append(ADDED), [B, A, NEW]),
        (list[Hook], [B, A], lambda hooks: hooks.pop(0), [A]),
        (list[Hook], [B, A], list.reverse, [A, B]),
        (list[Hook], [B, A], insert_and_change, [NEW, B, A | {"retries": 5}]),
        (list[Hook], [A, A | {"retries": 3}], lambda hooks: hooks.append(ADDED), [..., NEW]),
        (Annotated[list[Hook], Field(min_length=2)], [B, A], lambda h: h.append(ADDED), [..., NEW]),
        (list[AnyHttpUrl], [A["url"]], lambda urls: urls.append(ADDED.url), [..., NEW["url"]]),
        (list[list[Hook]], [[B], [A]], lambda rows: rows[1].append(ADDED), [[B], [A, NEW]]),
        (set[Hook], [C, A, B], lambda hooks: hooks.add(ADDED), [..., NEW]),
        (set[Hook], [C, A, B], lambda hooks: hooks.remove(Hook(**A)), [C, B]),
        (Annotated[list[Hook], SORTED], [C, A, B], lambda hooks: hooks.pop(0), [C, B]),
        (Annotated[list[Hook], UNIQUE], [B, B, A], lambda hooks: hooks.append(ADDED), [..., NEW]),
        (Annotated[list[Hook], UNIQUE], [B, B, A], lambda hooks: hooks.pop(0), [A]),
        (Annotated[list[Hook], UNIQUE], [B, B, A], lambda h: h.insert(0, ADDED), [NEW, B, B, A]),
        (
            Annotated[list[Hook], ACTIVE],
            [B | {"retries": 0}],
            lambda h: h.append(ADDED),
            [..., NEW],
        ),
    ],
)
def test_items_that_a_mutator_does_not_touch_stay_as_they_were_sent(
    annotation, sent, change, stored
):
    expected = [*sent, *stored[1:]] if stored[0] is ... else stored
    assert hooked(annotation, sent, change) == expected


def test_the_untouched_fields_of_a_changed_item_stay_as_they_were_sent():
    def change(hooks):
        hooks[0].name = "renamed"
        hooks[1].mirrors.append(ADDED.url)
        hooks.reverse()

    sent = [A | {"name": "a"}, B | {"name": "b", "mirrors": [C["url"]]}]
    assert hooked(list[Named], sent, change) == [
        B | {"name": "b", "mirrors": [C["url"], NEW["url"]]},
        A | {"name": "renamed"},
    ]
