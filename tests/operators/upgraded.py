"""Runs on every release. It uses what that release has, and notes finalizers in a file."""

import inspect
import os

from rayconcile import Context, Operator

OWNER, MAP, SECRET = "writes.example.com/v1/Owner", "v1/ConfigMap", "v1/Secret"
LATER = "field_manager" in inspect.signature(Context.apply).parameters
RELEASE, FINALIZED = os.environ["RELEASE"], os.environ["FINALIZED"]

operator = Operator("upgraded")


def child(kind, owner, suffix, **fields):
    meta = {"name": f"{owner['metadata']['name']}-{suffix}", **fields.pop("metadata", {})}
    return {"apiVersion": "v1", "kind": kind.removeprefix("v1/"), "metadata": meta, **fields}


@operator.controller(OWNER, owns=[MAP, SECRET], **({"prune": True} if LATER else {}))
async def main(owner, ctx):
    spec = owner["spec"]
    data = dict.fromkeys(spec["keys"], "1")
    await ctx.apply(child(MAP, owner, "settings", data=data))
    login = child(SECRET, owner, "login", stringData={"password": os.urandom(8).hex()})
    if not await ctx.get(SECRET, login["metadata"]["name"]):
        await ctx.create(login)
    if RELEASE == "now":
        await ctx.apply(child(SECRET, owner, "login", metadata={"labels": {"app": "web"}}))
    if spec["extra"]:
        await ctx.apply(child(MAP, owner, "extra", data=data))
    if spec["extra"] and LATER:
        await ctx.apply(child(MAP, owner, "named", data=data), field_manager="extra")
    if spec["extra"] and spec["shared"]:
        await ctx.apply(child(MAP, owner, "shared", metadata={"annotations": {"by": "main"}}))
    ctx.set_status(main=RELEASE)


@main.finalizer
def clean_up(owner, ctx):
    with open(FINALIZED, "a") as file:
        print(owner["metadata"]["name"], file=file)


if os.environ.get("SECOND_CONTROLLER"):

    @operator.controller(OWNER, owns=[MAP])
    async def keeper(owner, ctx):
        await ctx.apply(child(MAP, owner, "shared", data={"a": "1"}), field_manager="creds")
        ctx.set_status(keeper=RELEASE)
