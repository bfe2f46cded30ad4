"""Runs the author's lifespans in one process, and holds what they yield."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tenacity import AsyncRetrying, wait_exponential, wait_random

from rayconcile.api.state import NO_STATE
from rayconcile.clock import Clock, now
from rayconcile.errors import ConfigError, RayconcileError
from rayconcile.observe.logs import authors_traceback, described, shown

CLOSE_WITHIN = 5.0
"""How long a process that is stopping waits for clean-up."""
SLOW_AFTER = 30.0
"""A lifespan that has not yielded by then counts as a problem, though it goes on."""
_RETRY = wait_exponential(multiplier=0.5, max=15) + wait_random(0, 0.25)

log = logging.getLogger("rayconcile")


class Lifespan:
    """All of an operator's lifespans as one. Use it on one event loop."""

    def __init__(self, functions: Sequence[Callable[[], Any]], clock: Clock = now) -> None:
        self._functions, self._clock = functions, clock
        self._task: asyncio.Task[None] | None = None
        self._state: Any = NO_STATE
        self._failure: str | None = None
        self._starting: tuple[str, float] | None = None
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        self.is_open = False

    @property
    def problem(self) -> str | None:
        if self._starting is not None and self._clock() - self._starting[1] > SLOW_AFTER:
            return f"the lifespan {self._starting[0]} has not yielded after {SLOW_AFTER:g}s"
        return self._failure

    def start(self) -> None:
        """Begin, unless it has begun. It is tried again for as long as it fails."""
        if self._task is None and self._functions:
            # An empty context, so that its log lines do not name the run that came first.
            self._task = asyncio.create_task(self._live(), context=contextvars.Context())

    async def state(self) -> Any:
        """What was yielded. It waits for an attempt that is under way, and raises if that fails."""
        while self._functions and not self.is_open:
            self.start()
            closing = self._closing
            await self._settled.wait()
            if closing.is_set():
                raise RayconcileError("the lifespan was closed, since the process is stopping")
            if self._failure is not None:
                raise RayconcileError(self._failure)
        return self._state

    async def close(self) -> None:
        """Run the code after each `yield`. It can be started again afterwards."""
        if (task := self._task) is None:
            return
        if not self.is_open and not self._closing.is_set():
            task.cancel()
        self.is_open = False
        self._closing.set()
        if not (await asyncio.wait([task], timeout=CLOSE_WITHIN))[0]:
            log.error("a lifespan's clean-up took more than %gs, and was given up", CLOSE_WITHIN)
            task.cancel()
        if self._task is task:
            self._settled.set()
            self._task = self._failure = self._starting = None
            self._settled, self._closing = asyncio.Event(), asyncio.Event()

    async def _live(self) -> None:
        # One task enters and leaves, as cancel scopes and task groups demand.
        closing = self._closing
        async for attempt in AsyncRetrying(wait=_RETRY):
            with attempt:
                await self._attempt(closing)

    async def _attempt(self, closing: asyncio.Event) -> None:
        self._settled.clear()
        name = ""
        try:
            async with contextlib.AsyncExitStack() as stack:
                states = []
                for function in self._functions:
                    name = getattr(function, "__name__", "of this operator")
                    self._starting = (name, self._clock())
                    manager = _entered(function)
                    states.append(await manager.__aenter__())
                    # Told of no error, so that the code after a bare `yield` always runs.
                    stack.push_async_callback(_leave, manager, name)
                self._state = _merged([state for state in states if state is not None])
                if self._failure is not None:
                    log.info("the lifespan has started")
                self.is_open, self._failure, self._starting = True, None, None
                self._settled.set()
                try:
                    await closing.wait()
                finally:
                    self.is_open = False
                    self._settled.clear()
        except BaseException as error:
            if closing.is_set():
                return
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            self._fail(name, error)
            raise RayconcileError(self._failure) from None

    def _fail(self, name: str, error: BaseException) -> None:
        self._failure, self._starting = f"the lifespan {name} failed: {described(error)}", None
        log.error("%s; trying again", self._failure, extra={"trace": authors_traceback(error)})
        self._settled.set()


async def _leave(manager: contextlib.AbstractAsyncContextManager[Any], name: str) -> None:
    try:
        await manager.__aexit__(None, None, None)
    except (Exception, SystemExit) as error:
        trace = {"trace": authors_traceback(error)}
        log.error("the clean-up of the lifespan %s failed: %s", name, shown(error), extra=trace)


@contextlib.asynccontextmanager
async def _entered(function: Callable[[], Any]) -> AsyncIterator[Any]:
    made = function()
    if inspect.isasyncgen(made):
        made = contextlib.asynccontextmanager(lambda: made)()
    elif inspect.isgenerator(made):
        made = contextlib.contextmanager(lambda: made)()
    if isinstance(made, contextlib.AbstractAsyncContextManager):
        async with made as state:
            yield state
        return
    # A thread, since it may block; and one, since some clients belong to the thread that made them.
    thread, loop = ThreadPoolExecutor(1, "lifespan"), asyncio.get_running_loop()
    stack = contextlib.ExitStack()
    try:
        yield await loop.run_in_executor(thread, stack.enter_context, made)
    finally:
        closed = loop.run_in_executor(thread, stack.close)
        thread.shutdown(wait=False)
        await asyncio.shield(closed)


def _merged(states: list[Any]) -> Any:
    if len(states) <= 1:
        return states[0] if states else NO_STATE
    merged: dict[Any, Any] = {}
    for state in states:
        if not isinstance(state, Mapping):
            raise ConfigError(
                f"several lifespans are merged, and one yields a {type(state).__name__}; "
                "yield a dict from each"
            )
        if shared := merged.keys() & state.keys():
            raise ConfigError(f"two lifespans yield the key {shared.pop()!r}; rename one")
        merged |= state
    return merged
