"""HTTP/1.1 on one connection, with httptools as its parser. Nothing here sends a request twice.

A general client costs three times the CPU for each request, and resends some by itself.
"""

import asyncio
import re
from collections.abc import Iterable
from typing import cast

import httptools

_HIGH_WATER = 256 * 1024
_BAD_TARGET = re.compile(r"[^!-~]")
_BAD_HEADER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


def request_head(method: str, target: str, headers: Iterable[tuple[str, str]]) -> bytes:
    """Raises `ValueError` for text that would end a line, and so start another."""
    lines = [f"{name}: {value}" for name, value in headers]
    if _BAD_TARGET.search(target) or _BAD_HEADER.search("".join(lines)):
        raise ValueError("a control character in a request's path or headers")
    return "\r\n".join([f"{method} {target} HTTP/1.1", *lines, "\r\n"]).encode()


class Response:
    __slots__ = ("body", "complete", "headers", "reason", "status")

    def __init__(self) -> None:
        self.status = 0
        """0 until all headers have arrived."""
        self.reason = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.body: list[bytes] = []
        self.complete = False

    def header(self, name: bytes) -> list[str]:
        """Every value of that header. Give its name in lower case."""
        return [value.decode(errors="replace") for key, value in self.headers if key == name]


class Connection(asyncio.Protocol):
    """Carries one request at a time. Its failures are all `OSError`s."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.response = Response()
        self.response.complete = True  # No answer is due before the first request either.
        self.reusable = False
        """Whether its last response has ended, and it may carry another request."""
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._failure: OSError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._streaming = False
        self._unread = 0

    async def send(self, data: bytes, timeout: float, *, streaming: bool = False) -> Response:
        """Returns the whole response. With `streaming`, its head: call `read` for the rest."""
        self.response = response = Response()
        self.reusable, self._streaming = False, streaming
        if self._failure is None:
            self.transport.write(data)
        await self._wait(timeout)
        return response

    async def read(self, timeout: float) -> bytes:
        """What has arrived of a streamed body. It is empty at the body's end."""
        response = self.response
        if not response.body and not response.complete:
            if self._failure is None:
                self.transport.resume_reading()
            await self._wait(timeout)
        data, response.body, self._unread = b"".join(response.body), [], 0
        return data

    def pause(self) -> None:
        """Take nothing from the socket until `read` has to wait."""
        if self._failure is None:
            self.transport.pause_reading()

    def close(self, failure: OSError | None = None) -> None:
        self.reusable = False
        if self._failure is None:
            self._failure = failure or ConnectionError("the connection is closed")
            self.transport.abort()
        self._wake(self._failure)

    @property
    def is_open(self) -> bool:
        return self._failure is None and not self.transport.is_closing()

    async def _wait(self, timeout: float) -> None:
        if self._failure is not None:
            raise self._failure
        self._waiter = self._loop.create_future()
        timer = self._loop.call_later(timeout, self._time_out)
        try:
            await self._waiter
        except BaseException:
            self.close()
            raise
        finally:
            timer.cancel()

    def _time_out(self) -> None:
        self.close(TimeoutError())

    def _wake(self, failure: OSError | None = None) -> None:
        if self._waiter is None or self._waiter.done():
            return
        if failure is None:
            self._waiter.set_result(None)
        else:
            self._waiter.set_exception(failure)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        response = self.response
        framed = response.header(b"content-length") or response.header(b"transfer-encoding")
        if response.status and not framed and exc is None:
            self.on_message_complete()
        self.close(ConnectionError(f"the connection dropped{f': {exc}' if exc else ''}"))
        # Cycles pass through this object: by its parser, and by each traceback of its failure.
        # They must not keep the transport, with its TLS buffers, until a full garbage collection.
        del self.transport, self._parser

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.close(ConnectionError(f"its answer is not HTTP: {error}"))

    def on_message_begin(self) -> None:
        if self.response.complete:
            self.close(failure := ConnectionError("it sent an answer that nobody asked for"))
            # Only an exception stops the parser in the middle of what was read.
            raise failure

    def on_status(self, reason: bytes) -> None:
        self.response.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        self.response.headers.append((name.lower(), value.strip(b" \t")))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self.response.reason, self.response.headers = b"", []
            return
        self.response.status = status
        # A refusal is read whole, since its body says why.
        self._streaming &= status < 300
        if self._streaming:
            self._wake()

    def on_body(self, data: bytes) -> None:
        self.response.body.append(data)
        if self._streaming:
            self._unread += len(data)
            if self._unread > _HIGH_WATER:
                self.pause()
            self._wake()

    def on_message_complete(self) -> None:
        if self.response.status:
            self.response.complete = True
            self.reusable = self._parser.should_keep_alive() and not self._streaming
            self._wake()
