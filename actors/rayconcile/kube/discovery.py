"""Finds out how each kind is served, and notices when that is no longer true."""

import asyncio
import difflib
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from rayconcile.errors import ApiError
from rayconcile.kube import requests
from rayconcile.kube.kinds import Endpoint, Kind, Object

STALE = 421
"""The status of a request sent by outdated discovery. A 404 would pass for an absent object."""
_TTL = 60.0
_RESOURCE = re.compile(r"(/apis/[^/]+/[^/]+)(?:/namespaces/[^/]+)?(/[^/]+)")
_NO_SUCH_RESOURCE = "the server could not find the requested resource"

_Find: TypeAlias = Callable[[str], Awaitable[Object | None]]


class Discovery:
    """A CRD may be made again with another plural or scope, or may stop serving a version."""

    def __init__(self) -> None:
        self._endpoints: dict[Kind, tuple[float, Endpoint]] = {}
        self._asking: defaultdict[Kind, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._given: dict[str, Endpoint] = {}
        """By path. Those that are outdated stay, since a run may still hold one."""

    async def endpoint(self, kind: Kind, find: _Find, fresh: bool) -> Endpoint:
        until, known = self._endpoints.get(kind, (0.0, None))
        if known is not None and not fresh and time.monotonic() < until:
            return known
        if known is not None:
            # Concurrent callers keep the old answer while this one asks.
            self._endpoints[kind] = (time.monotonic() + _TTL, known)
            return await self._ask(kind, find)
        # A batch of runs in a new process asks once between them.
        async with self._asking[kind]:
            if kind in self._endpoints:
                return self._endpoints[kind][1]
            return await self._ask(kind, find)

    def check_refusal(self, path: str, error: ApiError) -> None:
        """Raises `STALE` for a 404 that is about the resource, and not about one object."""
        about_an_object = error.reason == "NotFound" and error.message != _NO_SUCH_RESOURCE
        if error.status == 404 and not about_an_object and (endpoint := self._behind(path)):
            raise self._outdated(endpoint) from None

    def check_list(self, path: str, page: Object) -> None:
        """The path of a cluster-scoped kind still works once it is namespaced, but lists all."""
        if (items := page.get("items")) and items[0].get("metadata", {}).get("namespace"):
            endpoint = self._behind(path)
            if endpoint is not None and not endpoint.namespaced:
                raise self._outdated(endpoint)

    def _behind(self, path: str) -> Endpoint | None:
        match = _RESOURCE.match(path)
        return match and self._given.get(match[1] + match[2])

    def _outdated(self, endpoint: Endpoint) -> ApiError:
        self._endpoints.pop(endpoint.kind, None)
        message = (
            f"the API server no longer serves {endpoint.kind} as {endpoint.plural} in the way that "
            "it did; its CRD was changed or removed, so the next attempt looks the kind up again"
        )
        return ApiError(STALE, "StaleDiscovery", message)

    async def _ask(self, kind: Kind, find: _Find) -> Endpoint:
        served = (await find(kind.root) or {}).get("resources") or []
        kinds = {entry["kind"]: entry for entry in served if "/" not in entry["name"]}
        if kind.name not in kinds:
            self._endpoints.pop(kind, None)
            nearest = difflib.get_close_matches(kind.name, kinds, 1)
            # A custom kind's group always has a dot.
            doubt = "is its CRD installed?" if "." in kind.group else "check its apiVersion"
            hint = f"did you mean {nearest[0]}?" if nearest else doubt
            raise ApiError(404, "NotFound", f"the API server does not serve {kind}; {hint}")
        found = kinds[kind.name]
        plural, names = found["name"], (entry["name"].partition("/") for entry in served)
        parts = frozenset(part for whole, _, part in names if part and whole == plural)
        stored = found.get("verbs") != ["create"]
        endpoint = Endpoint(kind, plural, found["namespaced"], "status" in parts, parts, stored)
        self._endpoints[kind] = (time.monotonic() + _TTL, endpoint)
        self._given[endpoint.path()] = endpoint
        requests.kinds[kind.group, plural] = kind.name
        return endpoint


async def is_served_in_any_version(kind: Kind, find: _Find) -> bool:
    group = await find(f"/apis/{kind.group}") if kind.group else None
    for version in (group or {}).get("versions", ()):
        served = await find(f"/apis/{version['groupVersion']}") or {}
        if any(entry["kind"] == kind.name for entry in served.get("resources") or ()):
            return True
    return False
