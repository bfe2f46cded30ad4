"""Calls the author's code, whether it is async, plain or a class."""

import asyncio
import contextlib
import contextvars
import inspect
import sys
import time
import types
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from rayconcile.api.context import BlockingContext, Context
from rayconcile.api.context.buffer import Buffer
from rayconcile.api.controller import Method
from rayconcile.api.plan import ControllerSpec, Handler
from rayconcile.api.results import Result, checked_result, waiting_in
from rayconcile.reconcile.meter import current_meter
from rayconcile.reconcile.run import Purpose


def is_async(handler: Handler) -> bool:
    return inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(
        type(handler).__call__
    )


def plain_purposes(spec: ControllerSpec) -> set[Purpose]:
    """Which of a controller's runs call a plain handler, and so need a thread."""

    def is_plain(handler: Any) -> bool:
        if isinstance(handler, type):
            handler = cast(Any, handler).reconcile
        return not is_async(handler.func if isinstance(handler, Method) else handler)

    called: dict[Purpose, list[Handler]] = {
        "reconcile": [spec.handler],
        "finalize": [finalizer.handler for finalizer in spec.finalizers],
        "depart": spec.deleted,
    }
    return {purpose for purpose, handlers in called.items() if any(map(is_plain, handlers))}


async def _close_maps(context: Context) -> None:
    for fan_out in context._tracker.maps:
        await fan_out.close()


class Handlers:
    """One controller's code in one process. A class is built once, at its first run."""

    def __init__(self, spec: ControllerSpec) -> None:
        self.cpu = 0.0
        """The CPU seconds that the handlers have used, which sizes batches in a shared worker."""
        self._spec = spec
        # No limit, since abandoned runs keep their threads. One starts only if none is idle.
        self._threads = ThreadPoolExecutor(sys.maxsize, spec.name)
        self._reconcile = None if isinstance(spec.handler, type) else spec.handler
        self._instance: object = None
        self._building = asyncio.Lock()
        self._async: dict[int, bool] = {}

    async def reconciler(self) -> Handler:
        if self._reconcile is None:
            async with self._building:
                if self._reconcile is None:
                    await self._in_thread(self._build)
        assert self._reconcile is not None
        return self._reconcile

    async def call(self, handler: Handler, obj: Any, context: Context, buffer: Buffer) -> Result:
        try:
            try:
                returned = await self._call(handler, obj, context)
            except BaseException as error:
                if isinstance(error, Exception) or waiting_in(error):
                    with contextlib.suppress(Exception):
                        await _close_maps(context)
                raise
            await _close_maps(context)
        except BaseException as error:
            if (returned := waiting_in(error)) is None:
                # A forgotten await usually surfaces as some other error, and is the cause.
                if isinstance(error, Exception):
                    buffer.check_awaited()
                raise
        buffer.check_awaited()
        return checked_result(returned)

    async def _call(self, handler: Handler, obj: Any, context: Context) -> object:
        if (known := self._async.get(id(handler))) is None:
            known = self._async[id(handler)] = is_async(handler)
        if isinstance(handler, Method):
            await self.reconciler()
            handler = types.MethodType(handler.func, self._instance)
        if known:
            return await self._metered(handler(obj, context))
        blocking: Any = BlockingContext(context, asyncio.get_running_loop())
        result = await self._in_thread(lambda: handler(obj, blocking))
        if inspect.iscoroutine(result):
            # A plain decorator hid an async function, which holds this context and will await it.
            blocking.__class__ = Context
            return await self._metered(result)
        return result

    @types.coroutine
    def _metered(self, call: Awaitable[Any]) -> Generator[Any, Any, Any]:
        steps = call.__await__()
        resume: Callable[[Any], Any] = steps.send
        value: Any = None
        while True:
            began = time.thread_time()
            try:
                awaited = resume(value)
            except StopIteration as end:
                return end.value
            finally:
                self.cpu += time.thread_time() - began
            try:
                resume, value = steps.send, (yield awaited)
            except BaseException as error:
                resume, value = steps.throw, error

    def _build(self) -> None:
        self._instance = instance = self._spec.handler()
        self._reconcile = instance.reconcile

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        """A thread cannot be cancelled, so cancellation waits for it: until then, it still runs."""
        loop = asyncio.get_running_loop()
        ended = loop.run_in_executor(
            self._threads, contextvars.copy_context().run, self._caught, function
        )
        try:
            result, error = await asyncio.shield(ended)
        except asyncio.CancelledError:
            while not ended.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.shield(ended)
            raise
        if error is not None:
            raise error
        return result

    def _caught(self, function: Callable[[], Any]) -> tuple[Any, BaseException | None]:
        # A future cannot carry StopIteration, and would stop the loop for SystemExit.
        began, meter = time.thread_time(), current_meter.get()
        try:
            with meter.measuring() if meter else contextlib.nullcontext():
                return function(), None
        except BaseException as error:
            return None, error
        finally:
            self.cpu += time.thread_time() - began
