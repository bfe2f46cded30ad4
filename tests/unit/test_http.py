"""The HTTP client against a loopback server that answers with given bytes, as a proxy might."""

import asyncio
import contextlib
import gzip
import json

import pytest

from rayconcile.errors import ApiError, ConfigError
from rayconcile.kube.client import Client, Permit
from rayconcile.kube.credentials import Credentials, Source

OK = b'HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\n{"a":1}'
DROP, SILENCE = object(), object()
ZIPPED = gzip.compress(b'{"a":1}')


class Server:
    """Each answer is a list of what to do: send bytes, drop the connection, or say nothing."""

    def __init__(self, answers):
        self.answers, self.heads, self.connections = list(answers), [], 0

    async def serve(self, reader, writer):
        self.connections += 1
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                self.heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
                for step in self.answers.pop(0):
                    if step is DROP:
                        return
                    if step is SILENCE:
                        await reader.read()
                        return
                    writer.write(step)
                    await asyncio.sleep(0.001)


@pytest.fixture
def talk(tmp_path):
    """`talk(act, *answers)` gives the server, and what `await act(client)` returned or raised."""

    async def talk(act, answers, cluster):
        server = Server(answers)
        async with await asyncio.start_server(server.serve, "127.0.0.1") as listener:
            here = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            cluster = {name: text.format(here) for name, text in cluster.items()}
            config = {
                "current-context": "c",
                "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
                "clusters": [{"name": "c", "cluster": {"server": f"http://{here}", **cluster}}],
                "users": [{"name": "u", "user": {"token": "t"}}],
            }
            (tmp_path / "config").write_text(json.dumps(config))
            client = Client(Credentials(Source.from_kubeconfig(str(tmp_path / "config"))))
            try:
                return server, await act(client)
            except (ApiError, ConfigError) as error:
                return server, error
            finally:
                await client.close()

    return lambda act, *answers, **cluster: asyncio.run(talk(act, answers, cluster))


def get(client):
    return client.request("GET", "/x")


@pytest.mark.parametrize(
    "answer",
    [
        [OK],
        [bytes([byte]) for byte in OK],
        [b"HTTP/1.1 100 Continue\r\n\r\n", OK],
        [b'HTTP/1.0 200 OK\r\n\r\n{"a"', b":1}", DROP],
        [
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
            b'4\r\n{"a"\r\n3\r\n:1}\r\n0\r\n\r\n',
        ],
        [
            b"HTTP/1.1 200 OK\r\nCONTENT-ENCODING: gzip\r\n",
            b"content-length: %d\r\n\r\n%s" % (len(ZIPPED), ZIPPED),
        ],
    ],
    ids=["whole", "by bytes", "after 100", "ended by closing", "chunked", "gzip"],
)
def test_every_framing_gives_the_same_answer(talk, answer):
    assert talk(get, answer)[1] == {"a": 1}


@pytest.mark.parametrize("coding", [b"gzip ", b"\tgzip\t ", b"GZip", b"x-gzip"])
def test_every_spelling_of_gzip_is_decoded(talk, coding):
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding:%s\r\nContent-Length: %d \r\n\r\n"
    assert talk(get, [head % (coding, len(ZIPPED)) + ZIPPED])[1] == {"a": 1}


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ([DROP], "the connection dropped"),
        ([OK[:-2], DROP], "the connection dropped"),
        ([b"SSH-2.0\r\n"], "not HTTP"),
        ([SILENCE], "no answer in time"),
    ],
)
def test_a_write_with_no_answer_is_never_sent_again(talk, method, answer, cause):
    async def act(client):
        # A connection that was used before is the one on which other clients resend.
        await get(client)
        await client.write(method, "/x", None, lambda: Permit(0.3, {}, contextlib.nullcontext))

    server, error = talk(act, [OK], answer, [OK])
    assert (error.status, error.reason) == (0, "Unreachable") and cause in error.message
    assert [head.split()[0] for head in server.heads] == ["GET", method]


@pytest.mark.parametrize(
    ("first", "connections"),
    [
        ([OK], 1),
        ([OK, DROP], 2),
        ([OK, OK], 2),
        ([OK.replace(b"OK", b"OK\r\nConnection: close")], 2),
    ],
    ids=["kept", "closed while idle", "answered twice", "told to close"],
)
def test_only_a_sound_connection_is_used_again(talk, first, connections):
    async def act(client):
        await get(client)
        await asyncio.sleep(0.2)
        return await get(client)

    server, answer = talk(act, first, [OK.replace(b'":1', b'":2')])
    assert (answer, server.connections) == ({"a": 2}, connections)


@pytest.mark.parametrize(
    "surplus",
    [OK, OK[:2], OK[:20], OK[:-3], b"HTTP/1.1 500 No\r\nContent-Length: 0\r\n\r\n", b"junk"],
)
def test_bytes_that_come_with_an_answer_reach_no_request(talk, surplus):
    async def act(client):
        return [await get(client), await get(client)]

    server, answers = talk(act, [OK + surplus], [OK.replace(b'":1', b'":2')])
    assert (answers, server.connections, len(server.heads)) == ([{"a": 1}, {"a": 2}], 2, 2)


def test_the_answer_to_a_cancelled_request_reaches_no_other(talk):
    async def act(client):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(get(client), 0.2)
        return await get(client)

    server, answer = talk(act, [SILENCE], [OK])
    assert (answer, server.connections) == ({"a": 1}, 2)


@pytest.mark.parametrize(("path", "value"), [("/x\r\nA: b", ""), ("/x y", ""), ("/x", "a\nB: c")])
def test_text_cannot_start_another_line(talk, path, value):
    server, error = talk(lambda client: client.request("GET", path, headers={"A": value}))
    assert "control character" in str(error) and not server.heads


def test_a_server_under_a_path_keeps_it_and_a_query_stays_text(talk):
    def act(client):
        return client.request("GET", "/x", params={"labelSelector": "a in (b&c)"})

    server, _ = talk(act, [OK], server="http://{}/k8s/clusters/c-1/")
    assert server.heads[0].split()[1] == "/k8s/clusters/c-1/x?labelSelector=a%20in%20%28b%26c%29"


def test_a_proxy_gets_its_login_and_its_refusal_is_named_without_it(talk):
    refusal = b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n"
    cluster = {"server": "https://127.0.0.1:1", "proxy-url": "http://me:s%40fe@{}"}
    server, error = talk(get, [refusal], **cluster)
    assert server.heads[0].startswith("CONNECT 127.0.0.1:1 ")
    assert "Proxy-Authorization: Basic bWU6c0BmZQ==" in server.heads[0]
    assert "Bearer" not in server.heads[0]
    assert error.reason == "NotConnected" and "407" in error.message and "fe@" not in error.message
