"""What `Admission.get` and `Admission.list` do against a real cluster."""

from typing import Any

from rayconcile.errors import ConfigError
from rayconcile.kube.client import Client
from rayconcile.kube.kinds import Object
from rayconcile.model.resource import KindLike, kind_of, read_as
from rayconcile.observe.logs import subject
from rayconcile.watch.feed import Query


class LiveReader:
    def __init__(self, client: Client) -> None:
        self._client = client

    async def get(self, kind: KindLike, name: str, namespace: str | None) -> Any:
        endpoint = await self._client.endpoint(kind_of(kind))
        if endpoint.namespaced and namespace is None:
            raise ConfigError(f"a {endpoint.kind.name} has a namespace; say which to read from")
        found = await self._client.find(endpoint.path(namespace, name))
        return found and as_asked(kind, found)

    async def list(
        self,
        kind: KindLike,
        namespace: str | None,
        label_selector: str | None,
        field_selector: str | None,
    ) -> Any:
        query = Query(target := kind_of(kind), namespace, label_selector, field_selector)
        path = (await self._client.endpoint(target)).path(namespace)
        return [
            as_asked(kind, {"apiVersion": target.api_version, "kind": target.name} | item)
            async for page in self._client.pages(path, query.params)
            for item in page["items"] or ()
        ]


def as_asked(kind: KindLike, obj: Object) -> Any:
    """Leniently, so that one invalid object does not make a webhook refuse all the others."""
    if about := subject.get():
        about.note(obj)
    return read_as(kind, obj, lenient=True)
