"""Reads what the API server answers: a watch's events, warnings and refusals."""

import asyncio
import gzip
import time
import zlib
from collections.abc import AsyncIterator

import orjson

from rayconcile.errors import ApiError
from rayconcile.kube import codec
from rayconcile.kube.http import Connection, Response
from rayconcile.kube.kinds import Object

_STORM_PAUSE = 0.02
_BACKLOG_BYTES = 32_000


def content(response: Response) -> bytes:
    body = b"".join(response.body)
    response.body.clear()
    coding = ",".join(response.header(b"content-encoding")).lower()
    try:
        return gzip.decompress(body) if coding in ("gzip", "x-gzip") else body
    except (OSError, EOFError, zlib.error) as error:
        raise _garbled(error) from None


def parsed(data: bytes) -> Object:
    try:
        answer: Object = codec.loads(data)
    except orjson.JSONDecodeError as error:
        raise _garbled(error) from None
    return answer


def _garbled(error: Exception) -> ApiError:
    return ApiError(
        0, "Unreachable", f"cannot reach the API server: its answer is not JSON: {error}"
    )


async def watch_events(connection: Connection, stall: float) -> AsyncIterator[Object]:
    partial: list[bytes] = []
    streak, last = 0, 0.0
    while chunk := await connection.read(stall):
        partial.append(chunk)
        if b"\n" not in chunk:
            continue
        *lines, rest = b"".join(partial).split(b"\n")
        partial = [rest]
        for line in filter(None, lines):
            event = parsed(line)
            if event["type"] == "ERROR":
                raise _status_error(event["object"].get("code", 500), event["object"], 0)
            yield event
        streak = streak + 1 if time.monotonic() - last < _STORM_PAUSE or len(lines) > 4 else 0
        if streak > 4 and len(chunk) < _BACKLOG_BYTES:
            # In a storm, waking for each event costs more than the event does.
            connection.pause()
            await asyncio.sleep(_STORM_PAUSE)
        last = time.monotonic()


def warning_text(header: str) -> str:
    text = header.partition('"')[2].removesuffix('"').replace('\\"', '"')
    hint = "; it was dropped, since the kind's schema lacks it" if "unknown field" in text else ""
    return f"the API server warns: {text}{hint}"


def refusal(response: Response) -> ApiError:
    body = content(response)
    try:
        status = codec.loads(body)
    except orjson.JSONDecodeError:
        status = None
    if not isinstance(status, dict):
        # A proxy, or the server's own overload filter, answers in plain text.
        reason, text = (part.decode(errors="replace") for part in (response.reason, body[:200]))
        status = {"reason": reason, "message": text.strip()}
    asked = [float(value) for value in response.header(b"retry-after") if value.isdecimal()]
    return _status_error(response.status, status, max(asked, default=0))


def _status_error(code: int, status: Object, retry_after: float) -> ApiError:
    asked = (status.get("details") or {}).get("retryAfterSeconds") or 0
    message = status.get("message") or "the request was refused"
    return ApiError(code, status.get("reason") or "", message, max(retry_after, asked))
