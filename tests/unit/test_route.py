"""Opening a connection, to listeners on loopback."""

import asyncio
import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from rayconcile.kube.route import Route


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def silent_address():
    """Its accept queue is full, so the kernel drops each packet that asks for a connection."""
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        with contextlib.suppress(TimeoutError):
            while True:
                cleanup.enter_context(socket.create_connection(listener.getsockname(), 0.1))
        yield listener.getsockname()


async def peer_of(route):
    with contextlib.closing(await route.connect(False, 10)) as connection:
        opened = connection.transport.get_extra_info("socket")
        assert opened.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        return opened.getpeername()


@pytest.mark.parametrize("loop", [asyncio.SelectorEventLoop, uvloop.Loop])
@pytest.mark.parametrize("proxied", [False, True])
def test_a_name_whose_first_address_is_silent_is_reached_at_its_second(
    listener, silent_address, loop, proxied
):
    class TwoAddresses(loop):
        async def getaddrinfo(self, host, port, **options):
            if host != "localhost":
                return await super().getaddrinfo(host, port, **options)
            tcp = (socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "")
            return [(*tcp, silent_address), (*tcp, listener.getsockname())]

    url = f"http://localhost:{silent_address[1]}"
    with asyncio.Runner(loop_factory=TwoAddresses) as runner:
        peer = runner.run(peer_of(Route(url, None, url if proxied else None)))
    assert peer == listener.getsockname()


def test_an_ip_address_is_reached_with_no_thread_to_spare(listener):
    async def connect():
        with ThreadPoolExecutor() as threads:
            asyncio.get_running_loop().set_default_executor(threads)
        return await peer_of(Route("http://{}:{}".format(*listener.getsockname()), None, None))

    assert asyncio.run(connect()) == listener.getsockname()


def test_an_answer_that_comes_before_any_request_drops_the_connection(listener):
    async def connect():
        route = Route("http://{}:{}".format(*listener.getsockname()), None, None)
        with contextlib.closing(await route.connect(False, 10)) as connection:
            with listener.accept()[0] as server:
                server.sendall(b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 9\r\n\r\n")
                server.settimeout(10)
                with contextlib.suppress(ConnectionResetError):
                    await asyncio.to_thread(server.recv, 1)
            return connection.is_open

    assert not asyncio.run(connect())
