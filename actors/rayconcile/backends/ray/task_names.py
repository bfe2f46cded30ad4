"""Names the Ray tasks that a run submits after its object, so that their output can name it too.

Ray tells the driver the name of the task that printed each line, and nothing else about it.
"""

import contextlib
import functools
import re
from dataclasses import replace

import orjson

from rayconcile.backends.ray import internals
from rayconcile.observe.logs import subject

_NAME = re.compile(r".* \[(?P<controller>[^\[\]]+) (?P<object>\S+)\]")


@functools.cache
def name_tasks() -> None:
    """From now on, in this process. A task cannot be renamed once it is submitted."""
    internals.before_each_task(_named)


def _named(call: internals.TaskCall) -> internals.TaskCall:
    # An inline run may cause its consumer to start a worker.
    if (run := subject.get()) is None or call.name.startswith("rayconcile."):
        return call
    own = call.options.get("name") or call.name.rpartition(".")[2]
    return replace(call, options={**call.options, "name": f"{own} [{run.controller} {run.object}]"})


def attributed(task_name: str, lines: list[str]) -> list[str]:
    """The lines that one task printed. A JSON line stays JSON."""
    run = _NAME.fullmatch(task_name)
    return lines if run is None else [_attributed(line, run.groupdict()) for line in lines]


def _attributed(line: str, about: dict[str, str]) -> str:
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(fields := orjson.loads(line), dict):
            return orjson.dumps(about | fields).decode()
    return f"[{about['controller']} {about['object']}] {line}"
