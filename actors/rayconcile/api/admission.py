"""What a validator or mutator is given beside its object, and how it refuses."""

import logging
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

from rayconcile.errors import RayconcileError
from rayconcile.model.resource import KindLike

T = TypeVar("T")
Operation: TypeAlias = Literal["CREATE", "UPDATE", "DELETE"]


class Denied(RayconcileError):
    """Raise it in a validator or mutator to refuse the request. Its sender sees the message."""


@dataclass(frozen=True)
class UserInfo:
    """Who sent a request."""

    username: str = ""
    uid: str = ""
    groups: tuple[str, ...] = ()
    extra: Mapping[str, list[str]] = field(default_factory=dict)


class Reader(Protocol):
    """Reads objects: from a cluster in a replica, from a list in a test."""

    async def get(self, kind: KindLike, name: str, namespace: str | None) -> Any: ...
    async def list(
        self,
        kind: KindLike,
        namespace: str | None,
        label_selector: str | None,
        field_selector: str | None,
    ) -> Any: ...


@dataclass(frozen=True, repr=False)
class Admission(Generic[T]):
    """One request. An `async def` awaits `get` and `list`; a plain `def` gets their results."""

    operation: Operation
    old: T | None
    """The stored object, in an update or a delete."""
    user: UserInfo
    dry_run: bool
    log: "logging.LoggerAdapter[logging.Logger]"
    state: Any
    """What the operator's lifespan yielded in this process."""
    _namespace: str | None
    _warnings: list[str]
    _reader: Reader
    _run: Callable[[Coroutine[Any, Any, Any]], Any]

    def warn(self, text: str) -> None:
        """Show a warning to the sender, whether or not the request is allowed."""
        # The server drops a warning that holds a control character.
        self._warnings.append("".join(c if c.isprintable() else " " for c in str(text)))

    def get(self, kind: KindLike, name: str, namespace: str | None = None) -> Any:
        """Read an object from the API server, or `None` if it is absent."""
        return self._run(self._reader.get(kind, name, namespace or self._namespace))

    def list(
        self,
        kind: KindLike,
        namespace: str | None = None,
        *,
        label_selector: str | None = None,
        field_selector: str | None = None,
    ) -> Any:
        """`namespace` is the object's own unless given, and `"*"` is all of them."""
        where = None if namespace == "*" else namespace or self._namespace
        return self._run(self._reader.list(kind, where, label_selector, field_selector))
