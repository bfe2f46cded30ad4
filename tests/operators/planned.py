"""Does what each ConfigMap's `act` says. It is for `plan` and `render`."""

import base64
import os
from pathlib import Path

from rayconcile import Operator, Requeue, Waiting, Watch

MAP, SECRET, DEPLOYMENT = "v1/ConfigMap", "v1/Secret", "apps/v1/Deployment"
ABSENT = "absent.example.com/v1/Thing"
operator = Operator("planned", runtime=os.environ.get("PLANNED_RUNTIME", "local"))


def manifest(kind, name, **body):
    version, _, kind = kind.rpartition("/")
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}


def deployment(name, *containers, **spec):
    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": list(containers)}}
    spec |= {"selector": {"matchLabels": {"a": "b"}}, "template": template}
    return manifest(DEPLOYMENT, name, spec=spec)


@operator.lifespan
def state():
    yield {"image": os.environ.get("PLANNED_IMAGE", "web:1")}


@operator.controller(
    MAP,
    label_selector="planned",
    owns=[SECRET, DEPLOYMENT, ABSENT],
    optional=[ABSENT],
    watches=[Watch(SECRET, referenced_by="data.secret")],
    gate=lambda obj: obj["data"]["act"] != "paused",
    prune=True,
)
async def main(obj, ctx):
    name, data = obj["metadata"]["name"], obj["data"]
    print("a handler's own output")
    if outside := os.environ.get("PLANNED_OUTSIDE"):
        Path(outside).write_text(f"dry_run={ctx.dry_run}")
    web = {"name": "web", "image": ctx.state["image"]}
    match data["act"]:
        case "serve":
            source = await ctx.cache.get(SECRET, data["secret"])
            password = base64.b64decode(source["data"]["password"]).decode()
            await ctx.apply(deployment(name, web | {"env": [{"name": "PW", "value": password}]}))
            await ctx.apply(manifest(SECRET, f"{name}-copy", data=source["data"]))
            if ctx.state["image"] == "web:1":
                await ctx.apply(manifest(SECRET, f"{name}-old"))
            ctx.record_event("Served", name)
        case "read back":
            if not await ctx.get(SECRET, "made"):
                await ctx.create(manifest(SECRET, "made", stringData={"a": "1"}))
            await ctx.patch(SECRET, "made", {"metadata": {"labels": {"new": "yes"}}})
            await ctx.delete(SECRET, "doomed")
            seen = [await ctx.get(SECRET, "made"), *await ctx.list(SECRET, label_selector="new")]
            seen += await ctx.cache.list(SECRET, label_selector="new")
            gone = await ctx.get(SECRET, "doomed"), await ctx.cache.get(SECRET, "doomed")
            raise Waiting(f"saw {[one['metadata']['labels'] for one in seen]} and {gone}")
        case "recreate":
            strategy = {"type": "Recreate", "rollingUpdate": None}
            await ctx.patch(DEPLOYMENT, name, {"spec": {"strategy": strategy}})
            wanted = deployment(name, web, strategy={"type": "Recreate"})
            await ctx.apply(wanted, adopt=True, take_over=["kube-test-client"])
        case "new namespace":
            await ctx.apply(manifest("v1/Namespace", data["space"]), owned=False)
            inside = manifest(MAP, "inside")
            inside["metadata"]["namespace"] = data["space"]
            await ctx.apply(inside, owned=False)
        case "by reference":
            source = {"secretKeyRef": {"name": "db", "key": "password"}}
            wanted = deployment(name, web | {"env": [{"name": "PW", "valueFrom": source}]})
            await ctx.apply(wanted, adopt=True, take_over=["kube-test-client"])
        case "bind":
            binding = manifest("v1/Binding", "web-0", target={"name": "node-01"})
            await ctx.create(binding, subresource="binding")
        case "invalid":
            await ctx.apply(deployment(name, {"name": "Not_A_Name", "image": "web:1"}))
        case "fail":
            raise ValueError("no [red]database[/red]\x1b[2J")
        case "requeue":
            return Requeue(0)
        case "churn":
            await ctx.apply(manifest(SECRET, name, stringData={"random": os.urandom(8).hex()}))
        case "proxy":
            await ctx.patch("v1/Service", "web", {}, subresource="proxy")
        case "ray":
            import ray

            pid = await ctx.results(ray.remote(lambda: os.getpid()).remote())
            raise Waiting(f"another process: {pid != os.getpid()}")
        case "no ray":
            import ray

            raise Waiting(f"started: {ray.is_initialized()}")
