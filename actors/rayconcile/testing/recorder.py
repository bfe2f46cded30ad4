"""Calls a handler with the real context and no cluster, and keeps what the handler did."""

import asyncio
import contextlib
import copy
import inspect
import logging
from typing import Any, get_type_hints

from rayconcile.api.context import Buffer, Context, EventType, RecordedEvent
from rayconcile.api.controller import Controller, Method, spec_of
from rayconcile.api.plan import ControllerSpec, Handler
from rayconcile.api.results import Requeue
from rayconcile.api.state import NO_STATE
from rayconcile.api.tracking import Tracker
from rayconcile.children.managers import Managers, manager_of
from rayconcile.errors import ConfigError, RayconcileError
from rayconcile.kube.kinds import Kind, Object
from rayconcile.kube.ownership import adopt
from rayconcile.model.resource import KindLike, Resource, kind_of
from rayconcile.model.wire import to_wire
from rayconcile.observe.logs import RunLog
from rayconcile.reconcile.handlers import Handlers
from rayconcile.testing.memory_store import Address, MemoryStore
from rayconcile.testing.recorded_work import RecordedWork
from rayconcile.testing.recording_backend import RecordingBackend, Writes
from rayconcile.validate.signatures import name_of

_OPERATOR = "recorder"


class Recorder(Writes):
    """A cluster made of the objects you give it, in which any handler or hook can run.

        recorder = Recorder()
        recorder.run(website, site)
        assert recorder.applied[0]["kind"] == "Deployment"

    Objects last from one run to the next. `result`, `status`, `conditions`, `events`, `applied`,
    `created`, `patched`, `deleted`, `enqueued` and `tracked` describe the last run, even if it
    raised. `state` becomes `ctx.state`; no lifespan runs.
    """

    result: Requeue | None
    status: Object
    """The object's status after the run, with its keys as on the wire, less the conditions."""
    conditions: dict[str, Object]
    """By type."""
    events: list[RecordedEvent]
    tracked: list[Any]

    def __init__(self, *existing: Any, namespace: str = "default", state: Any = None) -> None:
        self.state = NO_STATE if state is None else state
        self._namespace = namespace
        self._store = MemoryStore()
        self._handlers: dict[Handler, Handlers] = {}
        self._controllers: dict[Kind, ControllerSpec] = {}
        self._managers: set[str] = set()
        self._reset()
        for obj in existing:
            self.add(obj)

    def add(self, obj: Any, *, owner: Any = None) -> None:
        """Put an object in, or replace it. With an `owner` it is that object's child."""
        address, wire = self._read(obj)
        if owner is not None:
            adopt(wire, self._store.stamped(*self._read(owner)))
        self._store.add(address, wire)

    def get(self, kind: KindLike, name: str, namespace: str | None = None) -> Object | None:
        """The stored object itself: change it to play another controller, and run again."""
        address = self._store.address(kind, name, namespace or self._namespace)
        return self._store.objects.get(address)

    def run(
        self,
        handler: Handler,
        obj: Any,
        *,
        event: EventType = "added",
        left_selector: bool = False,
        attempt: int = 1,
        term: int = 1,
    ) -> Requeue | None:
        """Call `handler(obj, ctx)`, and return or raise what it does."""
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop()
            raise RayconcileError("an event loop is running; use `await recorder.run_async(...)`")
        return asyncio.run(
            self.run_async(
                handler, obj, event=event, left_selector=left_selector, attempt=attempt, term=term
            )
        )

    async def run_async(
        self,
        handler: Handler,
        obj: Any,
        *,
        event: EventType = "added",
        left_selector: bool = False,
        attempt: int = 1,
        term: int = 1,
    ) -> Requeue | None:
        """`run`, for a test that is itself async."""
        self._reset()
        spec = _spec_for(handler, obj)
        address, wire = self._read(obj, spec.model or spec.kind)
        known = self._store.objects.get(address, {})
        if wire.get("status") is None and "status" in known:
            wire["status"] = known["status"]
        view = spec.view(self._store.put(address, wire), lenient=event == "deleted")
        # A hook does not know its controller, and writes as the one that ran last.
        if isinstance(handler, Controller):
            self._controllers[spec.kind] = spec
        last = self._controllers.get(spec.kind)
        own = manager_of(_OPERATOR, last.name if last else "")
        self._managers.add(own)
        managers = Managers(_OPERATOR, own, frozenset(self._managers - {own}), alone=False)
        backend = RecordingBackend(self._store, address, self, last or spec, managers)
        buffer = Buffer()
        log = RunLog(logging.getLogger("rayconcile"), {"controller": spec.name})
        tracker = Tracker(RecordedWork(self.tracked))
        facts = (event, left_selector, attempt, term, self.state, tracker)
        context = Context(backend, buffer, spec.model, log, *facts)
        if spec.handler not in self._handlers:
            self._handlers[spec.handler] = Handlers(spec)
        handlers = self._handlers[spec.handler]
        try:
            called = handler if isinstance(handler, Method) else await handlers.reconciler()
            result: object = await handlers.call(called, view, context)
        finally:
            tracker.stop("the run has ended")
            await asyncio.gather(*map(asyncio.wrap_future, tracker.endings))
            await buffer.flush_status(backend)
            posted = buffer.events_to_post()
            self.events = [one for one in buffer.events if one in posted]
            self.status = copy.deepcopy(self._store.objects.get(address, {}).get("status") or {})
            self.conditions = {}
            for one in self.status.pop("conditions", ()):
                self.conditions.setdefault(one.get("type"), one)
            buffer.check_awaited()
        if not (result is None or isinstance(result, Requeue)):
            raise RayconcileError(
                f"the handler returned {type(result).__name__}; return None or Requeue(...), "
                "and set status with ctx.set_status"
            )
        if spec.prune:
            buffer.events.clear()
            held_back = await backend.children.prune(buffer, requeued=result is not None)
            self.events += buffer.events
            self.events += [held_back.event] if held_back and held_back.warning else []
        self.result = result
        return self.result

    def _reset(self) -> None:
        super().__init__()
        self.result, self.status, self.conditions, self.events = None, {}, {}, []
        self.tracked = []

    def _read(self, obj: Any, kind: KindLike | None = None) -> tuple[Address, Object]:
        if isinstance(obj, Resource):
            kind = type(obj)
        wire = copy.deepcopy(to_wire(obj))
        if kind is not None and isinstance(wire, dict):
            found = self._store.learn(kind)
            wire = {"apiVersion": found.api_version, "kind": found.name, **wire}
        _kind_in(wire)
        wire.setdefault("metadata", {})
        return self._store.place(wire, self._namespace), wire


def _kind_in(wire: Any) -> Kind:
    if not (isinstance(wire, dict) and wire.get("apiVersion") and wire.get("kind")):
        raise ConfigError(
            "the recorder cannot tell this object's kind; "
            "give a Resource, or a dict with apiVersion and kind"
        )
    return Kind.of(wire)


def _spec_for(handler: Handler, obj: Any) -> ControllerSpec:
    if isinstance(handler, Controller):
        return spec_of(handler)
    hook, code = (handler.func, handler.owner) if isinstance(handler, Method) else (handler,) * 2
    model = type(obj) if isinstance(obj, Resource) else _annotated_model(hook)
    kind = _kind_in(to_wire(obj)) if model is None else kind_of(model)
    return ControllerSpec(name_of(handler), kind, code, model)


def _annotated_model(handler: Any) -> type[Resource] | None:
    """A hook does not know its controller, so only its annotation says what it expects."""
    function = getattr(handler, "reconcile", handler)
    with contextlib.suppress(NameError, TypeError):
        for hint in get_type_hints(inspect.unwrap(function)).values():
            if isinstance(hint, type) and issubclass(hint, Resource):
                return hint
    return None
