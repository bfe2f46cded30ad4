"""Runs a function of `ctx` as one reconcile, on the real server or in a recorder."""

import pytest

from rayconcile import Operator
from rayconcile.testing import Recorder, wait_for

FREE_FORM = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


class World:
    """It has the Owner `o`, and the controllers `one` and `two`."""

    kind = "writes.example.com/v1/Owner"

    def __init__(self):
        self.operator, self.controllers = Operator("writes"), {}
        self._pending, self._outcomes, self._round = {}, [], 0
        for name in ("one", "two"):
            self.controllers[name] = self.operator.controller(self.kind, name=name)(self._as(name))

    def _as(self, name):
        async def handler(obj, ctx):
            # A late run for the last round would act on a spec that is about to change.
            current = (obj.get("spec") or {}).get("round", 0) >= self._round
            if obj["metadata"]["name"] == "o" and current and name in self._pending:
                try:
                    self._outcomes.append(await self._pending.pop(name)(ctx))
                except Exception as error:
                    self._outcomes.append(error)

        return handler

    def run(self, act, controller="one"):
        """Returns or raises what `await act(ctx)` does."""
        self._reconcile(controller, act)
        if isinstance(outcome := self._outcomes.pop(), Exception):
            raise outcome
        return outcome

    def new_owner(self, name="o", **fields):
        head = {"apiVersion": "writes.example.com/v1", "kind": "Owner"}
        return self.add({**head, "metadata": {"name": name}, **fields})

    @staticmethod
    def config_map(data=None, name="child", **metadata):
        head = {"apiVersion": "v1", "kind": "ConfigMap"}
        return {**head, "metadata": {"name": name, **metadata}, "data": data or {"by": "us"}}


class Server(World):
    def __init__(self, kube, proxy, in_process):
        super().__init__()
        self.proxy, self._kube, self._in_process = proxy, kube, in_process
        self.get, self.add = kube.get, kube.create
        self.owner, self.replica = self.new_owner(), None

    def start(self, kubeconfig=None, **settings):
        if self.replica is not None:
            self.replica.stop()
        self.replica = self._in_process(
            self.operator, kubeconfig or self.proxy.kubeconfig, **settings
        )

    def _reconcile(self, controller, act):
        self._round += 1
        self._pending[controller] = act
        if self.replica is None:
            self.start()
        self._kube.patch(self.kind, "o", {"spec": {"round": self._round}})
        wait_for(lambda: self._outcomes, interval=0.005)
        self.replica.wait_idle()

    def set_status(self, status):
        self._kube.patch(self.kind, "o", {"status": status}, subresource="status")

    def writes(self, path):
        return self.proxy.requests(path=path, is_write=True)


class Recorded(World):
    def __init__(self):
        super().__init__()
        self.recorder = Recorder()
        self.get = self.recorder.get
        self.owner = self.new_owner()

    def add(self, obj):
        self.recorder.add(obj)
        return self.get(f"{obj['apiVersion']}/{obj['kind']}", obj["metadata"]["name"])

    def _reconcile(self, controller, act):
        self._pending[controller] = act
        self.recorder.run(self.controllers[controller], self.get(self.kind, "o"))

    def set_status(self, status):
        self.get(self.kind, "o")["status"] = status


@pytest.fixture(scope="session")
def define(control_plane):
    """`define(name, schema)` installs a kind with a status subresource."""

    def define(name, schema):
        group, plural = "writes.example.com", f"{name.lower()}s"
        version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}}
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": name, "plural": plural}}
        spec["versions"] = [version | {"schema": {"openAPIV3Schema": schema}}]
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        control_plane.kube.apply({**head, "metadata": {"name": f"{plural}.{group}"}, "spec": spec})
        return f"{group}/v1/{name}"

    return define


@pytest.fixture(scope="session")
def owner_kind(define):
    return define("Owner", FREE_FORM)


@pytest.fixture
def server(owner_kind, kube, fault_proxy, in_process):
    return Server(kube, fault_proxy, in_process)


@pytest.fixture(params=["server", "recorder"])
def world(request):
    return request.getfixturevalue("server") if request.param == "server" else Recorded()
