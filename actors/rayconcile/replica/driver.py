"""One replica, and one Ray job, from start to clean stop."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from rayconcile.api.plan import Plan
from rayconcile.backends.opening import open_backend
from rayconcile.backends.roles import Backend, Launch
from rayconcile.kube.credentials import Credentials, Source
from rayconcile.observe import tracing
from rayconcile.observe.logs import LogStyle
from rayconcile.observe.server import listen, serving
from rayconcile.replica.parts import Parts
from rayconcile.replica.preflight import preflight
from rayconcile.replica.supervisor import Supervisor

if TYPE_CHECKING:
    from rayconcile.webhook.server import Webhooks

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

log = logging.getLogger("rayconcile")


def drive(plan: Plan, modules: Sequence[ModuleType], root: Path) -> None:
    """Run the operator until a signal stops it."""
    settings = plan.settings
    style = LogStyle(settings.log_level, settings.log_format == "json", sys.stderr.isatty())
    style.install()
    tracing.start(plan.name)
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop_early)
    credentials = Credentials(Source.discover())
    source = asyncio.run(preflight(plan, credentials))
    launch = Launch(plan, modules, root, source, credentials, style)
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(settings.http_host, settings.http_port))
        webhooks: AbstractAsyncContextManager[Webhooks | None] = contextlib.nullcontext()
        if plan.has_webhooks:
            # Most operators have none, and cryptography is slow to import.
            from rayconcile.webhook.server import serving_webhooks

            address = (settings.webhook_host, settings.webhook_port)
            secure = cleanup.enter_context(listen(*address, "webhooks", "webhook_port"))
            webhooks = serving_webhooks(plan, credentials, secure)
        backend = cleanup.enter_context(open_backend(launch)) if plan.controllers else None
        try:
            asyncio.run(_serve(plan, backend, webhooks, listener))
        finally:
            tracing.flush()
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
    log.info("stopped")


def _stop_early(number: int, frame: object) -> NoReturn:
    raise SystemExit(0)


async def _serve(
    plan: Plan,
    backend: Backend | None,
    webhooks: "AbstractAsyncContextManager[Webhooks | None]",
    listener: socket.socket,
) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with contextlib.AsyncExitStack() as cleanup:
        supervisor = None if backend is None else Supervisor(plan, backend)
        parts = Parts(plan.name, supervisor, await cleanup.enter_async_context(webhooks))
        await cleanup.enter_async_context(serving(parts, listener, parts.more_metrics))
        host, port = listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        names = ", ".join(spec.name for spec in plan.controllers) or "webhooks alone"
        log.info("%s is starting (%s); status at http://%s:%d/status", plan.name, names, host, port)
        running = parts.start()
        await _first(*running, asyncio.create_task(signals.get()))
        log.info("draining; press Ctrl-C to stop at once")
        await _first(asyncio.create_task(parts.drain()), asyncio.create_task(_sigint(signals)))
        for task in running:
            task.cancel()


async def _sigint(signals: asyncio.Queue[int]) -> None:
    # Shells and job runners repeat SIGTERM and SIGHUP with no wish to cut a drain short.
    while await signals.get() != signal.SIGINT:
        pass


async def _first(*tasks: asyncio.Task[object]) -> None:
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()
