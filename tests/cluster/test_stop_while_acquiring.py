"""A replica that stops just as it takes the Lease leaves nobody waiting for that to expire."""

from rayconcile import Operator
from rayconcile.testing import wait_for

LEASE = "coordination.k8s.io/v1/Lease"


def test_a_lease_whose_answer_never_came_is_released(kube, in_process, fault_proxy):
    def holder():
        return (kube.get(LEASE, operator.name) or {"spec": {}})["spec"].get("holderIdentity")

    operator = Operator(kube.namespace)
    operator.controller("v1/ConfigMap", name="main")(lambda obj, ctx: None)
    settings = {"lease_duration": 120, "renew_deadline": 100, "retry_period": 20}
    first = in_process(operator, **settings)
    wait_for(holder)
    second = in_process(operator, fault_proxy.kubeconfig, wait=False, **settings)
    with fault_proxy.drop_reply(is_lease=True, is_write=True, times=1) as dropped:
        first.stop()
        dropped.wait()
        wait_for(holder)
    second.stop()
    assert not holder()
