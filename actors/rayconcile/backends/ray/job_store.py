"""Small values that all processes of one Ray job can reach, kept by Ray's head until it ends."""

from pathlib import Path

import ray

from rayconcile.backends.ray.internals import FunctionTable

_TIMEOUT = 5.0


def job_key(name: str) -> bytes:
    return FunctionTable.key(ray.get_runtime_context().get_job_id(), f"rayconcile/{name}")


def put(key: bytes, value: bytes, timeout: float | None = _TIMEOUT) -> None:
    FunctionTable().put(key, value, timeout)


def get(key: bytes) -> bytes | None:
    return FunctionTable().get(key)


def under(prefix: bytes) -> dict[bytes, bytes]:
    return FunctionTable().under(prefix, _TIMEOUT)


def delete(key: bytes) -> None:
    FunctionTable().delete(key, _TIMEOUT)


def node_folder() -> Path:
    """Where this node keeps the files of Ray's session. It goes with them."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name())
