"""Its validator holds a delete until the handler has run, and so has attached its finalizer."""

import asyncio
import os
from pathlib import Path

from rayconcile import Operator

operator = Operator("held")
FOLDER, MAP = Path(os.environ["FOLDER"]), "v1/ConfigMap"


@operator.controller(MAP, gate=lambda obj: "wanted" in obj.get("data", {}))
async def main(obj, ctx):
    (FOLDER / "reconciled").touch()


@main.finalizer
async def clean(obj, ctx):
    (FOLDER / "finalized").write_text(obj["metadata"]["name"])


@operator.validator(MAP, operations=["DELETE"])
async def hold(obj, request):
    (FOLDER / "deleting").touch()
    for _ in range(160):
        if (FOLDER / "reconciled").exists():
            return
        await asyncio.sleep(0.05)
