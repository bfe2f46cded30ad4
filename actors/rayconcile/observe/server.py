"""The replica's read-only HTTP routes."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from typing import Protocol

import orjson
from aiohttp import web

from rayconcile.errors import ConfigError
from rayconcile.observe.combiner import combiner
from rayconcile.observe.metrics import CONTENT_TYPE, exposition
from rayconcile.observe.snapshot import ObjectSnapshot, ReplicaSnapshot


class Observed(Protocol):
    def faults(self) -> list[str]: ...
    async def snapshot(self) -> ReplicaSnapshot: ...
    async def explain(self, namespace: str | None, name: str) -> list[ObjectSnapshot]: ...


def listen(host: str, port: int, what: str = "HTTP", option: str = "--http-port") -> socket.socket:
    """Bound before Ray starts, so that a port in use costs nothing. `::` is every address."""
    try:
        if host == "::":
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(("", port), family=family, dualstack_ipv6=both)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise ConfigError(
            f"cannot serve {what} on {host}:{port}: {error.strerror}; choose another {option}"
        ) from None


def routes(replica: Observed, more_metrics: Callable[[], bytes] = bytes) -> list[web.RouteDef]:
    async def healthz(request: web.Request) -> web.Response:
        return _verdict(replica.faults())

    async def readyz(request: web.Request) -> web.Response:
        return _verdict((await replica.snapshot()).problems)

    async def metrics(request: web.Request) -> web.Response:
        body = exposition(await replica.snapshot()) + more_metrics()
        # In a thread, since it calls the author's collectors.
        body += await asyncio.to_thread(combiner().page)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    async def status(request: web.Request) -> web.Response:
        if "object" not in request.query:
            return _json(await replica.snapshot())
        namespace, _, name = request.query["object"].rpartition("/")
        return _json({"objects": await replica.explain(namespace or None, name)})

    return [web.get(f"/{page.__name__}", page) for page in (healthz, readyz, metrics, status)]


@contextlib.asynccontextmanager
async def serving(
    replica: Observed, listener: socket.socket, more_metrics: Callable[[], bytes] = bytes
) -> AsyncIterator[None]:
    # Now, so that it sees every gauge that a handler sets.
    combiner()
    application = web.Application()
    application.add_routes(routes(replica, more_metrics))
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


def _verdict(problems: list[str]) -> web.Response:
    return web.Response(status=503 if problems else 200, text="\n".join(problems or ["ok"]) + "\n")


def _json(value: object) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")
