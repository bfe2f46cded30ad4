"""Counts the requests of this process to the API server, and lets tracing see each one."""

import bisect
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from rayconcile.kube.built_in import built_in_with_plural

BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_VERBS = {"POST": "create", "PUT": "update"}


class Target(NamedTuple):
    """What a path addresses. For discovery and the like, all of it is empty."""

    group: str = ""
    plural: str = ""
    subresource: str = ""
    named: bool = False

    @property
    def kind(self) -> str:
        return kinds.get(self[:2]) or built_in_with_plural(*self[:2]) or self.plural

    def verb(self, method: str) -> str:
        """As in RBAC."""
        lists = method == "GET" and self.plural and not self.named
        return "list" if lists else _VERBS.get(method) or method.lower()


class Span(Protocol):
    headers: Mapping[str, str]

    def end(self, code: int) -> None: ...


kinds: dict[tuple[str, str], str] = {}
"""By group and plural, as discovery has found them."""
counts: dict[tuple[str, int, tuple[str, str, str, bool]], list[float]] = {}
"""By method, code and target: a count for each bucket, one for the rest, and the total seconds."""
start_span: Callable[[str, str], Span | None] | None = None


def count(method: str, path: str, code: int, seconds: float) -> None:
    if (row := counts.get(key := (method, code, target_of(path)))) is None:
        row = counts.setdefault(key, [0.0] * (len(BUCKETS) + 2))
    row[bisect.bisect_left(BUCKETS, seconds)] += 1
    row[-1] += seconds


def target_of(path: str) -> tuple[str, str, str, bool]:
    """The fields of a `Target`. Every request pays for this, so it builds no more."""
    parts = path.split("/")
    group, rest = (parts[2], parts[4:]) if path.startswith("/apis/") else ("", parts[3:])
    if len(rest) > 2 and rest[0] == "namespaces" and rest[2] not in ("status", "finalize"):
        rest = rest[2:]
    if not rest:
        return "", "", "", False
    return group, rest[0], rest[2] if len(rest) > 2 else "", len(rest) > 1
