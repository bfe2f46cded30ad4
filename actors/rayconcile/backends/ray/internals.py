"""Everything that Rayconcile uses of Ray which is not Ray's public API.

Ray may change any of it in any release, so this is the module to check before `versions.py` admits
a new one. Nothing here has a public equivalent. Each function imports Ray itself, because Ray reads
its environment at import, and the local runtime must not load it.
"""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

# Starting and joining a cluster

CLI = ("-m", "ray.scripts.scripts")
"""Python's arguments for the `ray` command, whose own script may belong to another Python."""

CLI_ON_LOOPBACK = (
    "-c",
    """
from ray._private import ray_constants, services
address = services.get_node_ip_address()
services.get_node_ip_address = lambda *args, **kwargs: address
ray_constants.ENABLE_RAY_CLUSTER = True
from ray.scripts.scripts import main
main()
""",
)
"""Ray's CLI will not add a node in loopback mode. This leaves that mode in the CLI's own process,
with the address fixed, while everything that it starts stays in it.
"""


class TokenRefused(Exception):
    pass


class NotAHead(Exception):
    pass


@dataclass(frozen=True)
class Output:
    """Lines that one process of the cluster printed."""

    lines: list[str]
    is_error: bool
    task_name: str
    daemon: str | None
    """The name of the process, if it is one of Ray's own."""


@contextlib.contextmanager
def bare_head(worker_home: str, started: Callable[[int], None]) -> Iterator[None]:
    """A head that starts in the block has only the processes that run tasks.

    Each is the leader of its own session, and `started` gets its id.
    """
    from ray._private import node, services

    popen: Any = services.ConsolePopen

    def spawn(command: list[str], **arguments: Any) -> Any:
        if os.path.basename(command[0]) == "raylet":
            # Workers inherit from the raylet.
            arguments["env"] = {**arguments["env"], "HOME": worker_home}
            # The agent's fixed port belongs to whatever cluster the user starts on this machine.
            command = [re.sub(r"--listen-port=\d+", "--listen-port=0", part) for part in command]
        # A signal to the driver's group must leave Ray standing while the driver drains.
        process = popen(command, **arguments, start_new_session=True)
        started(process.pid)
        return process

    with (
        _replaced(services, "ConsolePopen", spawn),
        # The autoscaler's monitor, the usage reporter and the reaper have no work here.
        _replaced(node.Node, "start_monitor", _skip),
        _replaced(node.Node, "start_api_server", _skip),
        _replaced(node.Node, "start_reaper_process", _skip),
    ):
        yield


def loopback_mode() -> contextlib.AbstractContextManager[None]:
    """For a Ray that was imported before its environment variable was set."""
    from ray._private import ray_constants

    return _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


def uv_run_mode(on: bool) -> contextlib.AbstractContextManager[None]:
    """For a Ray that was imported before its environment variable was set."""
    from ray._private import ray_constants

    return _replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", on)


def reread_environment() -> None:
    """Ray's native code reads its settings at import, which may have been too early."""
    import ray

    module: Any = ray
    if not module.is_initialized():
        module._config.initialize("")


def no_sigterm_handler() -> contextlib.AbstractContextManager[None]:
    from ray._private import utils

    return _replaced(utils, "set_sigterm_handler", _skip)


def output_to(receive: Callable[[Output], None]) -> contextlib.AbstractContextManager[None]:
    """Enter it before `ray.init`. Ray then prints nothing of what its processes print."""
    from ray._private import worker

    def convert(batch: Mapping[str, Any], ignore_prefix: bool = True) -> None:
        pid, lines = batch.get("pid"), list(batch.get("lines", ()))
        daemon = pid if pid in ("raylet", "autoscaler", "gcs_server", "runtime_env") else None
        receive(Output(lines, bool(batch.get("is_err")), batch.get("task_name") or "", daemon))

    return _replaced(worker, "print_to_stdstream", convert)


def on_first_use(start: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Ray calls `start`, in place of its own `ray.init`, before each call that needs a cluster."""
    from ray._private import auto_init_hook

    return _replaced(auto_init_hook, "auto_init_ray", start)


def local_address() -> str:
    """What `ray.init("auto")` would join. It raises ConnectionError if there is nothing."""
    from ray._private import services

    return str(services.get_ray_address_from_environment("auto", None))


def node_addresses(address: str, timeout: float) -> list[str]:
    """`ray.nodes`, for a process that has not joined the cluster yet."""
    import grpc  # type: ignore[import-untyped]
    from ray._private.gcs_utils import create_gcs_channel
    from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc
    from ray.exceptions import AuthenticationError

    messages: Any = gcs_service_pb2
    stubs: Any = gcs_service_pb2_grpc
    try:
        with create_gcs_channel(address) as channel:
            reply = stubs.NodeInfoGcsServiceStub(channel).GetAllNodeInfo(
                messages.GetAllNodeInfoRequest(), timeout=timeout
            )
    except AuthenticationError:
        raise TokenRefused from None
    except grpc.RpcError as error:
        if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            raise TokenRefused from None
        raise NotAHead(error.code().name) from None
    return [node.node_manager_address for node in reply.node_info_list]


# The head's tables. Ray's public State API needs the dashboard, which a cluster may not have.


def draining_nodes() -> Collection[str]:
    from ray._private.state import state

    return set(state.get_draining_nodes())


def live_workers() -> Collection[str]:
    from ray._private.state import state

    tables: Any = state
    return set(tables.workers())


class FunctionTable:
    """The only keys that Ray's head deletes when their job ends."""

    def __init__(self) -> None:
        from ray._private.ray_constants import KV_NAMESPACE_FUNCTION_TABLE
        from ray._private.worker import global_worker

        worker: Any = global_worker
        self._head, self._table = worker.gcs_client, KV_NAMESPACE_FUNCTION_TABLE

    @staticmethod
    def key(job: str, name: str) -> bytes:
        from ray import JobID
        from ray._private.function_manager import make_function_table_key

        identity = JobID(bytes.fromhex(job))
        return bytes(make_function_table_key(b"RemoteFunction", identity, name.encode()))

    def put(self, key: bytes, value: bytes, timeout: float | None) -> None:
        self._head.internal_kv_put(key, value, True, self._table, timeout)

    def get(self, key: bytes) -> bytes | None:
        value: bytes | None = self._head.internal_kv_get(key, self._table, None)
        return value

    def under(self, prefix: bytes, timeout: float) -> dict[bytes, bytes]:
        keys = self._head.internal_kv_keys(prefix, self._table, timeout)
        return dict(self._head.internal_kv_multi_get(keys, self._table, timeout)) if keys else {}

    def delete(self, key: bytes, timeout: float) -> None:
        self._head.internal_kv_del(key, False, self._table, timeout)


# Tasks and actors


@dataclass(frozen=True)
class TaskCall:
    remote: Any
    """What `@ray.remote` made of the function."""
    name: str
    """The function's, with its module."""
    args: tuple[Any, ...]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class ActorCall:
    module: str
    actor: str
    method: str
    answer: Any
    """What `.remote()` returns."""


def before_each_task(change: Callable[[TaskCall], TaskCall]) -> None:
    """From now on, this process submits what `change` returns."""
    from ray.remote_function import RemoteFunction

    functions: Any = RemoteFunction
    submit = functions._remote

    def changed(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        call = change(TaskCall(self, self._function_name, tuple(args or ()), options))
        return submit(call.remote, call.args, kwargs, **call.options)

    functions._remote = changed


def after_each_task(notice: Callable[[TaskCall, Any], None]) -> None:
    """From now on, in this process. `notice` also gets what `.remote()` returns."""
    from ray.remote_function import RemoteFunction

    functions: Any = RemoteFunction
    submit = functions._remote

    def noticed(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        answer = submit(self, args, kwargs, **options)
        notice(TaskCall(self, self._function_name, tuple(args or ()), options), answer)
        return answer

    functions._remote = noticed


def after_each_actor_call(notice: Callable[[ActorCall], None]) -> None:
    """From now on, in this process."""
    from ray.actor import ActorHandle

    actors: Any = ActorHandle
    call = actors._actor_method_call

    def noticed(self: Any, method_name: str, *args: Any, **options: Any) -> Any:
        answer = call(self, method_name, *args, **options)
        actor = self._ray_actor_creation_function_descriptor
        notice(ActorCall(actor.module_name, actor.class_name, method_name, answer))
        return answer

    actors._actor_method_call = noticed


def function_of(remote: Any) -> Any:
    return remote._function


def class_of(remote: Any) -> Any:
    return remote.__ray_metadata__.modified_class.__ray_actor_class__


def with_function(remote: Any, function: Callable[..., Any]) -> Any:
    """A remote function with the options of `remote`."""
    from ray.remote_function import RemoteFunction

    make: Any = RemoteFunction
    return make(remote._language, function, None, dict(remote._default_options))


# Ray's copy of cloudpickle


def before_each_pickle(reduce: Callable[[Any, Any], tuple[Any, ...] | None]) -> None:
    """From now on, Ray first asks `reduce(pickler, value)` how to pickle a value."""
    from ray import cloudpickle

    kind: Any = cloudpickle.Pickler
    usual = kind.reducer_override
    kind.reducer_override = lambda pickler, value: reduce(pickler, value) or usual(pickler, value)


def reduce_without_globals(
    pickler: Any, function: FunctionType
) -> tuple[CodeType, tuple[CellType, ...] | None, tuple[Any, ...]]:
    """Its code, its empty cells, and the rest of a `__reduce__` value, from the state onwards."""
    _, (code, *_, cells), (state, slots), *rest = pickler._dynamic_function_reduce(function)
    slots |= {"__globals__": {}, "_cloudpickle_submodules": []}
    return code, cells, ((state, slots), *rest)


# The client of the Jobs API


def quiet_job_client() -> None:
    """Call it once the client is imported, since that sets these levels."""
    for chatty in ("dashboard_sdk", "job.sdk"):
        logging.getLogger(f"ray.dashboard.modules.{chatty}").setLevel(logging.WARNING)


def cluster_versions(client: Any, timeout: float) -> tuple[str, str | None]:
    """Of Ray and Python. The client's own `get_version` gives only that of the Jobs API."""
    get = functools.partial(client._do_request, "GET", timeout=timeout)
    (answer := get("/api/version")).raise_for_status()
    python = None
    # This path is not part of the Jobs API, so a proxy may not pass it on.
    with contextlib.suppress(Exception):
        python = str(get("/api/v0/cluster_metadata").json()["data"]["pythonVersion"])
    return str(answer.json()["ray_version"]), python


def _skip(*args: Any, **kwargs: Any) -> None:
    pass


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
