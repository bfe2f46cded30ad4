"""Rewrites a kind's stored objects in its storage version, so that older versions can go."""

import asyncio
import base64
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import tenacity

from rayconcile.errors import ApiError, RayconcileError
from rayconcile.kube import codec
from rayconcile.kube.client import MERGE_PATCH, Client
from rayconcile.kube.kinds import Endpoint, Kind, Object
from rayconcile.watch.reflector import METADATA_LIST
from rayconcile.webhook.installed import find_crd

AT_ONCE = 8
MOST_FAILURES = 20
retried = tenacity.retry(
    retry=tenacity.retry_if_exception(
        lambda error: isinstance(error, ApiError) and error.status in (0, 401, 409, 429, 503, 504)
    ),
    wait=tenacity.wait_random_exponential(0.2, 5),
    stop=tenacity.stop_after_attempt(8),
    reraise=True,
)


class Migration:
    """Each step can be repeated, and `storedVersions` changes last, so it may stop at any point."""

    def __init__(self, client: Client, path: str, crd: Object) -> None:
        self._client, self._path = client, path
        self.name: str = crd["metadata"]["name"]
        self.storage = _storage(crd)
        self.older = [one for one in crd["status"]["storedVersions"] if one != self.storage]
        spec = crd["spec"]
        served = [version["name"] for version in spec["versions"] if version["served"]]
        deprecated = [version["name"] for version in spec["versions"] if version.get("deprecated")]
        lasting = {*served} - {*self.older, *deprecated} | {self.storage}
        self._lasting = {f"{spec['group']}/{version}" for version in lasting}
        version = self.storage if self.storage in served else served[0]
        self.kind = Kind(spec["group"], version, spec["names"]["kind"])
        self._endpoint = Endpoint(
            self.kind, spec["names"]["plural"], spec["scope"] == "Namespaced", True
        )

    @classmethod
    async def find(cls, client: Client, versions: Iterable[Kind]) -> "Migration | None":
        crd = await find_crd(client, versions)
        return None if crd is None else cls(client, crd.path, crd.obj)

    async def run(self, progress: Callable[[int, int], None]) -> None:
        """`progress` is given the objects done, and their total."""
        await self._storage_is_in_use()
        # All are listed first, since a list's pages expire while a long migration runs.
        places = [
            (meta.get("namespace"), meta["name"], codec.dumps(patch))
            async for page in self._client.pages(self._endpoint.path(), {}, METADATA_LIST)
            for meta in (item["metadata"] for item in page["items"] or ())
            if (patch := self._patch_for(meta)) or self.older
        ]
        pending, failures, done = iter(places), list[str](), 0

        async def work() -> None:
            nonlocal done
            for namespace, name, patch in pending:
                try:
                    await self._rewrite(self._endpoint.path(namespace, name), [codec.loads(patch)])
                except ApiError as error:
                    # A kind that is no longer served answers 404 too, but names no object.
                    if error.status != 404 or name not in error.message:
                        failures.append(f"{'/'.join(filter(None, (namespace, name)))}: {error}")
                        if len(failures) >= MOST_FAILURES:
                            return
                        continue
                done += 1
                progress(done, len(places))

        await asyncio.gather(*(work() for _ in range(AT_ONCE)))
        if failures:
            heading = (
                f"{len(places) - done} of {len(places)} {self.name} were not rewritten, so "
                "storedVersions is unchanged; mend these, and run it again:"
            )
            raise RayconcileError("\n  - ".join((heading, *failures)))
        if self.older:
            await self._trim()

    @retried
    async def _storage_is_in_use(self) -> None:
        """The server goes on writing the old version for a moment after a CRD changes."""
        kind = self.kind
        digest = hashlib.sha256(f"{kind.group}/{self.storage}/{kind.name}".encode()).digest()
        expected = base64.b64encode(digest[:8]).decode()
        for entry in (await self._client.read(kind.root))["resources"]:
            if (
                entry["name"] == self._endpoint.plural
                and entry.get("storageVersionHash", expected) != expected
            ):
                raise ApiError(409, "Conflict", f"the server does not store {self.storage} yet")

    @retried
    async def _rewrite(self, path: str, listed: list[Object]) -> None:
        """Even an empty patch makes the server store an object again, if its version is old.

        The first attempt takes the patch out of `listed`, and a later one reads the object.
        """
        patch = (
            listed.pop() if listed else self._patch_for((await self._client.read(path))["metadata"])
        )
        await self._patch(path, patch)

    def _patch_for(self, meta: Object) -> Object:
        """A server-side apply fails for good on managedFields that name a version that is gone."""
        entries, group = meta.get("managedFields") or (), self.kind.group
        if all(entry.get("apiVersion") in self._lasting for entry in entries):
            return {}
        stored = {"apiVersion": f"{group}/{self.storage}"}
        moved = (one if one.get("apiVersion") in self._lasting else one | stored for one in entries)
        fields = {"resourceVersion": meta["resourceVersion"], "managedFields": merged(moved)}
        return {"metadata": fields}

    @retried
    async def _trim(self) -> None:
        crd = await self._client.read(self._path)
        stored = set(crd["status"]["storedVersions"])
        if _storage(crd) != self.storage or not stored <= {self.storage, *self.older}:
            raise RayconcileError(f"the storage version of {self.name} has changed; run it again")
        metadata = {"resourceVersion": crd["metadata"]["resourceVersion"]}
        status = {"storedVersions": [self.storage]}
        await self._patch(f"{self._path}/status", {"metadata": metadata, "status": status})

    async def _patch(self, path: str, patch: Any) -> None:
        await self._client.request("PATCH", path, patch, content_type=MERGE_PATCH)


def merged(entries: Iterable[Object]) -> list[Object]:
    """As `managedFields`, with one entry for each manager."""
    found: dict[tuple[Any, ...], Object] = {}
    for entry in entries:
        key = tuple(map(entry.get, ("manager", "operation", "subresource", "apiVersion")))
        found[key] = _union(found.get(key, {}), entry)
    return [*found.values()]


def _storage(crd: Object) -> str:
    return next(str(version["name"]) for version in crd["spec"]["versions"] if version["storage"])


def _union(one: Any, other: Any) -> Any:
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return other
    return one | {key: _union(one.get(key), value) for key, value in other.items()}
