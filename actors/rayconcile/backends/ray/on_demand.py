"""Ray for `plan` and `render`, started by the first call that needs it."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import ray
from ray import cloudpickle

from rayconcile.api.tracking import RayWork
from rayconcile.backends.ray import internals
from rayconcile.backends.ray.cluster import connect
from rayconcile.backends.ray.work import TrackedWork


@contextlib.contextmanager
def ray_on_demand(address: str | None, modules: Sequence[ModuleType]) -> Iterator[RayWork]:
    """Ray's own start on first use would contact other hosts, so it is replaced."""
    codec: Any = cloudpickle
    lock = threading.Lock()
    # Embedded Ray lives no longer than the thread that started it.
    with ThreadPoolExecutor(1, "ray") as thread, contextlib.ExitStack() as cleanup:

        def start() -> None:
            if ray.is_initialized():
                return
            with lock:
                if not ray.is_initialized():
                    thread.submit(cleanup.enter_context, connect(address)).result()

        for module in modules:
            codec.register_pickle_by_value(module)
            cleanup.callback(codec.unregister_pickle_by_value, module)
        cleanup.enter_context(internals.on_first_use(start))
        yield TrackedWork()
