"""Sweeps for `ctx.map`. Each Secret asks for one, and each task leaves a line in its `folder`."""

import base64
import functools
import json
import os
import time
from pathlib import Path

import ray

from rayconcile import Operator, Watch

operator = Operator("sweeps")


def note(folder, what, line):
    with Path(folder, what).open("ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


def trial(spec, term, number):
    note(spec["folder"], "started", number)
    time.sleep(spec.get("seconds", 0))
    while number >= spec.get("held_from", number + 1) and not Path(spec["folder"], "go").exists():
        time.sleep(0.05)
    if number in spec.get("failing", ()):
        raise ValueError("the loss diverged")
    return {"square": number * number, "term": term}


def stubborn(spec, term, number):
    """It needs a while to save its state."""
    note(spec["folder"], "pids", os.getpid())
    note(spec["folder"], "started", number)
    try:
        for _ in range(spec["naps"]):
            time.sleep(60 / spec["naps"])
    finally:
        note(spec["folder"], "interrupted", number)
        time.sleep(spec["saving"])
        note(spec["folder"], "saved", number)


@operator.controller(
    "v1/Secret",
    label_selector="sweep",
    owns=["v1/ConfigMap"],
    watches=[Watch("v1/ConfigMap", broadcast=True)],
    prune=True,
)
async def sweep(obj, ctx):
    spec = json.loads(base64.b64decode(obj["data"]["spec"]))
    note(spec["folder"], "runs", ctx.term)
    function = functools.partial(stubborn if "saving" in spec else trial, spec, ctx.term)
    if "needs" in spec:
        function = ray.remote(name="train", **spec["needs"])(lambda number: number)
    items = {f"web-{number:02}": number for number in range(spec["entries"])}
    pairs = [pair async for pair in ctx.map(function, items, checkpoint="trials")]
    note(spec["folder"], "results", json.dumps(pairs))
