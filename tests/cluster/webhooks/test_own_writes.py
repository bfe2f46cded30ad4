"""An operator whose webhooks guard the kind that it reconciles."""

import runpy
from pathlib import Path

import pytest

from rayconcile import ApiError
from rayconcile.testing import admit, wait_for

GUARDED = Path(__file__).parents[2] / "operators/guarded_maps.py"
MAP, OURS = "v1/ConfigMap", "guarded.rayconcile.io/copy"


def create(kube, name, **data):
    metadata = {"name": name, "labels": {"guarded": "yes"}}
    return kube.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
    )


def test_no_run_starts_before_the_webhooks_serve(run_operator, runtime, kube):
    create(kube, "first")
    replica = run_operator(GUARDED, wait=False, runtime=runtime)
    wait_for(lambda: [kind["ready"] for kind in replica.status()["kinds"]] == [True])
    assert "no run starts until the webhooks serve" in replica.status()["problems"]
    assert kube.get("coordination.k8s.io/v1/Lease", "guarded") is None
    replica.wait_ready()
    copy = wait_for(lambda: kube.get(MAP, "first-copy"))
    assert (copy["metadata"]["annotations"], copy["data"]) == ({"stamped": "yes"}, {"attempt": "1"})


def test_its_own_finalizer_passes_its_webhooks_and_takes_no_other_change_along(
    run_operator, runtime, kube
):
    def change(metadata, **fields):
        return kube.patch(MAP, "idle", {"metadata": metadata, **fields})

    create(kube, "old", outdated="yes")
    create(kube, "idle", outdated="yes")
    change({"labels": None})
    replica = run_operator(GUARDED, runtime=runtime)
    wait_for(lambda: kube.get(MAP, "old-copy"))
    metadata = kube.get(MAP, "old")["metadata"]
    assert (metadata["finalizers"], metadata.get("annotations")) == ([OURS], None)

    for metadata, fields in (
        ({"finalizers": [OURS]}, {"data": {"more": "yes"}}),
        ({"finalizers": [OURS], "labels": {"more": "yes"}}, {}),
        ({"finalizers": [OURS, "example.com/other"]}, {}),
    ):
        with pytest.raises(ApiError, match="no longer allowed"):
            change(metadata, **fields)
    kube.delete(MAP, "old")
    wait_for(lambda: kube.get(MAP, "old") is None)

    # The API server itself lets it pass, as it must until a Service has found the replica.
    assert replica.stop() == 0
    assert change({"finalizers": [OURS]})


@pytest.mark.parametrize(
    ("added", "allowed"), [({"finalizers": [OURS]}, True), ({"finalizers": ["a.b/c"]}, False)]
)
def test_a_configuration_that_sends_every_update_cannot_refuse_it_either(added, allowed):
    old = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "old"}}
    old["data"] = {"outdated": "yes"}
    new = old | {"metadata": old["metadata"] | added}
    assert admit(runpy.run_path(str(GUARDED))["operator"], new, old=old).allowed == allowed
