"""An operator for the namespace benchmarks. It notes each object that comes or leaves."""

import os
from typing import Any

from work import GROUP, VERSION

from rayconcile import Context, Operator

operator = Operator("bench", namespace_selector="selected")
NOTES = os.open(os.environ["BENCH_NOTES"], os.O_WRONLY | os.O_APPEND)


@operator.controller(f"{GROUP}/{VERSION}/Sample", owns=["v1/ConfigMap"], prune=True)
async def sample(obj: dict[str, Any], ctx: Context) -> None:
    await ctx.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "child"}})
    os.write(NOTES, f"came {obj['metadata']['namespace']}\n".encode())


@sample.deleted
async def left(obj: dict[str, Any], ctx: Context) -> None:
    os.write(NOTES, f"left {obj['metadata']['namespace']}\n".encode())
