"""KubeRay resources for an operator: each replica is a RayCluster whose head runs the driver.

The head's container starts Ray and then becomes the driver. So the kubelet restarts the two
together, a stop signal reaches the driver while Ray still stands, and nothing needs the Jobs API.
"""

import importlib.metadata
import math

from rayconcile.deploy.installation import Installation, Size, amount
from rayconcile.deploy.launch import stop_seconds
from rayconcile.deploy.pods import (
    container_security,
    disruption_budget,
    driver_pod,
    manifest,
    open_ports,
    pod,
    shared_manifests,
)
from rayconcile.errors import ConfigError
from rayconcile.kube.kinds import Object
from rayconcile.model.quantities import describe, shape_of
from rayconcile.webhook.names import dns_name

_REPLICA_LABEL = "rayconcile.io/replica"
_GCS_PORT = 6379
_DASHBOARD_PORT = 8265
_AGENT_PORT = 52365
_MIB = 2**20
_GPU = "nvidia.com/gpu"
_SECONDS_TO_EXIT = 10
# The requests cover an idle replica, as docs/deployment.md measures it. The head has no CPU
# limit, since throttling delays the Lease's renewal.
_HEAD_SIZE = Size({"cpu": "250m", "memory": "1Gi"}, {"memory": "4Gi"})
_WORKER_MIB, _WORKER_MOST_MIB = 768, 2048
_WORKER_CPUS, _WORKER_MOST_CPUS = 0.1, 2
_RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would otherwise lower the priority of the leader actor, and delay renewals.
    "RAY_worker_niceness": "0",
}


def cluster_prefix(operator: str) -> str:
    """A replica's RayCluster is named this and a number."""
    # Not `<operator>-`: a RayJob of such a name owns the Service that the RayCluster would need.
    return dns_name(f"{operator}-ray-")


def kuberay_manifests(site: Installation) -> list[Object]:
    settings = site.plan.settings
    if not site.plan.controllers:
        raise ConfigError("an operator with no controller does not use Ray; pass --runtime local")
    if settings.ray_address:
        raise ConfigError("ray_address is set, but each replica has its own Ray cluster; unset it")
    for name, port in (("http_port", settings.http_port), ("webhook_port", settings.webhook_port)):
        if port in (_GCS_PORT, _DASHBOARD_PORT, _AGENT_PORT):
            raise ConfigError(f"{name} is {port}, which Ray uses; choose another")
    # Kubernetes cannot work out `maxUnavailable` for the pods of a RayCluster.
    budget = disruption_budget(site, "ray", minAvailable=site.replicas - 1)
    manifests = [*shared_manifests(site), budget]
    for index in range(site.replicas):
        name = f"{cluster_prefix(site.plan.name)}{index}"
        head, workers = _head(site), _workers(site)
        for group in (head, *workers):
            group["template"]["metadata"]["labels"][_REPLICA_LABEL] = name
        spec = {
            "rayVersion": importlib.metadata.version("ray"),
            "authOptions": {"mode": "token"},
            "headGroupSpec": head,
            "workerGroupSpecs": workers,
            **({"upgradeStrategy": {"type": "Recreate"}} if site.recreate_pods else {}),
            **(_autoscaler(site) if site.max_workers else {}),
        }
        cluster = manifest(site, "ray.io/v1", "RayCluster", name, spec=spec)
        manifests += [_network_policy(site, name), cluster]
    return manifests


def _autoscaler(site: Installation) -> Object:
    """KubeRay adds it to the head's pod, and lets the pod's account change the RayCluster."""
    options = {"securityContext": container_security(site)}
    return {"enableInTreeAutoscaling": True, "autoscalerOptions": options}


def _head(site: Installation) -> Object:
    template = driver_pod(site, "ray", _HEAD_SIZE, _RAY_VARIABLES)
    [container] = template["spec"]["containers"]
    # KubeRay adds a `metrics` port of 8080 unless there is one, and the operator's default is 8080.
    settings = site.plan.settings
    ray_metrics = min({8090, 8091, 8092} - {settings.http_port, settings.webhook_port})
    container.setdefault("ports", []).extend(
        {"name": name, "containerPort": port}
        for name, port in (("gcs-server", _GCS_PORT), ("metrics", ray_metrics))
    )
    flags = [
        f"--port={_GCS_PORT}",
        # Runs that reserve CPUs go to the workers, and cannot starve the Lease's renewal.
        "--num-cpus=0",
        f"--metrics-export-port={ray_metrics}",
        f"--include-dashboard={str(site.ray_dashboard).lower()}",
        "--dashboard-host=127.0.0.1",
        "--no-monitor",
    ]
    # Ray starts outside the operator's folder, where an operator.py would hide the standard one.
    start = f"(cd / && ray start --head {' '.join(flags)} >/dev/null)"
    script = f'ulimit -n 65536 2>/dev/null; {start} && exec "$@"'
    driver = [*container["command"], f"--ray-address=127.0.0.1:{_GCS_PORT}"]
    container["command"] = ["sh", "-c", script, "sh", *driver]
    template["metadata"].setdefault("annotations", {})["ray.io/overwrite-container-cmd"] = "true"
    # The pod's own first process then reaps Ray's, and the shell can be stopped while Ray starts.
    template["spec"]["shareProcessNamespace"] = True
    # The autoscaler learns a node's CPUs from here, and not from the command.
    return {"rayStartParams": {"num-cpus": "0"} if site.max_workers else {}, "template": template}


def _workers(site: Installation) -> list[Object]:
    reserved = _largest_reservation(site)
    if not (most := site.max_workers or site.workers):
        if lacking := [item for item in reserved.items() if item[0] != "memory"]:
            raise ConfigError(
                f"a run reserves {describe(tuple(lacking))}, which only a Ray worker has; "
                "pass --workers 1 or more"
            )
        return []
    size = _worker_size(
        site, reserved.pop("CPU", 0), reserved.pop("memory", 0), reserved.pop("GPU", 0)
    )
    # On SIGTERM, Ray takes no new work to the node, and waits this long for what runs there.
    patience = stop_seconds(site.plan.settings) - _SECONDS_TO_EXIT
    variables = {**_RAY_VARIABLES, "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(patience)}
    template = pod(site, "ray-worker", size, variables)
    if site.pods.worker_node_selector:
        template["spec"].setdefault("nodeSelector", {}).update(site.pods.worker_node_selector)
    probe = {"httpGet": {"path": "/api/healthz", "port": _AGENT_PORT}, "timeoutSeconds": 10}
    template["spec"]["containers"][0] |= {
        "readinessProbe": {**probe, "periodSeconds": 5},
        "livenessProbe": {**probe, "initialDelaySeconds": 30, "failureThreshold": 6},
    }
    custom = {key: str(math.ceil(count)) for key, count in reserved.items()}
    group = {
        "groupName": "workers",
        "replicas": site.workers,
        "minReplicas": site.workers,
        "maxReplicas": most,
        **({"resources": custom} if custom else {}),
        "rayStartParams": {},
        "template": template,
    }
    return [group]


def _largest_reservation(site: Installation) -> dict[str, float]:
    """Of those that are known before a run."""
    largest: dict[str, float] = {}
    for spec in site.plan.controllers:
        if spec.resources is not None and not callable(spec.resources):
            for key, count in shape_of(spec.resources):
                largest[key] = max(count, largest.get(key, 0))
    return largest


def _worker_size(site: Installation, cpus: float, memory: float, gpus: float) -> Size:
    """KubeRay tells Ray that a worker has what its limits say."""
    mib = math.ceil(memory / _MIB)
    devices = {_GPU: str(math.ceil(gpus))} if gpus else {}
    requests = {
        "cpu": f"{math.ceil(max(_WORKER_CPUS, cpus) * 1000)}m",
        "memory": f"{_WORKER_MIB + mib}Mi",
    }
    limits = {
        "cpu": str(max(_WORKER_MOST_CPUS, math.ceil(cpus))),
        "memory": f"{_WORKER_MOST_MIB + mib}Mi",
    }
    size = site.pods.worker_size.over(Size(requests | devices, limits | devices))
    for name, needed in (("cpu", cpus), ("memory", memory), (_GPU, gpus)):
        if needed and amount(size.limits[name]) < needed:
            raise ConfigError(
                f"a run reserves {name}={needed:.12g}, and would never fit a worker whose limit "
                f"is {size.limits[name]}; raise --worker-limit {name}"
            )
    return size


def _network_policy(site: Installation, name: str) -> Object:
    own = {"matchLabels": {_REPLICA_LABEL: name}}
    ingress: list[Object] = [{"from": [{"podSelector": own}]}]
    # By name, since on a worker the same number may be one of Ray's.
    if ports := [{"protocol": "TCP", "port": port} for port in open_ports(site.plan)]:
        ingress.append({"ports": ports})
    spec = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": ingress}
    return manifest(site, "networking.k8s.io/v1", "NetworkPolicy", name, spec=spec)
