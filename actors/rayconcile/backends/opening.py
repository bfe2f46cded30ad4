"""Opens the backend that a replica runs on."""

import contextlib
import importlib.util
import time
from collections.abc import Iterator

from rayconcile.backends.local.backend import LocalBackend
from rayconcile.backends.ray.cluster import connect
from rayconcile.backends.roles import Backend, Launch
from rayconcile.errors import ConfigError

_LAST_LINES = 0.3
"""Ray forwards the actors' output on a timer."""


@contextlib.contextmanager
def open_backend(launch: Launch) -> Iterator[Backend]:
    if launch.plan.settings.runtime == "local":
        with contextlib.closing(LocalBackend(launch)) as backend:
            yield backend
        return
    if importlib.util.find_spec("ray") is None:
        raise ConfigError(
            "runtime is 'ray', but Ray is not installed; "
            "build the image with --build-arg RUNTIME=ray, or set runtime='local'"
        )
    with connect(launch.plan.settings.ray_address):
        # This imports Ray, which must wait until `connect` has set its environment.
        from rayconcile.backends.ray.backend import RayBackend

        try:
            yield RayBackend(launch)
        finally:
            time.sleep(_LAST_LINES)
