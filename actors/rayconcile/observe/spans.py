"""Spans, with the OpenTelemetry SDK. Only `tracing` imports this, and only when it is on."""

import contextlib
import copyreg
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, Tracer, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import SpanKind, Status, StatusCode

from rayconcile.kube import requests
from rayconcile.kube.kinds import Kind
from rayconcile.observe import logs

_FLUSH_MILLISECONDS = 3000
_LONGEST_TEXT = 16_000


class Spans:
    def __init__(self, service: str) -> None:
        """An operator that has set a provider of its own keeps it."""
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            resource = Resource.create()
            if str(resource.attributes["service.name"]).startswith("unknown_service"):
                resource = resource.merge(Resource({"service.name": service}))
            provider = TracerProvider(resource=resource)
            for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","):
                provider.add_span_processor(_Scrubbing(_exporter(name.strip().lower())))
            trace.set_tracer_provider(provider)
        # A Ray task that names a module's tracer is pickled with it, and it holds a lock.
        copyreg.pickle(trace.ProxyTracer, lambda one: _by_name(one._instrumenting_module_name))
        copyreg.pickle(Tracer, lambda one: _by_name(one.instrumentation_info.name))
        self._tracer = trace.get_tracer("rayconcile")
        requests.start_span, logs.current_trace_id = self._request, _trace_id

    def flush(self) -> None:
        if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
            flush(_FLUSH_MILLISECONDS)

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        if trace.get_current_span().get_span_context().is_valid:
            propagate.inject(headers)
        return headers

    @contextlib.contextmanager
    def run(
        self, purpose: str, kind: Kind, causes: tuple[str, ...], since: int, attempt: int
    ) -> Iterator[Callable[[str, str], None]]:
        run, since = logs.subject.get(), min(since, time.time_ns())
        assert run is not None
        facts: dict[str, Any] = {
            "controller": run.controller,
            "kind": str(kind),
            "object": run.object,
        }
        facts |= {"term": run.term, "attempt": attempt, "causes": causes}
        attributes = {f"rayconcile.{name}": value for name, value in facts.items()}
        name = f"{purpose} {run.controller}"
        with self._span(name, Context(), attributes=attributes, start_time=since) as span:
            self._tracer.start_span("queue", start_time=since).end()

            def ended(verdict: str, error: str) -> None:
                span.set_attribute("rayconcile.outcome", verdict)
                if error:
                    span.set_status(StatusCode.ERROR, error)

            with self._span("run", None):
                yield ended

    @contextlib.contextmanager
    def webhook(self, path: str, headers: Mapping[str, str]) -> Iterator[None]:
        with self._span(f"webhook {path}", propagate.extract(headers), kind=SpanKind.SERVER):
            yield

    def note_result(self, result: str) -> None:
        trace.get_current_span().set_attribute("rayconcile.outcome", result)
        if result == "failed":
            trace.get_current_span().set_status(StatusCode.ERROR)

    @contextlib.contextmanager
    def task(self, name: str, headers: Mapping[str, str]) -> Iterator[None]:
        try:
            with self._span(f"ray task {name}", propagate.extract(headers)):
                yield
        finally:
            # Ray may end an idle process with no warning.
            self.flush()

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[None]:
        """It ends in another thread, so it is never the current span."""
        span = self._tracer.start_span(f"ray call {name}", kind=SpanKind.CLIENT)
        try:
            yield
        finally:
            span.end()

    @contextlib.contextmanager
    def _span(self, name: str, parent: Context | None, **options: Any) -> Iterator[trace.Span]:
        """An error is recorded by its type alone, since its message may hold a Secret's value."""
        silent: Any = {"record_exception": False, "set_status_on_exception": False}
        with self._tracer.start_as_current_span(name, parent, **silent, **options) as span:
            try:
                yield span
            except Exception as error:
                span.set_status(StatusCode.ERROR, type(error).__name__)
                raise

    def _request(self, method: str, path: str) -> "_Request | None":
        """Watches and renewals of the Lease belong to no trace."""
        if not trace.get_current_span().get_span_context().is_valid:
            return None
        target = requests.Target(*requests.target_of(path))
        what = "/".join(filter(None, (target.kind or "discovery", target.subresource)))
        attributes = {"http.request.method": method, "url.path": path}
        name = f"{target.verb(method)} {what}"
        return _Request(self._tracer.start_span(name, kind=SpanKind.CLIENT, attributes=attributes))


class _Request:
    def __init__(self, span: trace.Span) -> None:
        self._span, headers = span, dict[str, str]()
        propagate.inject(headers, trace.set_span_in_context(span))
        self.headers: Mapping[str, str] = headers

    def end(self, code: int) -> None:
        if code:
            self._span.set_attribute("http.response.status_code", code)
        # A handler often looks for what is not there yet.
        if not 0 < code < 400 and code != 404:
            self._span.set_status(StatusCode.ERROR)
        self._span.end()


class _Scrubbing(BatchSpanProcessor):
    """Hides the values of a run's Secrets in the author's spans, as in the author's log lines."""

    def on_end(self, span: ReadableSpan) -> None:
        run = logs.subject.get()
        super().on_end(_scrubbed(span, run) if run is not None and run.has_secrets else span)


def _scrubbed(span: ReadableSpan, run: logs.Subject) -> ReadableSpan:
    def clean(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return tuple(map(clean, value))
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        return run.scrub(text, _LONGEST_TEXT) if isinstance(text, str) else value

    return ReadableSpan(
        clean(span.name),
        span.context,
        span.parent,
        span.resource,
        clean(span.attributes),
        [Event(clean(one.name), clean(one.attributes), one.timestamp) for one in span.events],
        span.links,
        span.kind,
        status=Status(span.status.status_code, clean(span.status.description)),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    names = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, names)), "http/protobuf").strip()
    if name != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER has {name!r}; choose otlp, console or none")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol != "http/protobuf":
        raise ValueError(f"the OTLP protocol is {protocol!r}; choose http/protobuf or grpc")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter

    return trace_exporter.OTLPSpanExporter()


def _by_name(name: str) -> Any:
    return trace.get_tracer, (name,)


def _trace_id() -> str:
    context = trace.get_current_span().get_span_context()
    return trace.format_trace_id(context.trace_id) if context.is_valid else ""
