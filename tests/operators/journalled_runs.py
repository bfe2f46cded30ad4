"""Runs each Widget again and again, and notes each run in a file that all replicas share.

It uses only what release fa95723 has. While a file in `FOLDER` has a Widget's name, that Widget's
run goes on, cancelled or not.
"""

import asyncio
import contextlib
import os
from pathlib import Path

from rayconcile import Operator, Requeue

operator = Operator("journalled")
FOLDER = Path(os.environ["FOLDER"])


def note(event, obj):
    with (FOLDER / "journal").open("a") as journal:
        journal.write(f"{event} {obj['metadata']['name']} {os.getpid()}\n")


@operator.controller("watches.example.com/v1/Widget", owns=["v1/ConfigMap"], prune=True)
async def widget(obj, ctx):
    name = obj["metadata"]["name"]
    note("start", obj)
    try:
        await ctx.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}})
        if (FOLDER / name).exists():
            note("held", obj)
        while (FOLDER / name).exists():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.05)
        ctx.set_status(pid=os.getpid(), term=ctx.term)
    finally:
        note("end", obj)
    return Requeue(after=0.5)


@widget.finalizer
async def clean_up(obj, ctx):
    note("finalized", obj)
