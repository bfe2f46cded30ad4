"""The HTTPS server that the API server calls. It waits for no queue, Lease or worker."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from rayconcile.api.declared import dotted
from rayconcile.api.plan import Plan
from rayconcile.api.webhooks import SERVER_PATIENCE
from rayconcile.kube import codec
from rayconcile.kube.client import Client
from rayconcile.kube.credentials import Credentials
from rayconcile.kube.kinds import Object
from rayconcile.observe import tracing
from rayconcile.reconcile.lifespan import Lifespan
from rayconcile.webhook.admission import Admitter
from rayconcile.webhook.calls import Caller, Failure
from rayconcile.webhook.conversion import Conversions
from rayconcile.webhook.drain import Drain
from rayconcile.webhook.metrics import Metrics
from rayconcile.webhook.names import CONVERSION_PATH
from rayconcile.webhook.reader import LiveReader
from rayconcile.webhook.reviews import AdmissionRequest, ConversionRequest, kind_in
from rayconcile.webhook.rotation import Schedule
from rayconcile.webhook.threads import LoopThreads, Threads
from rayconcile.webhook.tls import ServerTls

R = TypeVar("R", bound=BaseModel)

_LARGEST_ADMISSION = (2 * 3 * 6 + 4) * 2**20
"""Two objects of the API server's limit, 3 MiB, and a margin. Its JSON has six bytes for `<`."""
_LARGEST_CONVERSION = 256 * 2**20
"""A whole list comes in one request."""
_READ_WITHIN = 10


@dataclass(frozen=True)
class Webhooks:
    tls: ServerTls
    metrics: Metrics
    renewing: asyncio.Task[None]
    """It ends only by a fault, after which the replica should stop."""
    lifespan: Lifespan
    threads: Sequence[Threads | LoopThreads]

    @property
    def faults(self) -> list[str]:
        """The problems that a new process would not have."""
        return [problem for one in self.threads if (problem := one.problem)]

    @property
    def problems(self) -> list[str]:
        return [*self.tls.problems, *filter(None, [self.lifespan.problem]), *self.faults]


@contextlib.asynccontextmanager
async def serving_webhooks(
    plan: Plan,
    credentials: Credentials,
    listener: socket.socket,
    schedule: Schedule | None = None,
) -> AsyncIterator[Webhooks]:
    """On leaving, it goes on answering until the API server has stopped calling."""
    async with contextlib.AsyncExitStack() as cleanup:
        client, metrics = Client(credentials), Metrics()
        cleanup.push_async_callback(client.close)
        tls = ServerTls(plan, client, schedule or Schedule(), metrics)
        renewing = asyncio.create_task(tls.run())
        cleanup.callback(renewing.cancel)
        lifespan = Lifespan(plan.lifespans if plan.admissions else ())
        lifespan.start()
        cleanup.push_async_callback(lifespan.close)
        admitters = [Admitter(plan, s, LiveReader(client), lifespan.state) for s in plan.admissions]
        converting = Caller("conversion", SERVER_PATIENCE - 1)
        shared, drain = LoopThreads(), Drain()
        cleanup.callback(asyncio.create_task(shared.watch()).cancel)
        threads = [converting.threads, *(one.caller.threads for one in admitters)]
        webhooks = Webhooks(tls, metrics, renewing, lifespan, [shared, *threads])

        async def readyz(request: web.Request) -> web.Response:
            lines = "stopping" if drain.has_begun else "\n".join(webhooks.problems)
            return web.Response(status=503 if lines else 200, text=f"{lines or 'ok'}\n")

        application = web.Application(middlewares=[drain.middleware])
        application.router.add_get("/readyz", readyz)
        for admitter in admitters:
            path, answer = admitter.spec.path, _admission(admitter, metrics)
            application.router.add_post(path, _measured(path, answer, metrics))
        if plan.converters:
            answer = _conversion(Conversions(plan), converting, metrics)
            application.router.add_post(
                CONVERSION_PATH, _measured(CONVERSION_PATH, answer, metrics)
            )
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=SERVER_PATIENCE)
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, ssl_context=tls.context).start()
        cleanup.push_async_callback(drain.wait)
        yield webhooks


def _admission(admitter: Admitter, metrics: Metrics) -> Callable[[web.Request], Awaitable[Object]]:
    spec = admitter.spec

    async def answer(http: web.Request) -> Object:
        request = await _read(http, "AdmissionReview", AdmissionRequest, _LARGEST_ADMISSION)
        if kind_in(request.subject) != spec.kind:
            raise web.HTTPBadRequest(text=f"{spec.title} takes only {spec.kind}\n")
        decision = await admitter.decide(request)
        result = "failed" if decision.failure else "denied" if decision.refusal else "allowed"
        metrics.decisions.labels(spec.path, result).inc()
        tracing.note_result(result)
        if decision.failure and decision.failure.cause:
            metrics.panics.inc()
        head = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        return head | {"response": decision.response_to(request)}

    return answer


def _conversion(
    conversions: Conversions, caller: Caller, metrics: Metrics
) -> Callable[[web.Request], Awaitable[Object]]:
    async def answer(http: web.Request) -> Object:
        request = await _read(http, "ConversionReview", ConversionRequest, _LARGEST_CONVERSION)
        response: Object = {"uid": request.uid, "result": {"status": "Success"}}
        try:
            response["convertedObjects"] = await caller.call(
                lambda: [conversions.convert(o, request.desiredAPIVersion) for o in request.objects]
            )
        except Failure as failure:
            failure.report()
            metrics.conversion_panics.inc(failure.cause is not None)
            response["result"] = {"status": "Failure", "message": str(failure)}
        result = "allowed" if "convertedObjects" in response else "failed"
        metrics.decisions.labels(CONVERSION_PATH, result).inc()
        tracing.note_result(result)
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview"}
        return head | {"response": response}

    return answer


def _measured(
    path: str, answer: Callable[[web.Request], Awaitable[Object]], metrics: Metrics
) -> Handler:
    in_flight, latency = metrics.in_flight.labels(path), metrics.latency.labels(path)
    for known in (200, 500):
        metrics.requests.labels(path, known)

    async def handle(http: web.Request) -> web.Response:
        began, code = time.perf_counter(), 500
        in_flight.inc()
        try:
            with tracing.webhook_span(path, http.headers):
                body = codec.dumps(await answer(http))
            code = 200
            return web.Response(body=body, content_type="application/json")
        except web.HTTPException as refusal:
            code = refusal.status
            raise
        finally:
            in_flight.dec()
            latency.observe(time.perf_counter() - began)
            metrics.requests.labels(path, code).inc()

    return handle


async def _read(http: web.Request, kind: str, model: type[R], largest: int) -> R:
    if http.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="send application/json\n")
    if (http.content_length or 0) > largest:
        raise web.HTTPRequestEntityTooLarge(largest, http.content_length or 0)
    try:
        async with asyncio.timeout(_READ_WITHIN):
            review = await _parse(await http.clone(client_max_size=largest).read())
    except (TimeoutError, ConnectionError):
        raise web.HTTPRequestTimeout(text="the body did not arrive\n") from None
    except ValueError:
        raise web.HTTPBadRequest(text="the body is not JSON\n") from None
    if not isinstance(review, dict) or review.get("kind") != kind:
        raise web.HTTPBadRequest(text=f"the body is no {kind}\n")
    try:
        return model.model_validate(review.get("request"))
    except ValidationError as error:
        place = dotted(("request", *error.errors()[0]["loc"][:2]))
        raise web.HTTPBadRequest(text=f"the {kind} has no valid {place:.100}\n") from None


async def _parse(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        if not body.rstrip().endswith(b"}"):
            raise
    # It may only be deep, which takes long to read.
    return await asyncio.to_thread(codec.loads, body)
