"""The webhook server at its limits: when it stops, under large reviews, and out of threads."""

import asyncio
import contextlib
import json
import socket
import ssl
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPSConnection
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from rayconcile import Operator
from rayconcile.api.operator import plan_of
from rayconcile.cli.main import main
from rayconcile.deploy.webhooks import configurations
from rayconcile.kube.credentials import Credentials, Source
from rayconcile.testing import wait_for
from rayconcile.testing.webhook_service import WebhookService
from rayconcile.webhook.rotation import Schedule
from rayconcile.webhook.server import serving_webhooks

HANGING = Path(__file__).parents[2] / "operators/hanging_webhooks.py"
VALIDATING = "admissionregistration.k8s.io/v1/ValidatingWebhookConfiguration"


def config_map(**fields):
    metadata = {"name": uuid.uuid4().hex}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, **fields}


def review():
    request = {"uid": "1", "operation": "CREATE", "object": config_map()}
    return {"kind": "AdmissionReview", "request": request}


def connect(port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return contextlib.closing(HTTPSConnection("127.0.0.1", port, context=context, timeout=30))


def get(port, path):
    with connect(port) as connection:
        connection.request("GET", path)
        return connection.getresponse().status


class Server:
    """One replica's webhooks, in this process."""

    def __init__(self, plan, kubeconfig):
        listener = socket.create_server(("127.0.0.1", 0))
        self.webhook_port, self.stopping = listener.getsockname()[1], threading.Event()
        credentials, self.webhooks = Credentials(Source.from_kubeconfig(kubeconfig)), None

        async def serve():
            async with serving_webhooks(plan, credentials, listener, Schedule(period=0.1)) as one:
                self.webhooks = one
                await asyncio.to_thread(self.stopping.wait)

        self._thread = threading.Thread(target=asyncio.run, args=(serve(),))
        self._thread.start()

    def stop(self):
        self.stopping.set()
        self._thread.join()


@pytest.fixture
def served(control_plane, kube):
    """`served.start()` adds a replica behind one address. `served.sizes` are the objects' sizes."""
    with contextlib.ExitStack() as cleanup:
        service, sizes = cleanup.enter_context(contextlib.closing(WebhookService(kube))), []
        operator = Operator("serving", namespace=kube.namespace, webhook_url=service.url)

        @operator.validator("v1/ConfigMap", timeout=29)
        def check(obj, request):
            sizes.append(len(json.dumps(obj)))

        (configuration,) = kube.apply(configurations(plan := plan_of(operator), kube.namespace))
        cleanup.callback(kube.delete, VALIDATING, configuration["metadata"]["name"])
        service._listen()

        def start():
            server = Server(plan, control_plane.kubeconfig)
            cleanup.callback(server.stop)
            wait_for(lambda: server.webhooks and not server.webhooks.problems)
            service._replicas.append(server)
            return server

        yield SimpleNamespace(start=start, sizes=sizes)


def test_no_request_fails_through_rolling_restarts(served, kube, traffic):
    old = served.start()
    with contextlib.ExitStack() as streams:
        failures = [
            streams.enter_context(traffic(lambda: kube.create(config_map()))) for _ in range(6)
        ]
        for _ in range(3):
            new = served.start()
            old.stop()
            old = new
    assert not any(failures)
    assert served.sizes


def test_a_stopping_replica_answers_on_a_kept_connection_and_then_closes_it(served, monkeypatch):
    server = served.start()
    with connect(server.webhook_port) as connection, monkeypatch.context() as patient:
        for name in ("_QUIET", "_LONGEST"):
            patient.setattr(f"rayconcile.webhook.drain.{name}", 60)

        def is_told_to_close():
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/validate/configmap-check", json.dumps(review()), headers)
            response = connection.getresponse()
            assert json.load(response)["response"]["allowed"]
            return response.will_close

        assert not is_told_to_close()
        server.stopping.set()
        wait_for(is_told_to_close)
        assert get(server.webhook_port, "/readyz") == 503


def test_the_largest_object_fits_in_a_review_though_json_escapes_all_of_it(served, kube):
    served.start()
    wait_for(lambda: kube.create(config_map()) and served.sizes)
    name = kube.create(config_map(data={"page": "<>" * 524_000}))["metadata"]["name"]
    assert kube.patch("v1/ConfigMap", name, {"data": {"page": "><" * 524_000}})
    assert min(served.sizes[-2:]) > 2 * 524_000


def probes(runtime):
    """The paths of the liveness and readiness probes in the pod that `manifests` writes."""
    written = CliRunner().invoke(main, ["manifests", str(HANGING), "--runtime", runtime])
    specs = {one["kind"]: one.get("spec") for one in YAML(typ="safe").load_all(written.stdout)}
    group = specs["Deployment"] if runtime == "local" else specs["RayCluster"]["headGroupSpec"]
    (container,) = group["template"]["spec"]["containers"]
    return [container[f"{name}Probe"]["httpGet"]["path"] for name in ("liveness", "readiness")]


async def post_many(url, body):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=False)) as session:

        async def post():
            async with session.post(url, json=body) as response:
                await response.read()

        await asyncio.gather(*(post() for _ in range(280)))


@pytest.mark.parametrize("runtime", ["local", "ray"])
def test_a_replica_fails_its_probes_while_a_webhook_is_out_of_threads(
    run_operator, tmp_path, runtime
):
    release = tmp_path / "release"
    replica = run_operator(HANGING, runtime=runtime, env={"RELEASE": release})
    liveness, readiness = probes(runtime)

    def codes():
        plain = [replica.get(path)[0] for path in (liveness, "/readyz")]
        return [*plain, get(replica.webhook_port, readiness)]

    knot = {"apiVersion": "hanging.example.com/v1alpha1", "kind": "Knot", "metadata": {"name": "k"}}
    wanted = {"uid": "1", "desiredAPIVersion": "hanging.example.com/v1"}
    conversion = {
        "kind": "ConversionReview",
        "request": wanted | {"objects": [knot | {"spec": {}}]},
    }
    for title, path, body in (
        ("the validator check", "/validate/configmap-check", review()),
        ("the mutator change", "/mutate/configmap-change", review()),
        ("conversion", "/convert", conversion),
    ):
        with ThreadPoolExecutor(1) as thread:
            url = f"https://127.0.0.1:{replica.webhook_port}{path}"
            posting = thread.submit(asyncio.run, post_many(url, body))
            try:
                wait_for(lambda: codes() == [503] * 3)
                assert f"{title} has 256 calls" in replica.get(liveness)[1]
            finally:
                release.touch()
        posting.result()
        wait_for(lambda: codes() == [200] * 3)
        wait_for(lambda: replica.processes()[0].num_threads() < 100)
        release.unlink()
