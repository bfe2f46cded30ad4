"""Two replicas' servers in this process, on a quick schedule, with only the generated RBAC."""

import asyncio
import base64
import contextlib
import socket
import ssl
import threading
import time
import uuid
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography import x509

from rayconcile import ApiError, Denied, Operator
from rayconcile.api.operator import plan_of
from rayconcile.deploy.webhooks import webhook_manifests
from rayconcile.kube.credentials import Credentials, Source
from rayconcile.testing import wait_for
from rayconcile.testing.webhook_service import WebhookService
from rayconcile.webhook.certificates import KeyPair, certificates_in
from rayconcile.webhook.rotation import Schedule
from rayconcile.webhook.server import serving_webhooks

VALIDATING = "admissionregistration.k8s.io/v1/ValidatingWebhookConfiguration"
POLICIES = Path(__file__).parents[2] / "operators/policies.py"
QUICK = {"overlap": 1.5, "period": 0.2}


def check(obj, request):
    if "data" in obj:
        raise Denied("no data")


class Pair:
    def __init__(self, plane, kube, cleanup, schedule, folders=(None, None)):
        self.kube, self.name = kube, f"certs.{kube.namespace}.rayconcile.io"
        service = cleanup.enter_context(contextlib.closing(WebhookService(kube)))
        plans = []
        for folder in folders:
            settings = {"webhook_url": service.url, "webhook_cert_dir": folder and str(folder)}
            operator = Operator("certs", namespace=kube.namespace, **settings)
            operator.validator("v1/ConfigMap")(check)
            plans.append(plan_of(operator))
        kube.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "certs"}})
        kube.apply(webhook_manifests(plans[0], kube.namespace))
        cleanup.callback(kube.delete, VALIDATING, self.name)
        self.token = plane.token_for("certs", kube.namespace)
        source = Source.from_kubeconfig(plane.kubeconfig_for(token=self.token))
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        self.ports = [listener.getsockname()[1] for listener in listeners]
        self.servers, stop = [], threading.Event()

        async def serve(plan, listener):
            async with serving_webhooks(plan, Credentials(source), listener, schedule) as one:
                self.servers.append(one)
                await asyncio.to_thread(stop.wait)

        for plan, listener in zip(plans, listeners, strict=True):
            thread = threading.Thread(target=asyncio.run, args=(serve(plan, listener),))
            thread.start()
            cleanup.callback(thread.join)
        cleanup.callback(stop.set)
        service._listen()
        service._replicas += [SimpleNamespace(webhook_port=port) for port in self.ports]
        wait_for(lambda: len(self.servers) == 2 and not any(s.tls.problems for s in self.servers))

    def bundle(self):
        (webhook,) = self.kube.get(VALIDATING, self.name)["webhooks"]
        return certificates_in(base64.b64decode(webhook["clientConfig"]["caBundle"]))

    def set_bundle(self, *authorities):
        value = base64.b64encode(b"".join(one.certificate_pem for one in authorities)).decode()
        configuration = self.kube.get(VALIDATING, self.name)
        configuration["webhooks"][0]["clientConfig"]["caBundle"] = value
        self.kube.patch(VALIDATING, self.name, {"webhooks": configuration["webhooks"]})

    def served(self):
        pems = (ssl.get_server_certificate(("127.0.0.1", port)) for port in self.ports)
        return [x509.load_pem_x509_certificate(pem.encode()) for pem in pems]

    def send(self):
        """Through the API server, then as a new connection of its, since it keeps old ones open."""
        metadata = {"name": uuid.uuid4().hex}
        self.kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
        context = ssl.create_default_context(cadata=b"".join(self.bundle()).decode())
        for port in self.ports:
            with socket.create_connection(("127.0.0.1", port)) as plain:
                context.wrap_socket(plain, server_hostname="127.0.0.1").close()

    def assert_it_is_called(self):
        obj = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}}
        with pytest.raises(ApiError, match="no data"):
            self.kube.create(obj | {"data": {"a": "b"}})


@pytest.fixture
def start(control_plane, kube):
    with contextlib.ExitStack() as cleanup:
        yield lambda *arguments: Pair(control_plane, kube, cleanup, *arguments)


@pytest.fixture
def folders(tmp_path):
    """Each pod has its own copy of a mounted Secret."""
    return [tmp_path / "first", tmp_path / "second"]


@pytest.fixture
def skip(monkeypatch):
    """`skip(seconds)` moves the replicas' clock, and waits while each makes a few checks."""
    now, readings = [0], Counter()

    def monotonic():
        readings[threading.get_ident()] += 1
        return now[0]

    clock = SimpleNamespace(monotonic=monotonic, time=time.time)
    monkeypatch.setattr("rayconcile.webhook.tls.time", clock)

    def move(seconds):
        now[0] += seconds
        readings.clear()
        wait_for(lambda: len(readings) == 2 and min(readings.values()) > 3)

    return move


def authority(age=0):
    """It lasts two days."""
    made = datetime.now(UTC) - timedelta(days=age)
    return KeyPair.authority(uuid.uuid4().hex, made, timedelta(days=2))


def mount(folder, issuer, ca=None):
    """By one rename, as the kubelet does. Returns the serving certificate."""
    pair = issuer.server(["127.0.0.1"], datetime.now(UTC), timedelta(days=1))
    (files := folder.with_name(uuid.uuid4().hex)).mkdir()
    (files / "ca.crt").write_bytes((ca or issuer).certificate_pem)
    (files / "tls.crt").write_bytes(pair.certificate_pem)
    (files / "tls.key").write_bytes(pair.key_pem)
    (link := files.with_suffix(".link")).symlink_to(files)
    link.rename(folder)
    return pair.certificate


def test_replicas_that_start_at_once_share_one_ca_and_may_touch_no_other_secret(start, kube):
    pair = start(Schedule(**QUICK))
    pair.assert_it_is_called()
    stored = base64.b64decode(kube.get("v1/Secret", "certs-webhook-ca")["data"]["ca.crt"])
    assert pair.bundle() == [stored]
    first, second = pair.served()
    assert first != second and first.issuer == second.issuer
    other = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "other"}}
    path, account = f"/api/v1/namespaces/{kube.namespace}/secrets", f"Bearer {pair.token}"
    for method, body in (("POST", other), ("GET", None)):
        with pytest.raises(ApiError, match="403"):
            kube.request(method, path, body, headers={"Authorization": account})


def test_no_request_fails_through_a_renewal_and_a_replacement_of_the_ca(start, kube, traffic):
    # The CA is due after 12 s, and the first certificates, which end with it, after 8 s.
    pair = start(Schedule(timedelta(seconds=18), timedelta(seconds=12), **QUICK))
    with traffic(pair.send) as failures:
        first, seen = pair.served()[0].issuer, set()

        def replaced(issuer):
            seen.update(served := pair.served())
            return all(one.issuer != issuer for one in served) and len(pair.bundle()) == 1

        wait_for(lambda: replaced(first))
        assert len([one for one in seen if one.issuer == first]) > 2

        second = pair.served()[0].issuer
        kube.delete("v1/Secret", "certs-webhook-ca")
        wait_for(lambda: replaced(second))
    assert not failures
    pair.assert_it_is_called()


def test_no_request_fails_when_a_new_ca_reaches_one_pod_before_the_other(
    start, kube, folders, traffic, skip
):
    old, new = authority(), authority()
    first = [mount(folder, old) for folder in folders]
    pair = start(Schedule(period=0.1), folders)
    assert pair.served() == first
    skip(3600)
    with traffic(pair.send) as failures:
        for index, folder in enumerate(folders):
            second = mount(folder, new)
            wait_for(lambda: pair.served()[index] == second)  # noqa: B023
            skip(20)
            assert set(pair.bundle()) == {old.certificate_pem, new.certificate_pem}
        skip(600)
        wait_for(lambda: pair.bundle() == [new.certificate_pem])
    assert not failures
    pair.assert_it_is_called()
    assert not kube.list("v1/Secret")


@pytest.mark.parametrize("fault", ["torn key", "ca.crt is behind"])
def test_files_that_do_not_fit_together_are_not_served(start, folders, traffic, fault):
    old = authority()
    first = [mount(folder, old) for folder in folders]
    pair = start(Schedule(**QUICK), folders)
    with traffic(pair.send) as failures:
        for folder in folders:
            if fault == "torn key":
                (folder / "tls.key").write_text("torn")
            else:
                mount(folder, authority(), ca=old)
        wait_for(
            lambda: all(b"errors_total 0.0" not in s.metrics.exposition() for s in pair.servers)
        )
        assert pair.served() == first
        pair.send()
    assert not failures


def test_a_ca_that_something_else_added_stays_until_it_expires(start, folders, skip):
    own, foreign, expired = authority(), authority(), authority(age=3)
    for folder in folders:
        mount(folder, own)
    pair = start(Schedule(period=0.1), folders)
    pair.set_bundle(own, foreign, expired)
    skip(3600)
    wait_for(lambda: expired.certificate_pem not in pair.bundle())
    assert pair.bundle() == [own.certificate_pem, foreign.certificate_pem]


def test_a_rolling_upgrade_keeps_the_ca_and_the_bundles(
    run_operator, kube, release_source, traffic
):
    def stored():
        name = f"policies.{kube.namespace}.rayconcile.io"
        return kube.get("v1/Secret", "policies-webhook-ca"), kube.get(VALIDATING, name)

    def create(**fields):
        metadata = {"name": uuid.uuid4().hex}
        kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, **fields})

    old = run_operator(POLICIES, ray=None, env={"PYTHONPATH": release_source("fa95723")})
    before = stored()
    with traffic(create) as failures:
        run_operator(POLICIES, ray=None)
    assert not failures
    assert old.stop() == 0
    with pytest.raises(ApiError, match="admin may not"):
        create(data={"refuse": "CREATE"})
    assert stored() == before
