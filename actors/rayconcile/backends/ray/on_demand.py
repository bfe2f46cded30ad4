"""Ray for `plan` and `render`, started by the first call that needs it."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import ray
from ray import cloudpickle
from ray._private import auto_init_hook

from rayconcile.api.tracking import RayWork
from rayconcile.backends.ray.cluster import connect
from rayconcile.backends.ray.work import TrackedWork


@contextlib.contextmanager
def ray_on_demand(address: str | None, modules: Sequence[ModuleType]) -> Iterator[RayWork]:
    """Ray's own start on first use would contact other hosts, so it is replaced."""
    hook: Any = auto_init_hook
    codec: Any = cloudpickle
    lock, original = threading.Lock(), hook.auto_init_ray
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
        hook.auto_init_ray = start
        cleanup.callback(setattr, hook, "auto_init_ray", original)
        yield TrackedWork()
