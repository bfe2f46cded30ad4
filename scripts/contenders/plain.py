"""A plain handler that waits or computes in Python, with default settings."""

import time
from typing import Any

from work import GROUP, ROUND, VERSION

from rayconcile import BlockingContext, Operator

operator = Operator("bench")


@operator.controller(f"{GROUP}/{VERSION}/Sample")
def sample(obj: dict[str, Any], ctx: BlockingContext) -> None:
    spec = obj["spec"]
    time.sleep(spec.get("wait", 0))
    # This thread's own CPU time, so that sharing a core does not lessen the work.
    until = time.thread_time() + spec.get("burn", 0)
    while time.thread_time() < until:
        sum(number * number for number in range(2000))
    ctx.set_status(seen=f"{ROUND}:{spec['value']}")
