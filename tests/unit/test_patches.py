import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayconcile.children.unchanged import already_applied
from rayconcile.reconcile.patches import differs_beyond, finalizer_patch, status_patch

NAMES = st.sampled_from(["a", "b/c", "d~1"])
STATUS = st.dictionaries(NAMES, st.integers(0, 2) | st.lists(st.integers(0, 1), max_size=1))
FINALIZERS = st.lists(st.sampled_from("abc"), unique=True)


def patched(obj, patch):
    """`None` if the server would refuse it."""
    obj = copy.deepcopy(obj)
    for step in patch:
        parts = [part.replace("~1", "/").replace("~0", "~") for part in step["path"].split("/")[1:]]
        parent = obj if len(parts) == 1 else obj[parts[0]]
        if step["op"] == "add":
            parent[parts[-1]] = step["value"]
        elif step["op"] == "remove":
            del parent[parts[-1]]
        elif parent.get(parts[-1]) != step["value"]:
            return None
    return obj


@given(st.none() | STATUS, STATUS, st.sets(NAMES))
def test_a_status_patch_sets_what_was_asked_and_is_empty_once_that_holds(status, values, removed):
    obj, fields = {"metadata": {}, "status": status}, values | dict.fromkeys(removed)
    patch = status_patch(obj, fields, {}, 1, "now")
    after = patched(obj, patch)
    expected = {k: v for k, v in ((status or {}) | fields).items() if v is not None}
    assert (after["status"] or {}) == expected
    assert status_patch(after, fields, {}, 1, "now") == []
    assert not differs_beyond(obj, after, patch)
    if status is not None:
        assert differs_beyond(obj, {**after, "status": {**expected, "theirs": 1}}, patch)


@pytest.mark.parametrize("seen", [None, {}, {"conditions": []}])
def test_a_condition_written_from_a_stale_object_never_replaces_anothers(seen):
    patch = status_patch(
        {"status": seen}, {}, {"Ready": {"type": "Ready", "status": "True"}}, 1, ""
    )
    assert patched({"status": {"conditions": [{"type": "Theirs"}]}}, patch) is None


def test_a_condition_that_is_set_again_later_is_not_written():
    obj, ready = {"status": {}}, {"Ready": {"type": "Ready", "status": "True"}}
    obj = patched(obj, status_patch(obj, {}, ready, 1, "earlier"))
    assert status_patch(obj, {}, ready, 1, "later") == []
    [condition] = patched(obj, status_patch(obj, {}, ready, 2, "later"))["status"]["conditions"]
    assert (condition["observedGeneration"], condition["lastTransitionTime"]) == (2, "earlier")


@given(FINALIZERS, FINALIZERS, st.booleans())
def test_a_finalizer_patch_touches_ours_alone_however_stale_it_is(seen, live, adding):
    def holding(names):
        return {"metadata": {"finalizers": names} if names else {}}

    patch = finalizer_patch(holding(seen), **{"add" if adding else "remove": ["a"]})
    after = patched(holding(live), patch)
    assert after is not None or seen != live
    if after is not None:
        names = after["metadata"].get("finalizers", [])
        assert [name for name in names if name != "a"] == [name for name in live if name != "a"]
        assert seen != live or ("a" in names) == adding


def test_no_finalizer_is_added_to_a_terminating_object():
    assert finalizer_patch({"metadata": {"deletionTimestamp": "now"}}, add=["a"]) == []


@pytest.mark.parametrize(
    ("spec", "entry", "skipped"),
    [
        ({"a": 1, "b": [1]}, {}, True),
        ({"a": 2, "b": [1]}, {}, False),
        ({"a": 1, "b": [True]}, {}, False),
        ({"a": 1}, {}, False),
        ({"a": 1, "b": [1], "theirs": 1}, {}, False),
        ({"a": 1, "b": [1]}, {"manager": "them"}, False),
        ({"a": 1, "b": [1]}, {"operation": "Update"}, False),
        ({"a": 1, "b": [1]}, {"subresource": "status"}, False),
        ({"a": 1, "b": [1]}, {"apiVersion": "g/v2"}, False),
    ],
)
def test_an_apply_is_skipped_only_for_the_very_fields_and_values_last_applied(spec, entry, skipped):
    ours = {"manager": "us", "operation": "Apply", "apiVersion": "g/v1"}
    ours["fieldsV1"] = {"f:spec": {"f:a": {}, "f:b": {}}}
    live = {"metadata": {"managedFields": [ours | entry]}, "spec": {"a": 1, "b": [1], "theirs": 1}}
    manifest = {"apiVersion": "g/v1", "kind": "K", "metadata": {"name": "n"}, "spec": spec}
    assert already_applied(manifest, live, "us") == skipped
