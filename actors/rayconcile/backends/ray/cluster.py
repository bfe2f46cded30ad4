"""Connects the driver to Ray: an existing cluster, or one embedded on loopback.

Ray is imported late, because it reads its environment at import.
"""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from rayconcile.backends.interrupts import let_children_be_interrupted
from rayconcile.backends.ray import internals
from rayconcile.backends.ray.private_head import LOOPBACK_ONLY, head_environment, private_folder
from rayconcile.backends.ray.task_names import attributed
from rayconcile.backends.ray.versions import token_mode
from rayconcile.backends.reaper import Reaper
from rayconcile.errors import ConfigError, RayconcileError

_log = logging.getLogger("rayconcile.ray")

_PROBE_TIMEOUT = 5.0
_OBJECT_STORE_BYTES = 512 * 2**20
_UV_RUN = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run` Ray would upload the working directory and build an environment per worker.
    _UV_RUN: "0",
}


@contextlib.contextmanager
def connect(
    address: str | None, *, runtime_env: Mapping[str, Any] | None = None, **embedded: Any
) -> Iterator[None]:
    """Be a Ray driver inside the block. The job, and so each of its actors, ends with it.

    With no `address` and no `RAY_ADDRESS`, Ray is embedded, and `embedded` holds further arguments
    of `ray.init` such as `num_cpus`. Embedded Ray lives no longer than the calling thread. The
    caller's SIGTERM handler is kept.
    """
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    options = {"runtime_env": dict(runtime_env) if runtime_env else None}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_environment({k: os.environ.get(k, v) for k, v in _DEFAULTS.items()}))
        if address == "local":
            _embed(stack, {**options, **embedded})
        else:
            _attach(stack, address, options)
        yield


def _embed(stack: contextlib.ExitStack, options: dict[str, Any]) -> None:
    let_children_be_interrupted()
    reaper = stack.enter_context(contextlib.closing(Reaper()))
    folder = private_folder()
    reaper.hold(folder)
    real_home = os.path.expanduser("~")
    variables = head_environment(folder)
    private_home = variables.pop("HOME")
    # With no dashboard, nothing reads Ray's own metrics or its record of tasks.
    variables |= {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
    # Ray would run the leader actor at a lower priority than the workers that it is starting.
    variables["RAY_worker_niceness"] = "0"
    stack.enter_context(_environment(variables))
    internals.reread_environment()

    _keep_to_loopback(stack)
    with (
        _environment({"HOME": private_home, "RAY_TMPDIR": os.fspath(folder)}),
        # Workers find credentials under the real home.
        internals.bare_head(worker_home=real_home, started=reaper.hold),
    ):
        defaults = {"object_store_memory": _OBJECT_STORE_BYTES, "include_dashboard": False}
        try:
            _init(stack, "local", {**defaults, **options})
        except Exception as error:
            raise RayconcileError(f"embedded Ray did not start: {error}") from error


def _attach(stack: contextlib.ExitStack, address: str, options: dict[str, Any]) -> None:
    stack.enter_context(_environment(token_mode()))
    if address == "auto":
        address = _find_local_cluster()
    _reach(address)
    internals.reread_environment()
    if all(_is_loopback(host) for host in _node_addresses(address)):
        _keep_to_loopback(stack)
    try:
        _init(stack, address, options)
    except Exception as error:
        raise RayconcileError(
            f"cannot join the Ray cluster at {address}: {error.__cause__ or error}\n"
            "Run on one of its nodes, with the same Ray and Python, or use `rayconcile submit`."
        ) from error


def _find_local_cluster() -> str:
    try:
        with _environment({"RAY_ADDRESS": ""}):
            return internals.local_address()
    except ConnectionError:
        raise RayconcileError(
            "the Ray address is 'auto', but no Ray cluster runs on this machine; "
            "start one, give its HOST:PORT, or give no address to embed Ray"
        ) from None


def _reach(address: str) -> None:
    """Ray itself retries a dead address for many minutes."""
    if "://" in address:
        raise ConfigError(
            f"the Ray address {address!r} is a URL; give the head's HOST:PORT, such as "
            "127.0.0.1:6379, or use `rayconcile submit` to run on a cluster from outside it"
        )
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.netloc != address or "@" in address:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _PROBE_TIMEOUT).close()
    except ValueError:
        raise ConfigError(
            f"{address!r} is not a Ray address; write HOST:PORT, such as 127.0.0.1:6379, or 'auto'"
        ) from None
    except OSError as error:
        raise RayconcileError(
            f"cannot reach Ray at {address}: {error.strerror or error}; "
            "check that its head is running, or give no address to embed Ray"
        ) from None


def _node_addresses(address: str) -> list[str]:
    try:
        return internals.node_addresses(address, _PROBE_TIMEOUT)
    except internals.TokenRefused:
        raise RayconcileError(
            f"Ray at {address} refused this process's token, or there is none; set "
            "RAY_AUTH_TOKEN_PATH to a file holding what `ray get-auth-token` prints on the head, "
            "and RAY_AUTH_MODE as the cluster has it"
        ) from None
    except internals.NotAHead as error:
        raise RayconcileError(
            f"{address} does not answer as a Ray head ({error}); "
            "give the port of `ray start --head`, 6379 by default, not the dashboard's"
        ) from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _keep_to_loopback(stack: contextlib.ExitStack) -> None:
    stack.enter_context(_environment({LOOPBACK_ONLY: "0"}))
    stack.enter_context(internals.loopback_mode())


def _init(stack: contextlib.ExitStack, address: str, options: dict[str, Any]) -> None:
    import ray

    # Validation, or the author's own code, may have imported Ray before the environment was set.
    under_uv = os.environ[_UV_RUN].lower() in ("1", "true")
    stack.enter_context(internals.uv_run_mode(under_uv))
    stack.enter_context(internals.output_to(_forward))
    stack.callback(ray.shutdown)
    on_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with internals.no_sigterm_handler():
            ray.init(address, logging_level=logging.ERROR, **options)
    finally:
        # Ray's native code installs a handler too, which prints a stack trace.
        if on_main_thread and handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _forward(output: internals.Output) -> None:
    """Print what workers print exactly as they printed it, so that a JSON line stays JSON."""
    text = "\n".join(attributed(output.task_name, output.lines))
    if output.daemon:
        _log.debug("%s: %s", output.daemon, text)
    elif text:
        stream = sys.stderr if output.is_error else sys.stdout
        # The terminal may have hung up, and the driver must still drain.
        with contextlib.suppress(OSError, ValueError):
            stream.write(text + "\n")
            stream.flush()


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
