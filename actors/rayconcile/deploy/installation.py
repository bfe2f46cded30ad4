"""What `rayconcile manifests` was asked to install, and where."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rayconcile.api.plan import Plan
from rayconcile.deploy.launch import Launch
from rayconcile.errors import ConfigError
from rayconcile.kube.kinds import Object
from rayconcile.model.quantities import shape_of

ANY_NAMESPACE = "install-namespace-5d41c7"
"""Stands for the namespace in a chart or a kustomization, until their tool fills it in."""


@dataclass(frozen=True)
class Size:
    """A container's resources, as Kubernetes quantities."""

    requests: Mapping[str, str] = field(default_factory=dict)
    limits: Mapping[str, str] = field(default_factory=dict)

    def over(self, default: "Size") -> "Size":
        """This size, completed by `default`. A default gives way to what it would contradict."""
        requests = {**default.requests, **self.requests}
        limits = {**default.limits, **self.limits}
        for name in list(requests):
            if name in self.requests and name in self.limits:
                if amount(requests[name]) > amount(limits[name]):
                    raise ConfigError(
                        f"the request for {name}, {requests[name]}, is above its limit, "
                        f"{limits[name]}; lower the request or raise the limit"
                    )
            # Kubernetes wants the request and the limit of a device to be equal.
            elif "/" in name or (name in limits and amount(requests[name]) > amount(limits[name])):
                requests[name] = limits[name] = self.limits.get(name, requests[name])
        return Size(requests, limits)


def amount(quantity: str) -> float:
    return dict(shape_of({"amount": quantity})).get("amount", 0)


@dataclass(frozen=True)
class PodOptions:
    """What the user adds to the pods. Ray workers have a size and a node selector of their own."""

    env: Mapping[str, str]
    secret_env: Mapping[str, tuple[str, str]]
    """For each variable, a Secret and its key."""
    env_from_secrets: Sequence[str]
    secret_mounts: Mapping[str, str]
    """For each folder, a Secret."""
    image_pull_secrets: Sequence[str]
    tolerations: Sequence[Object]
    node_selector: Mapping[str, str]
    size: Size
    worker_node_selector: Mapping[str, str]
    worker_size: Size
    user: int | None
    read_only_root: bool

    @property
    def has_worker_options(self) -> bool:
        return bool(self.worker_node_selector) or self.worker_size != Size()


@dataclass(frozen=True)
class Installation:
    plan: Plan
    launch: Launch
    namespace: str
    image: str
    replicas: int
    workers: int
    ray_dashboard: bool
    pods: PodOptions
    max_workers: int | None = None
    """With it, Ray's autoscaler adds workers."""
    recreate_pods: bool = False


def must_run_alone(plan: Plan) -> bool:
    """Whether two replicas would both reconcile."""
    return bool(plan.controllers) and plan.settings.leader_election == "none"


def lease_namespace_warnings(plan: Plan) -> list[str]:
    """The default cannot change: old and new replicas would then hold different Leases."""
    settings, listed = plan.settings, plan.settings.named_namespaces
    kept = ["Lease"] if plan.controllers and settings.leader_election == "single" else []
    elsewhere = settings.webhook_url and settings.webhook_cert_dir
    kept += ["webhook resources"] if plan.has_webhooks and not elsewhere else []
    if settings.lease_namespace or len(listed) < 2 or not kept:
        return []
    return [
        f"the operator keeps its {' and '.join(kept)} in {listed[0]}, the first of its namespaces. "
        f"If {listed[0]} is deleted, it stops in the others too; "
        "set lease_namespace to a namespace that will stay"
    ]
