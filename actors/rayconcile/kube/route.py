"""The way to a server: straight, or through a proxy."""

import asyncio
import base64
import contextlib
import ipaddress
import socket
from ssl import SSLContext
from typing import cast

import aiohappyeyeballs
from yarl import URL

from rayconcile.kube.http import Connection, request_head

_NEXT_ADDRESS_AFTER = 0.25


class Route:
    def __init__(self, server: str, server_hostname: str | None, proxy: str | None) -> None:
        self._server = url = URL(server)
        self._proxy = None if proxy is None else URL(proxy)
        self._server_hostname = server_hostname or url.raw_host
        self.prefix = url.raw_path.rstrip("/")
        """What goes before each request's path."""
        self.headers = {"Host": url.host_port_subcomponent or "", **_login("Authorization", url)}
        if self._proxy is not None and url.scheme == "http":
            self.prefix = f"{url.origin()}{self.prefix}"
            self.headers |= _login("Proxy-Authorization", self._proxy)

    async def connect(self, tls: SSLContext | bool, timeout: float) -> Connection:
        loop, first = asyncio.get_running_loop(), self._proxy or self._server
        secure, name = first.scheme == "https", first.raw_host
        async with asyncio.timeout(timeout):
            _, connection = await loop.create_connection(
                Connection,
                sock=await _open_socket(first.raw_host or "", first.port or 0),
                ssl=tls if secure else None,
                server_hostname=(name if self._proxy else self._server_hostname)
                if secure
                else None,
            )
            if self._proxy is None or self._server.scheme == "http":
                return connection
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(connection.close)
                inner = await self._tunnel(connection, self._proxy, cast(SSLContext, tls), timeout)
                on_failure.pop_all()
            return inner

    async def _tunnel(
        self, outer: Connection, proxy: URL, tls: SSLContext, timeout: float
    ) -> Connection:
        place = f"{self._server.host_subcomponent}:{self._server.port}"
        headers = {"Host": place, **_login("Proxy-Authorization", proxy)}
        head = request_head("CONNECT", place, headers.items())
        answer = await outer.send(head, timeout, streaming=True)
        if answer.status != 200:
            reason = answer.reason.decode(errors="replace")
            raise ConnectionError(f"the proxy at {proxy.origin()} said {answer.status} {reason}")
        inner = Connection()
        transport = await asyncio.get_running_loop().start_tls(
            outer.transport, inner, tls, server_hostname=self._server_hostname
        )
        inner.connection_made(cast(asyncio.Transport, transport))
        return inner


async def _open_socket(host: str, port: int) -> socket.socket:
    """To the first of a name's addresses that answers. uvloop itself would try them in turn."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    else:
        # Nothing to look up, so it need not wait for a thread, which handlers may all be using.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return await aiohappyeyeballs.start_connection(found, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER)


def _login(header: str, url: URL) -> dict[str, str]:
    if url.user is None:
        return {}
    pair = f"{url.user}:{url.password or ''}"
    return {header: f"Basic {base64.b64encode(pair.encode()).decode()}"}
