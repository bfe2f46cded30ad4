"""Spans, as a collector receives them over OTLP."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from rayconcile.testing import RayCluster, wait_for

OPERATOR, PASSWORD = Path(__file__).parents[2] / "operators/traced.py", "s3cret-Passw0rd"


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            for group in ExportTraceServiceRequest.FromString(server.bodies[-1]).resource_spans:
                server.services.add(attributes(group.resource)["service.name"])
                server.spans += (span for scope in group.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.spans, server.services = [], [], set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def attributes(holder):
    return {one.key: one.value.string_value for one in holder.attributes}


def lineage(spans, name):
    """The first span of that name and all that is above it, or `None` while one is missing."""
    by_id = {span.span_id: span for span in spans}
    line = [next((span for span in spans if span.name == name), None)]
    while line[-1] and line[-1].parent_span_id:
        line.append(by_id.get(line[-1].parent_span_id))
    return line if line[-1] else None


@pytest.mark.parametrize("runtime", ["local", "ray"])
def test_one_trace_covers_a_run(request, kube, run_operator, fault_proxy, collector, runtime):
    where = {"runtime": runtime}
    if runtime == "ray":
        cluster = RayCluster().start()
        request.addfinalizer(cluster.stop)
        cluster.add_node(resources={"far": 1})
        where = {"ray": cluster}
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
    variables["OTEL_BSP_SCHEDULE_DELAY"] = "100"
    settings = {"log_format": "json", "kubeconfig": fault_proxy.kubeconfig, "backoff_base": 30}
    replica = run_operator(OPERATOR, env=variables, **settings, **where)
    head = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db"}}
    kube.create(head | {"stringData": {"password": PASSWORD}})
    meta, data = (
        {"name": "web-01", "labels": {"traced": "yes"}},
        {"ray": "no" if runtime == "local" else "yes"},
    )
    obj = kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, "data": data})

    def names(leaf):
        return [span.name for span in wait_for(lambda: lineage(collector.spans, leaf))]

    assert names("queue") == ["queue", "reconcile traced"]
    assert names("create Event") == ["create Event", "run", "reconcile traced"]
    assert names("the author's") == ["the author's", "run", "reconcile traced"]
    root = lineage(collector.spans, "queue")[-1]
    said = "ValueError: cannot log in with [secret]"
    if runtime == "ray":
        assert names("in the task")[:3] == ["in the task", "ray task score", "the author's"]
        *_, top = lineage(collector.spans, "in the task")
        assert top == root
        said += " (in the Ray task score)"
    assert root.status.message == kube.events(obj)[0]["message"] == said
    assert attributes(root)["rayconcile.object"] == f"{kube.namespace}/web-01"

    trace_id = root.trace_id.hex()
    assert any(
        trace_id in one.headers.get("traceparent", "")
        for one in fault_proxy.requests(path="/secrets/db")
    )
    line = wait_for(lambda: [one for one in replica.logs().splitlines() if '"scoring"' in one])[0]
    assert json.loads(line)["trace_id"] == trace_id
    assert wait_for(lambda: [one for one in collector.spans if one.name.startswith("webhook /")])
    assert not [span for span in collector.spans if "Lease" in span.name]
    assert collector.services == {"traced"}
    assert PASSWORD.encode() not in b"".join(collector.bodies)
