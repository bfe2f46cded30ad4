"""Lets the API server finish with a replica's connections before they are closed."""

import asyncio
import math
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from rayconcile.clock import now

_QUIET = 1.0
"""The API server is taken to have finished after so long without a request."""
_LONGEST = 5.0
"""Requests never stop if the API server has no other address to call."""


class Drain:
    """The API server keeps connections open, and does not resend a request that meets a close.

    So a connection that is in use must be closed by an answer that says `Connection: close`.
    """

    def __init__(self) -> None:
        self.has_begun = False
        self._under_way = 0
        self._last_used = -math.inf

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._under_way += 1
        try:
            return self._answer(await handler(request))
        except web.HTTPException as refusal:
            self._answer(refusal)
            raise
        finally:
            self._under_way -= 1

    async def wait(self) -> None:
        self.has_begun, began = True, now()
        while (self._under_way or now() - self._last_used < _QUIET) and now() - began < _LONGEST:
            await asyncio.sleep(0.05)

    def _answer(self, response: web.StreamResponse) -> web.StreamResponse:
        if self.has_begun:
            response.force_close()
        # A probe that passes may be followed by a connection. One that fails is not.
        if response.status != HTTPStatus.SERVICE_UNAVAILABLE:
            self._last_used = now()
        return response
