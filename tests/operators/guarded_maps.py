"""A controller with a finalizer, and webhooks for the same kind that would refuse or change it."""

from rayconcile import Denied, Operator

operator = Operator("guarded")
MAP = "v1/ConfigMap"


@operator.mutator(MAP)
async def stamp(obj, request):
    obj["metadata"].setdefault("annotations", {})["stamped"] = "yes"


@operator.validator(MAP)
async def current(obj, request):
    if "outdated" in obj.get("data", {}):
        raise Denied("data.outdated is no longer allowed")


@operator.controller(MAP, label_selector="guarded")
async def copy(obj, ctx):
    metadata = {"name": f"{obj['metadata']['name']}-copy"}
    data = {"attempt": str(ctx.attempt)}
    await ctx.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})


@copy.finalizer
async def clean(obj, ctx):
    pass
