"""A replica whose Lease's namespace is deleted says so, and works again once it is back."""

import pytest

from rayconcile.api.operator import plan_of
from rayconcile.deploy.rbac import rbac_manifests
from rayconcile.testing import wait_for

LEASE, NAMESPACE = "coordination.k8s.io/v1/Lease", "v1/Namespace"
TIMINGS = {"lease_duration": 3, "renew_deadline": 2.5, "retry_period": 0.1}


def problem_of(replica):
    return replica._await(replica.leadership.snapshot()).problem or ""


@pytest.mark.parametrize("shards", [1, 2])
def test_the_namespace_and_the_setting_are_named_once_while_it_goes_and_when_it_has_gone(
    operator, journal, new_namespace, in_process, kube, make, control_plane, caplog, shards
):
    first, second = new_namespace("a"), new_namespace("b")
    journal.controller("v1/ConfigMap")
    scope = {"namespace": None, "namespaces": [first, second], "lease_namespace": None}
    replica = in_process(operator, shards=shards, **scope, **TIMINGS)

    # What the namespace controller would do.
    kube.delete(NAMESPACE, first)
    for lease in kube.list(LEASE, first):
        kube.delete(LEASE, lease["metadata"]["name"], first)
    wait_for(lambda: f"the namespace {first} is being deleted" in problem_of(replica))
    emptied = kube.get(NAMESPACE, first) | {"spec": {}}
    kube.request("PUT", f"/api/v1/namespaces/{first}/finalize", emptied)
    wait_for(lambda: f"the namespace {first} does not exist" in problem_of(replica))
    assert "set lease_namespace" in (problem := problem_of(replica))
    since = len(control_plane.audit())

    def tries():
        events = control_plane.audit(since=since, code=404)
        return sum(one["verb"] == "create" and first in one["requestURI"] for one in events)

    wait_for(lambda: tries() >= 4)
    assert caplog.messages.count(problem) == 1

    new_namespace("a")
    make("v1/ConfigMap", "late", namespace=second)
    wait_for(lambda: "late" in journal.take_names() and not problem_of(replica))


def test_a_replica_whose_role_went_with_the_namespace_names_the_setting_too(
    operator, journal, in_process, kube, control_plane, namespace
):
    journal.controller("v1/ConfigMap")
    kube.apply(rbac_manifests(plan_of(operator), namespace))
    kubeconfig = control_plane.kubeconfig_for(token=control_plane.token_for("watches", namespace))
    replica = in_process(operator, kubeconfig, False, lease_namespace="gone", **TIMINGS)
    wait_for(lambda: "if the namespace gone was deleted" in problem_of(replica))
    assert "set lease_namespace" in problem_of(replica)
