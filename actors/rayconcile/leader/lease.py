"""The requests that are made of a Lease, the operator's or a member's."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from rayconcile.errors import ApiError, RayconcileError
from rayconcile.kube.client import JSON_PATCH, MERGE_PATCH, Client
from rayconcile.kube.kinds import Object
from rayconcile.leader.election import LEASES


@dataclass(frozen=True)
class Lease:
    client: Client
    namespace: str
    name: str
    timeout: float

    @property
    def path(self) -> str:
        return LEASES.path(self.namespace, self.name)

    async def read(self) -> Object | None:
        try:
            return await self.client.request("GET", self.path, timeout=self.timeout)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def create(self, metadata: Object, spec: Object) -> Object:
        body = {"metadata": {"name": self.name, **metadata}, "spec": spec}
        path = LEASES.path(self.namespace)
        return await self.client.request("POST", path, body, timeout=self.timeout)

    async def edit_if_at(self, version: str, metadata: Object, spec: Object) -> Object:
        body = {"metadata": {"resourceVersion": version} | metadata, "spec": spec}
        return await self.client.request(
            "PATCH", self.path, body, content_type=MERGE_PATCH, timeout=self.timeout
        )

    async def edit_if_held(
        self,
        holder: str,
        spec: Object,
        annotations: Mapping[str, str | None] | None = None,
        *,
        expected: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Object:
        """Guarded by the holder, not the version, so that a lost reply is harmless.

        `expected` are annotations that must be as given too. One that is set to `None` is removed.
        """
        steps = [_step("test", "/spec/holderIdentity", holder)]
        steps += (
            _step("test", _annotation_path(key), text) for key, text in (expected or {}).items()
        )
        steps += (_step("add", f"/spec/{name}", value) for name, value in spec.items())
        steps += (
            {"op": "remove", "path": _annotation_path(key)}
            if text is None
            else _step("add", _annotation_path(key), text)
            for key, text in (annotations or {}).items()
        )
        return await self.client.request(
            "PATCH", self.path, steps, content_type=JSON_PATCH, timeout=timeout or self.timeout
        )

    async def delete_if_at(self, version: str) -> None:
        options = {"preconditions": {"resourceVersion": version}}
        await self.client.request("DELETE", self.path, options, timeout=self.timeout)

    def explain(self, error: RayconcileError) -> str:
        """Why a request failed, with the remedy if the cause is the Lease's namespace."""
        if not isinstance(error, ApiError):
            return str(error)
        where = f"the namespace {self.namespace}"
        if error.status == 404 and error.message.startswith("namespaces "):
            cause = f"{where} does not exist;"
        elif error.status == 403 and "because it is being terminated" in error.message:
            cause = f"{where} is being deleted;"
        elif error.status == 403 and " cannot " in error.message:
            # The server checks permissions first, and a Role goes with its namespace.
            cause = f"{error}; if {where} was deleted,"
        else:
            return str(error)
        return f"{cause} create it and the operator's Role again, or set lease_namespace to another"


def guard_failed(error: RayconcileError) -> bool:
    """The Lease is gone, or is not as the request required."""
    return isinstance(error, ApiError) and error.status in (404, 409, 422)


def retry_after(error: RayconcileError) -> float:
    return error.retry_after if isinstance(error, ApiError) else 0


async def wait_for_news(news: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await news.wait()


def _step(operation: str, path: str, value: object) -> Object:
    return {"op": operation, "path": path, "value": value}


def _annotation_path(key: str) -> str:
    return f"/metadata/annotations/{key.replace('/', '~1')}"
