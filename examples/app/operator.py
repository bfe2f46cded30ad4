"""Rolls out each App in steps: a password, a migration Job, and only then the Deployment."""

import hashlib
import json
import secrets
from typing import Any

from kubernetes.client import (
    V1Container,
    V1Deployment,
    V1DeploymentSpec,
    V1EnvFromSource,
    V1Ingress,
    V1Job,
    V1JobSpec,
    V1LabelSelector,
    V1ObjectMeta,
    V1PodSpec,
    V1PodTemplateSpec,
    V1Secret,
    V1SecretEnvSource,
    V1Service,
    V1ServicePort,
    V1ServiceSpec,
    V2CrossVersionObjectReference,
    V2HorizontalPodAutoscaler,
    V2HorizontalPodAutoscalerSpec,
)
from pydantic import BaseModel, Field

from rayconcile import Context, Operator, Resource, Waiting, Watch, require_ready

MONITOR = "monitoring.coreos.com/v1/ServiceMonitor"
operator = Operator("apps")


class Autoscale(BaseModel):
    min_replicas: int = Field(default=1, ge=1)
    max_replicas: int = Field(ge=1)


class AppSpec(BaseModel):
    image: str
    migrate: list[str] = Field(default=["migrate"], description="The arguments of the migration.")
    port: int = Field(default=8080, ge=1, le=65535)
    replicas: int = Field(default=1, ge=0, description="Ignored while `autoscale` is set.")
    autoscale: Autoscale | None = None
    host: str | None = Field(default=None, description="With it, the App gets an Ingress.")
    env_secret: str | None = Field(default=None, description="The Pods restart when it changes.")


class AppStatus(BaseModel):
    url: str | None = None


class App(
    Resource,
    group="demo.example.com",
    version="v1",
    columns={"Ready": '.status.conditions[?(@.type=="Ready")].status', "URL": ".status.url"},
):
    spec: AppSpec
    status: AppStatus | None = None


@operator.controller(
    App,
    owns=[V1Secret, V1Job, V1Deployment, V1Service, V1Ingress, V2HorizontalPodAutoscaler, MONITOR],
    optional=[MONITOR],
    watches=[Watch(V1Secret, referenced_by=lambda obj: obj.spec.env_secret)],
    prune=True,
    ready_condition=True,
)
async def app(obj: App, ctx: Context) -> None:
    env = None
    if (name := obj.spec.env_secret) and not (env := await ctx.cache.get(V1Secret, name)):
        raise Waiting(f"the Secret {name} does not exist", reason="SecretMissing")
    await ctx.apply(password(obj), once=True)
    require_ready(await ctx.apply(migration(obj), replace=True))

    deployment = await ctx.apply(web(obj, env))
    if obj.spec.autoscale:
        await ctx.apply(autoscaler(obj, obj.spec.autoscale))
    else:
        # Nothing is pruned during a rollout, and the old autoscaler would undo the count.
        if await ctx.cache.get(V2HorizontalPodAutoscaler, obj.name):
            await ctx.delete_children(V2HorizontalPodAutoscaler, obj.name)
        # Under a name of its own, so that the count stays as it is when an autoscaler takes over.
        deployment = await ctx.apply(replicas(obj), field_manager="replicas")
    await ctx.apply(service(obj))
    if obj.spec.host:
        await ctx.apply(ingress(obj))
    if await ctx.serves(MONITOR):
        await ctx.apply(monitor(obj))
    ctx.set_status(AppStatus(url=obj.spec.host and f"http://{obj.spec.host}"))
    require_ready(deployment)


@app.finalizer
async def teardown(obj: App, ctx: Context) -> None:
    """Traffic stops first, and the password goes only when no Pod needs it."""
    for kind in (V1Ingress, V1Deployment, V1Job, V1Secret):
        await ctx.delete_children(kind)


def labels(obj: App) -> dict[str, str]:
    return {"demo.example.com/app": obj.name}


def password(obj: App) -> V1Secret:
    generated = {"DATABASE_PASSWORD": secrets.token_urlsafe(24)}
    return V1Secret(metadata=V1ObjectMeta(name=f"{obj.name}-password"), string_data=generated)


def container(obj: App, args: list[str] | None = None) -> V1Container:
    names = filter(None, (f"{obj.name}-password", obj.spec.env_secret))
    env = [V1EnvFromSource(secret_ref=V1SecretEnvSource(name=name)) for name in names]
    return V1Container(name="app", image=obj.spec.image, args=args, env_from=env)


def migration(obj: App) -> V1Job:
    pod = V1PodSpec(containers=[container(obj, obj.spec.migrate)], restart_policy="Never")
    spec = V1JobSpec(template=V1PodTemplateSpec(spec=pod), backoff_limit=2)
    return V1Job(metadata=V1ObjectMeta(name=f"{obj.name}-migrate"), spec=spec)


def web(obj: App, env: V1Secret | None) -> V1Deployment:
    # The UID salts the digest, so that it cannot be looked up in a table of known passwords.
    values = json.dumps([obj.metadata.uid, env and env.data], sort_keys=True)
    restart = {"demo.example.com/env": hashlib.sha256(values.encode()).hexdigest()}
    template = V1PodTemplateSpec(
        metadata=V1ObjectMeta(labels=labels(obj), annotations=restart),
        spec=V1PodSpec(containers=[container(obj)]),
    )
    spec = V1DeploymentSpec(selector=V1LabelSelector(match_labels=labels(obj)), template=template)
    return V1Deployment(metadata=V1ObjectMeta(name=obj.name), spec=spec)


def replicas(obj: App) -> dict[str, Any]:
    head = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": obj.name}}
    return {**head, "spec": {"replicas": obj.spec.replicas}}


def autoscaler(obj: App, limits: Autoscale) -> V2HorizontalPodAutoscaler:
    target = V2CrossVersionObjectReference(api_version="apps/v1", kind="Deployment", name=obj.name)
    spec = V2HorizontalPodAutoscalerSpec(
        scale_target_ref=target, min_replicas=limits.min_replicas, max_replicas=limits.max_replicas
    )
    return V2HorizontalPodAutoscaler(metadata=V1ObjectMeta(name=obj.name), spec=spec)


def service(obj: App) -> V1Service:
    port = V1ServicePort(name="http", port=80, target_port=obj.spec.port)
    spec = V1ServiceSpec(selector=labels(obj), ports=[port])
    return V1Service(metadata=V1ObjectMeta(name=obj.name, labels=labels(obj)), spec=spec)


def ingress(obj: App) -> dict[str, Any]:
    backend = {"service": {"name": obj.name, "port": {"name": "http"}}}
    paths = [{"path": "/", "pathType": "Prefix", "backend": backend}]
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "Ingress",
        "metadata": {"name": obj.name},
        "spec": {"rules": [{"host": obj.spec.host, "http": {"paths": paths}}]},
    }


def monitor(obj: App) -> dict[str, Any]:
    return {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "ServiceMonitor",
        "metadata": {"name": obj.name},
        "spec": {"selector": {"matchLabels": labels(obj)}, "endpoints": [{"port": "http"}]},
    }
