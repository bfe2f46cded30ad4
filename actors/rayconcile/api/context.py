"""What a handler is given beside its object."""

import asyncio
import functools
import inspect
import logging
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Container, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeAlias, TypeVar

from rayconcile.api.references import index_value
from rayconcile.api.tracking import Tracker, in_order
from rayconcile.errors import ConfigError, RayconcileError
from rayconcile.kube.kinds import Object
from rayconcile.model.resource import KindLike, Resource, status_key
from rayconcile.model.wire import to_wire

P = ParamSpec("P")
R = TypeVar("R")
Awaited: TypeAlias = Coroutine[Any, Any, R]
EventType: TypeAlias = Literal["added", "modified", "deleted"]
_List: TypeAlias = list[Any]

MOST_EVENTS = 25
# The bounds of the standard schema for conditions, and of a field manager's name.
_LONGEST_CONDITION_MESSAGE = 32_768
_REASON = re.compile(r"[A-Za-z]([A-Za-z0-9_,:]{0,1022}[A-Za-z0-9_])?")
_LONGEST_MANAGER = 128


@dataclass(frozen=True)
class RecordedEvent:
    reason: str
    message: str
    warning: bool


class Backend(ABC):
    """What stands behind a context: a cluster in a run, a record in a test.

    A namespace of `None` is the object's own, and `"*"` is every namespace.
    """

    @abstractmethod
    def check(self) -> None: ...
    @abstractmethod
    def status_keys(self) -> Container[str]: ...
    @abstractmethod
    async def get(
        self,
        kind: KindLike,
        name: str,
        namespace: str | None,
        cached: bool,
        subresource: str | None = None,
    ) -> Any: ...
    @abstractmethod
    async def list(
        self,
        kind: KindLike,
        namespace: str | None,
        label_selector: str | None,
        field_selector: str | None,
        cached: bool,
        index: tuple[str, str] | None = None,
    ) -> _List: ...
    @abstractmethod
    async def apply(
        self, obj: Object, owned: bool, manager: str | None, adopting: bool
    ) -> Object: ...
    @abstractmethod
    async def create(self, obj: Object, owned: bool, subresource: str | None) -> Object: ...
    @abstractmethod
    async def patch(
        self,
        kind: KindLike,
        name: str,
        patch: Object | _List,
        namespace: str | None,
        subresource: str | None,
    ) -> Object: ...
    @abstractmethod
    async def delete(self, kind: KindLike, name: str, namespace: str | None) -> bool: ...
    @abstractmethod
    async def write_status(self, fields: Object, conditions: dict[str, Object]) -> None: ...
    @abstractmethod
    async def enqueue(self, name: str, namespace: str | None) -> bool: ...


class Buffer:
    """What a run has asked for and not yet sent."""

    def __init__(self) -> None:
        self.status: Object = {}
        self.conditions: dict[str, Object] = {}
        self.events: list[RecordedEvent] = []
        self.unfinished_applies: dict[object, tuple[str, Exception | None]] = {}
        """What each was for, and its error if it has ended. They hold back the prune."""
        self._calls: list[tuple[str, Awaited[Any]]] = []

    async def flush_status(self, backend: Backend) -> None:
        fields, conditions = self.status, self.conditions
        if not fields and not conditions:
            return
        self.status, self.conditions = {}, {}
        try:
            await backend.write_status(fields, conditions)
        except BaseException:
            self.status, self.conditions = fields | self.status, conditions | self.conditions
            raise

    def events_to_post(self) -> dict[RecordedEvent, int]:
        """The distinct Events within the limit, with their counts. Warnings are kept first."""
        counts = Counter(self.events)
        kept = set(sorted(counts, key=lambda event: not event.warning)[:MOST_EVENTS])
        return {event: count for event, count in counts.items() if event in kept}

    def expect_await(self, name: str, call: Awaited[R]) -> Awaited[R]:
        if len(self._calls) % 1024 == 1023:
            self._calls = self._never_started()
        self._calls.append((name, call))
        return call

    def check_awaited(self) -> None:
        """Python only warns of a forgotten `await`, and the run would seem to succeed."""
        forgotten, self._calls = self._never_started(), []
        for _, call in forgotten:
            call.close()
        if forgotten:
            name = forgotten[0][0]
            raise RayconcileError(f"ctx.{name}(...) did nothing; write `await ctx.{name}(...)`")

    def _never_started(self) -> list[tuple[str, Awaited[Any]]]:
        state = inspect.getcoroutinestate
        return [entry for entry in self._calls if state(entry[1]) == inspect.CORO_CREATED]


class Cache:
    """Reads from the watches that this kind's controllers declare, at no cost to the API server.

    What it returns is never older than the event that caused the run, or than the run's own writes.
    """

    def __init__(self, backend: Backend, buffer: Buffer) -> None:
        self._backend = backend
        self._buffer = buffer

    def get(self, kind: KindLike, name: str, namespace: str | None = None) -> Awaited[Any]:
        call = self._backend.get(kind, name, namespace, True)
        return self._buffer.expect_await("cache.get", call)

    def list(
        self,
        kind: KindLike,
        namespace: str | None = None,
        *,
        label_selector: str | None = None,
        index: tuple[str, Any] | None = None,
    ) -> Awaited[_List]:
        """`index` is the name given to `operator.index`, and the value to look up."""
        if index is not None:
            if not isinstance(index, tuple | list) or len(index) != 2:
                raise TypeError(f"index is {index!r}; give its name and a value, as a pair")
            index = (index[0], index_value(index[1]))
        call = self._backend.list(kind, namespace, label_selector, None, True, index)
        return self._buffer.expect_await("cache.list", call)


class _Facts:
    """The part of a context that needs no waiting."""

    def __init__(
        self,
        backend: Backend,
        buffer: Buffer,
        model: type[Resource] | None,
        log: "logging.LoggerAdapter[logging.Logger]",
        event: EventType,
        left_selector: bool,
        attempt: int,
        term: int,
        state: Any,
        tracker: Tracker,
        shard: int = 0,
    ) -> None:
        self.event = event
        """`"added"` until it has run once in this term, then `"modified"`; or `"deleted"`."""
        self.left_selector = left_selector
        """In a deleted hook: the object still exists, but no longer matches the selector."""
        self.attempt = attempt
        """1, and one more for each failure in a row."""
        self.term = term
        """Rises with each change of leader, or of the shard's owner. Others can fence with it."""
        self.shard = shard
        """The object's shard. It is 0 without shards."""
        self.state = state
        """What the operator's lifespan yielded in this process."""
        self.log = log
        self._tracker = tracker
        self._backend = backend
        self._buffer = buffer
        self._model = model

    def check(self) -> None:
        """Raise `RunCancelled` once the run is cancelled or leadership is lost."""
        self._backend.check()

    def track(self, work: R) -> R:
        """Have Ray work end with this run: an ObjectRef, an actor, a placement group, or a list."""
        return self._tracker.track(work)

    def set_status(self, /, **fields: Any) -> None:
        """Replace these fields of the status when the run ends or fails. `None` removes one."""
        present = self._backend.status_keys()
        for name, value in fields.items():
            key = name if self._model is None else status_key(self._model, name, present)
            self._buffer.status[key] = to_wire(value)

    def set_condition(
        self, type: str, status: bool | str | None, reason: str = "", message: str = ""
    ) -> None:
        """Set one of `status.conditions`. Its transition time moves only when its status does."""
        text = "Unknown" if status is None else str(status)
        if text not in ("True", "False", "Unknown"):
            raise ValueError(
                f"condition {type} has the status {status!r}; give True, False or None"
            )
        said = {"reason": to_wire(reason or _reason_for(type)), "message": _fitting(message)}
        self._buffer.conditions[type] = {"type": type, "status": text, **said}

    def record_event(self, reason: str, message: str, warning: bool = False) -> None:
        """Post an Event on the object when the run ends. Repeats raise one Event's count."""
        self._buffer.events.append(RecordedEvent(str(to_wire(reason)), str(message), bool(warning)))


class Context(_Facts):
    """An `async def` handler's context. A kind given as a `Resource` class is read back typed.

    `namespace` is the object's own unless given; `list` also takes `"*"`, for all of them.
    """

    @property
    def cache(self) -> Cache:
        return Cache(self._backend, self._buffer)

    def get(
        self,
        kind: KindLike,
        name: str,
        namespace: str | None = None,
        *,
        subresource: str | None = None,
    ) -> Awaited[Any]:
        """Read an object from the API server, or `None` if it is absent. A `log` is text."""
        call = self._backend.get(kind, name, namespace, False, subresource)
        return self._buffer.expect_await("get", call)

    def list(
        self,
        kind: KindLike,
        namespace: str | None = None,
        *,
        label_selector: str | None = None,
        field_selector: str | None = None,
    ) -> Awaited[_List]:
        call = self._backend.list(kind, namespace, label_selector, field_selector, False)
        return self._buffer.expect_await("list", call)

    def apply(
        self, obj: Any, *, owned: bool = True, field_manager: str | None = None, adopt: bool = False
    ) -> Awaited[Object]:
        """Server-side apply, as a child of this run's object. Nothing is sent if nothing changes.

        Raises `NotOwnedError` if it exists and has another controller, or none. `adopt` takes it
        over if it has none, or that one is gone. With `owned=False` it is no child, and may belong
        to anyone. Applies with different `field_manager` names keep each other's fields.
        """
        unfinished, this = self._buffer.unfinished_applies, object()
        try:
            manifest = _manifest(obj)
            _check_apply(manifest, owned, field_manager, adopt)
        except Exception as error:
            unfinished[this] = ("a manifest", error)
            raise
        what = f"{manifest['kind']} {manifest['metadata']['name']}"
        unfinished[this] = (what, None)

        async def call() -> Object:
            try:
                applied = await self._backend.apply(manifest, owned, field_manager, adopt)
            except Exception as error:
                unfinished[this] = (what, error)
                raise
            del unfinished[this]
            return applied

        return self._buffer.expect_await("apply", call())

    def create(
        self, obj: Any, *, owned: bool = True, subresource: str | None = None
    ) -> Awaited[Object]:
        """Create a child, or ask a question such as a SubjectAccessReview.

        With `subresource`, `obj` is the request, such as an Eviction, named after its object.
        """
        call = self._backend.create(_manifest(obj), owned, subresource)
        return self._buffer.expect_await("create", call)

    def patch(
        self,
        kind: KindLike,
        name: str,
        patch: Any,
        namespace: str | None = None,
        *,
        subresource: str | None = None,
    ) -> Awaited[Object]:
        """Send a dict as a merge patch, or a list as a JSON patch."""
        body = to_wire(patch)
        if not all(isinstance(one, dict) for one in (body if isinstance(body, list) else [body])):
            raise TypeError("a patch is a dict, or a list of JSON patch steps that are each a dict")
        call = self._backend.patch(kind, name, body, namespace, subresource)
        return self._buffer.expect_await("patch", call)

    def delete(self, kind: KindLike, name: str, namespace: str | None = None) -> Awaited[bool]:
        """Delete an object, and say whether it was there."""
        return self._buffer.expect_await("delete", self._backend.delete(kind, name, namespace))

    def flush_status(self) -> Awaited[None]:
        """Write the status now, to show a long run's progress."""
        return self._buffer.expect_await("flush_status", self._buffer.flush_status(self._backend))

    def enqueue(self, name: str, namespace: str | None = None) -> Awaited[bool]:
        """Have this controller run one of its objects, and say whether that was accepted."""
        return self._buffer.expect_await("enqueue", self._backend.enqueue(name, namespace))

    def results(self, refs: Any) -> Awaited[Any]:
        """Track ObjectRefs, and give their results in order. The first failure is raised."""
        tracker = self._tracker
        references, one = tracker.references(refs), tracker.is_one(refs)

        async def call() -> Any:
            return in_order([arrival async for arrival in tracker.arrivals(references)], one)

        return self._buffer.expect_await("results", call())

    def as_completed(self, refs: Any) -> AsyncIterator[Any]:
        """Track ObjectRefs, and give each result as it comes. Use `async for`."""
        arrivals = self._tracker.arrivals(self._tracker.references(refs))
        return (result async for _, result in arrivals)


def _manifest(obj: Any) -> Object:
    manifest = to_wire(obj)
    if not isinstance(manifest, dict):
        advice = "; send each of its items by itself" if isinstance(manifest, list) else ""
        raise TypeError(f"a manifest is a dict or a model, not {type(obj).__name__}{advice}")
    if missing := [name for name in ("apiVersion", "kind") if not manifest.get(name)]:
        raise ValueError(f"the manifest has no {' and no '.join(missing)}")
    manifest["metadata"] = manifest.get("metadata") or {}
    if not isinstance(manifest["metadata"], dict):
        raise TypeError("a manifest's metadata is a dict, such as {'name': 'web'}")
    kind = str(manifest["kind"])
    named = manifest["metadata"].keys() & {"name", "generateName"}
    if kind.endswith("List") and "items" in manifest and (kind == "List" or not named):
        raise ConfigError(
            f"a {kind} is several objects; send each by itself, "
            "as in `for item in manifest['items']: await ctx.apply(item)`"
        )
    return manifest


def _check_apply(manifest: Object, owned: bool, field_manager: object, adopt: bool) -> None:
    if not manifest["metadata"].get("name"):
        raise ConfigError(f"the {manifest['kind']} has no metadata.name, which apply needs")
    if adopt and not owned:
        raise ConfigError("adopt=True makes it a child, and owned=False does not; keep one")
    if field_manager is not None and not _is_manager(field_manager):
        raise ConfigError(
            f"field_manager is {field_manager!r:.200}; "
            f"give printable text of 1 to {_LONGEST_MANAGER} bytes"
        )


def _is_manager(name: object) -> bool:
    return (
        isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _LONGEST_MANAGER
    )


def _reason_for(type: str) -> str:
    """`Ready` gives `Ready`, and `example.com/backed-up` gives `BackedUp`."""
    if _REASON.fullmatch(type):
        return type
    words = re.findall(r"[A-Za-z0-9]+", type.rpartition("/")[2])
    reason = "".join(word[0].upper() + word[1:] for word in words)
    return (reason if reason[:1].isalpha() else f"Is{reason}")[:1024]


def _fitting(message: object) -> str:
    data = ("" if message is None else str(message)).encode(errors="backslashreplace")
    if len(data) > _LONGEST_CONDITION_MESSAGE:
        data = data[: _LONGEST_CONDITION_MESSAGE - 3] + b"..."
    return data.decode(errors="ignore")


A = TypeVar("A")


class _Blocking(Generic[A]):
    _awaited: A
    _loop: asyncio.AbstractEventLoop


def _blocking(
    method: Callable[Concatenate[A, P], Awaited[R]],
) -> Callable[Concatenate[_Blocking[A], P], R]:
    @functools.wraps(method)
    def call(self: _Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> R:
        awaited = method(self._awaited, *args, **kwargs)
        return asyncio.run_coroutine_threadsafe(awaited, self._loop).result()

    return call


class BlockingCache(_Blocking[Cache]):
    def __init__(self, cache: Cache, loop: asyncio.AbstractEventLoop) -> None:
        self._awaited, self._loop = cache, loop

    get = _blocking(Cache.get)
    list = _blocking(Cache.list)


class BlockingContext(_Facts, _Blocking[Context]):
    """A plain `def` handler's context: the methods of `Context`, with nothing to await."""

    def __init__(self, context: Context, loop: asyncio.AbstractEventLoop) -> None:
        vars(self).update(vars(context))
        self._awaited, self._loop = context, loop
        self.cache = BlockingCache(context.cache, loop)

    get = _blocking(Context.get)
    list = _blocking(Context.list)
    apply = _blocking(Context.apply)
    create = _blocking(Context.create)
    patch = _blocking(Context.patch)
    delete = _blocking(Context.delete)
    flush_status = _blocking(Context.flush_status)
    enqueue = _blocking(Context.enqueue)

    def results(self, refs: Any) -> Any:
        """Track ObjectRefs, and give their results in order. The first failure is raised."""
        arrivals = self._tracker.blocking_arrivals(self._tracker.references(refs))
        return in_order(arrivals, self._tracker.is_one(refs))

    def as_completed(self, refs: Any) -> Iterator[Any]:
        """Track ObjectRefs, and give each result as it comes."""
        arrivals = self._tracker.blocking_arrivals(self._tracker.references(refs))
        return (result for _, result in arrivals)
