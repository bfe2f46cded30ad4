"""One run that fans out: by `ctx.map` with a checkpoint, or by a plain `ray.wait` loop."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import ray
from work import GROUP, VERSION

from rayconcile import BlockingContext, Operator

operator = Operator("bench")
operator.allow("v1/ConfigMap", "list", "create", "patch", "delete")
IN_FLIGHT = 32
"""What `ctx.map` chooses on a small cluster."""


@ray.remote
def compute(entry: tuple[int, float]) -> int:
    number, until = entry[0], time.thread_time() + entry[1]
    while time.thread_time() < until:
        sum(range(1000))
    return number


def plain_loop(items: dict[int, tuple[int, float]]) -> Iterator[tuple[int, int]]:
    keys: dict[Any, int] = {}
    for key, value in items.items():
        keys[compute.remote(value)] = key
        while len(keys) >= IN_FLIGHT or (keys and key == len(items) - 1):
            [done], _ = ray.wait(list(keys))
            yield keys.pop(done), ray.get(done)


@operator.controller(f"{GROUP}/{VERSION}/Sample")
def sample(obj: dict[str, Any], ctx: BlockingContext) -> None:
    spec, process = obj["spec"], psutil.Process()
    # Ray starts its processes for either contender.
    ctx.results([compute.remote((0, 0.05)) for _ in range(IN_FLIGHT)])
    before = most = process.memory_info().rss
    items = {number: (number, spec["burn"]) for number in range(spec["entries"])}
    began, count = time.monotonic(), 0
    pairs = plain_loop(items) if spec["plain"] else ctx.map(compute, items, checkpoint="bench")
    for key, result in pairs:
        count += key == result
        if count % 500 == 0:
            most = max(most, process.memory_info().rss)
    figures = {"seconds": time.monotonic() - began, "count": count, "bytes": most - before}
    Path(spec["file"]).write_text(json.dumps(figures))
