"""Plain handlers that hang, compute or wait. The test gives the options and a folder."""

import contextlib
import json
import os
import re
import threading
import time
from pathlib import Path

from rayconcile import Operator, Resource, RunCancelled

operator = Operator("hanging", cancel_grace=0.3, drain_timeout=0.2, backoff_base=0.1)
FOLDER = Path(os.environ.get("HANGING_FOLDER", ""))
OPTIONS = json.loads(os.environ.get("HANGING_OPTIONS", "{}"))


class Chore(Resource, group="hanging.example.com", version="v1"):
    spec: dict


def is_first(mark, name):
    with contextlib.suppress(FileExistsError):
        (FOLDER / mark).symlink_to(name)
        return True
    return False


def hang(chore, ctx):
    while not (FOLDER / "release").exists():
        time.sleep(0.02)
    ctx.set_status(late=True)
    try:
        ctx.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": chore.name}})
    except RunCancelled:
        (FOLDER / f"refused-{chore.name}").touch()


def compute(seconds):
    """Returns the most threads that were computing at once."""
    thread, most = threading.current_thread(), 0
    thread.computes, until = True, time.thread_time() + seconds
    while time.thread_time() < until:
        most = max(most, sum(vars(one).get("computes", 0) for one in threading.enumerate()))
    thread.computes = False
    return most


@operator.controller(Chore, **OPTIONS)
def chore(chore, ctx):
    spec = chore.spec
    if "hang" in spec and is_first(f"hung-{spec['hang'].format(ctx=ctx)}", chore.name):
        return hang(chore, ctx)
    if spec.get("read"):
        ctx.get(Chore, chore.name)
    if "compute" in spec:
        ctx.set_status(crowd=compute(spec["compute"]))
    if "meet" in spec:
        (FOLDER / f"met-{chore.name}").touch()
        while not (FOLDER / "release").exists():
            time.sleep(0.1)
    if spec.get("match") and is_first(f"matching-{chore.name}", chore.name):
        re.match(r"(a+)+$", "a" * 100 + "b")
    ctx.set_status(term=ctx.term, attempt=ctx.attempt)
