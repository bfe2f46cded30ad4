"""Points ownerReferences at the version of their owner that stays.

The garbage collector looks an owner up in the version that the reference names. Once that version
is gone, it cannot tell that the owner is, and so never deletes the child.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field

from rayconcile.deploy.migration import AT_ONCE, MOST_FAILURES, merged, retried
from rayconcile.errors import ApiError
from rayconcile.kube.client import MERGE_PATCH, Client
from rayconcile.kube.kinds import Endpoint, Kind, Object
from rayconcile.watch.reflector import METADATA_LIST

_MANAGER = "rayconcile-migrate"


@dataclass
class Outcome:
    moved: int = 0
    failures: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    """What could not be listed, and is not known to hold children."""


class OwnerReferences:
    """Anyone may make a child, of any kind, so every kind that the server has is searched."""

    def __init__(self, client: Client, owners: Iterable[Kind], children: Iterable[Kind]) -> None:
        """`owners` are in the versions that stay. The kinds in `children` must be listed."""
        self._client, self._outcome = client, Outcome()
        self._versions = {(kind.group, kind.name): kind.api_version for kind in owners}
        self._children = {(kind.group, kind.name) for kind in children}
        self._turns = asyncio.Semaphore(AT_ONCE)

    async def move(self) -> Outcome:
        groups = (await self._client.read("/apis"))["groups"]
        # The server gives a group's preferred version first.
        served = [(one["name"], each["version"]) for one in groups for each in one["versions"]]
        found: dict[tuple[str, str], Endpoint] = {}
        for group, version in (("", "v1"), *served):
            for endpoint in await self._endpoints(group, version):
                found.setdefault((group, endpoint.plural), endpoint)
        for endpoint in found.values():
            await asyncio.gather(*(self._move(*one) for one in await self._stale(endpoint)))
        return self._outcome

    async def _endpoints(self, group: str, version: str) -> list[Endpoint]:
        try:
            resources = (await self._client.read(Kind(group, version, "").root))["resources"]
        except ApiError as error:
            needed = any(group == one for one, _ in self._children)
            self._cannot_list(f"{group}/{version}".lstrip("/"), error, needed)
            return []
        return [
            Endpoint(Kind(group, version, one["kind"]), one["name"], one["namespaced"], False)
            for one in resources or ()
            if "/" not in one["name"] and {"list", "patch"} <= set(one.get("verbs") or ())
        ]

    async def _stale(self, endpoint: Endpoint) -> list[tuple[Endpoint, Object]]:
        kind = endpoint.kind
        try:
            return [
                (endpoint, meta)
                async for page in self._client.pages(endpoint.path(), {}, METADATA_LIST)
                for meta in (item["metadata"] for item in page["items"] or ())
                if self._moved(meta)
            ]
        except ApiError as error:
            self._cannot_list(_title(endpoint), error, (kind.group, kind.name) in self._children)
            return []

    def _cannot_list(self, title: str, error: ApiError, needed: bool) -> None:
        if error.status == 404:
            return
        if needed:
            self._outcome.failures.append(f"{title}: {error}")
        else:
            self._outcome.unseen.append(title)

    def _moved(self, meta: Object) -> dict[str, Object]:
        """The references that must change, by UID, as they must be."""
        return {
            one["uid"]: one | {"apiVersion": wanted}
            for one in meta.get("ownerReferences") or ()
            if (wanted := self._versions.get((one["apiVersion"].rpartition("/")[0], one["kind"])))
            and wanted != one["apiVersion"]
        }

    async def _move(self, endpoint: Endpoint, meta: Object) -> None:
        namespace, name = meta.get("namespace"), meta["name"]
        async with self._turns:
            if len(self._outcome.failures) >= MOST_FAILURES:
                return
            try:
                path = endpoint.path(namespace, name)
                if holders := await self._rewrite(path):
                    await self._hand_back(path, holders)
                self._outcome.moved += 1
            except ApiError as error:
                if error.status != 404:
                    place = "/".join(filter(None, (namespace, name)))
                    self._outcome.failures.append(f"{_title(endpoint)} {place}: {error}")

    @retried
    async def _rewrite(self, path: str) -> list[Object]:
        """Returns what field managers held of the references, which the patch takes from them."""
        meta = (await self._client.read(path))["metadata"]
        if not (moved := self._moved(meta)):
            return []
        references = [moved.get(one["uid"], one) for one in meta["ownerReferences"]]
        await self._patch(path, meta, ownerReferences=references)
        return [
            entry | {"fieldsV1": {"f:metadata": {"f:ownerReferences": held}}}
            for entry in meta.get("managedFields") or ()
            if (held := entry.get("fieldsV1", {}).get("f:metadata", {}).get("f:ownerReferences"))
        ]

    @retried
    async def _hand_back(self, path: str, holders: list[Object]) -> None:
        """Otherwise an apply that leaves the reference out would no longer remove it."""
        meta = (await self._client.read(path))["metadata"]
        entries = [one for one in meta.get("managedFields") or () if one.get("manager") != _MANAGER]
        await self._patch(path, meta, managedFields=merged([*entries, *holders]))

    async def _patch(self, path: str, meta: Object, **fields: list[Object]) -> None:
        patch = {"metadata": {"resourceVersion": meta["resourceVersion"], **fields}}
        params = {"fieldManager": _MANAGER}
        await self._client.request("PATCH", path, patch, params=params, content_type=MERGE_PATCH)


def _title(endpoint: Endpoint) -> str:
    return f"{endpoint.plural}.{endpoint.kind.group}".rstrip(".")
