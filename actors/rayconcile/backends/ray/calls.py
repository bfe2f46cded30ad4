"""Asking Ray and its actors, with errors that are Rayconcile's own."""

import asyncio
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rayconcile.backends.ray import internals
from rayconcile.backends.roles import ActorError
from rayconcile.errors import RayconcileError
from rayconcile.execute.nodes import Node

NODE_LABEL = "ray.io/node-id"


async def call(reference: Any) -> Any:
    """Await a Ray call. One of our own errors arrives as itself, with no remote traceback.

    Never `ray.get`: a task that blocks in that gives up the CPUs that it reserved.
    """
    try:
        return await asyncio.wrap_future(reference.future())
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, RayconcileError):
            raise error.cause from None
        raise ActorError(summary(error)) from None


def summary(error: BaseException) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, RayconcileError):
        return str(cause)
    first_sentence = str(cause).partition("\n")[0].partition(". ")[0]
    return f"{type(cause).__name__}: {first_sentence}"


@dataclass(frozen=True)
class RayActor:
    handle: Any

    async def call(self, method: str, *arguments: Any) -> Any:
        return await call(self.handle.call.remote(method, *arguments))

    async def kill(self) -> None:
        await asyncio.to_thread(ray.kill, self.handle)


def local_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def live_nodes() -> list[Node]:
    listing: Any = ray.nodes
    draining = internals.draining_nodes()
    facts = ("NodeID", "NodeManagerAddress", "NodeManagerPort", "Resources")
    return [
        Node(*(node[fact] for fact in facts), draining=node["NodeID"] in draining)  # type: ignore[misc]
        for node in listing()
        if node["Alive"]
    ]
