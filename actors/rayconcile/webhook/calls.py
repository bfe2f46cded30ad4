"""Calls the author's code so that a slow or failing call affects no other."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from rayconcile.api.admission import Denied
from rayconcile.observe.logs import authors_traceback
from rayconcile.webhook.threads import NoThreadError, Outcome, Threads

log = logging.getLogger("rayconcile")


class Failure(Exception):
    """The message names the webhook, and holds nothing of the object or of the author's error."""

    def __init__(self, message: str, cause: BaseException | None = None) -> None:
        super().__init__(message)
        self.cause = cause

    def report(self) -> None:
        trace = authors_traceback(self.cause) if self.cause else ""
        log.error("%s", self, extra={"trace": trace})


class Caller:
    """One webhook's calls."""

    def __init__(self, title: str, timeout: float) -> None:
        self._title, self._timeout = title, timeout
        self.threads = Threads(title)

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result. Raises `Denied` or `Failure`."""
        task = asyncio.create_task(self._outcome(function, arguments))
        try:
            # Not `wait_for`, which would wait on for a handler that ignores its cancellation.
            if not (await asyncio.wait([task], timeout=self._timeout))[0]:
                raise Failure(f"{self._title} did not answer within {self._timeout:g}s")
        finally:
            task.cancel()
        result, error = task.result()
        if error is None:
            return result
        if isinstance(error, Denied | Failure):
            raise error
        raise failure_of(self._title, error)

    async def _outcome(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Outcome:
        try:
            if inspect.iscoroutinefunction(function):
                return await function(*arguments), None
            result, error = await self.threads.run(lambda: function(*arguments))
            # A plain decorator may hide an async function.
            return await result if inspect.isawaitable(result) else result, error
        except NoThreadError as error:
            return None, Failure(str(error))
        except BaseException as error:
            return None, error


def failure_of(title: str, error: BaseException) -> Failure:
    return Failure(f"{title} failed with {type(error).__name__}; see the operator's log", error)


def bridge_to(loop: asyncio.AbstractEventLoop) -> Callable[[Coroutine[Any, Any, Any]], Any]:
    """Gives a coroutine back to a caller on `loop`, and its result to one in another thread."""
    home = threading.get_ident()

    def run(call: Coroutine[Any, Any, Any]) -> Any:
        if threading.get_ident() == home:
            return call
        return asyncio.run_coroutine_threadsafe(call, loop).result()

    return run
