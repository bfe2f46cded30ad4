"""What the rest of the framework sees of tracing. While it is off, nothing else is imported."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from rayconcile.kube.kinds import Kind

if TYPE_CHECKING:
    from rayconcile.observe.spans import Spans

Variables: TypeAlias = tuple[tuple[str, str], ...]
_SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_spans: "Spans | None" = None
_service = ""
log = logging.getLogger("rayconcile")


@dataclass(frozen=True)
class Queued:
    causes: tuple[str, ...]
    since: int
    """In nanoseconds, by the consumer's wall clock."""


@dataclass(frozen=True)
class Parent:
    """The span in which Ray work was submitted. It travels with the task."""

    headers: Mapping[str, str]
    service: str
    variables: Variables

    def task(self, name: str) -> AbstractContextManager[None]:
        start(self.service, self.variables)
        return _spans.task(name, self.headers) if _spans else contextlib.nullcontext()

    def call(self, name: str) -> AbstractContextManager[None]:
        return _spans.call(name) if _spans else contextlib.nullcontext()


def start(service: str, inherited: Variables = ()) -> None:
    """If the standard variables ask for it. Those of this process win over the driver's."""
    global _spans, _service
    for name, value in inherited:
        os.environ.setdefault(name, value)
    if _service or not _is_asked_for():
        return
    _service = service
    try:
        from rayconcile.observe.spans import Spans

        _spans = Spans(service)
    except ImportError as error:
        advice = "install Rayconcile with its extra `tracing`"
        log.warning("tracing is off, since %s is missing; %s", error.name, advice)
    except ValueError as error:
        log.warning("tracing is off: %s", error)


def _is_asked_for() -> bool:
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    return not disabled and exporter != "none" and any((exporter, *map(os.environ.get, _SWITCHES)))


def variables() -> Variables:
    """For the other processes. Headers hold credentials, which are never sent to a node."""
    names = (name for name in os.environ if name.startswith("OTEL_") and "HEADERS" not in name)
    return tuple((name, os.environ[name]) for name in names) if _spans else ()


def is_on() -> bool:
    return _spans is not None


def flush() -> None:
    if _spans is not None:
        _spans.flush()


def queued(causes: tuple[str, ...], seconds: float) -> Queued:
    return Queued(causes, time.time_ns() - int(max(0, seconds) * 1e9))


def run_span(
    purpose: str, kind: Kind, queued: Queued, attempt: int
) -> AbstractContextManager[Callable[[str, str], None]]:
    """It gives a function to call with the run's verdict and error."""
    if _spans is None:
        return contextlib.nullcontext(lambda verdict, error: None)
    return _spans.run(purpose, kind, queued.causes, queued.since, attempt)


def webhook_span(path: str, headers: Mapping[str, str]) -> AbstractContextManager[None]:
    return _spans.webhook(path, headers) if _spans else contextlib.nullcontext()


def note_result(result: str) -> None:
    if _spans is not None:
        _spans.note_result(result)


def current_parent() -> Parent | None:
    headers = _spans and _spans.headers()
    return Parent(headers, _service, variables()) if headers else None
