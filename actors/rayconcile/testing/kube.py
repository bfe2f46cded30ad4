"""A small blocking client, with which a test arranges objects and looks at the outcome.

It shares no transport with the operator's client, so it is an independent witness.
"""

import builtins
import copy
import os
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3

from rayconcile.errors import ApiError, ConfigError
from rayconcile.kube import codec
from rayconcile.kube.bodies import encode
from rayconcile.kube.kinds import Endpoint, Kind, Object
from rayconcile.model.resource import KindLike, kind_of, whole_wire
from rayconcile.testing.wait import wait_for

USER_AGENT = "kube-test-client"


class Kube:
    """Safe to share among threads. Objects are dicts, and a refusal is an `ApiError`."""

    def __init__(self, server: str, ca: Path, token: str, namespace: str = "default") -> None:
        self.namespace = namespace
        self._headers = {"Authorization": f"Bearer {token}", "User-Agent": USER_AGENT}
        self._endpoints: dict[Kind, Endpoint] = {}
        self._pool = urllib3.connection_from_url(
            server,
            ssl_context=ssl.create_default_context(cafile=ca),
            maxsize=32,
            retries=False,
            timeout=90,
        )

    def in_namespace(self, namespace: str) -> "Kube":
        """A view with another default namespace, on the same connections."""
        view = copy.copy(self)
        view.namespace = namespace
        return view

    def close(self) -> None:
        self._pool.close()

    def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Any:
        """Send any request. The answer is parsed if it is JSON, and is text otherwise."""
        if query := urlencode({k: v for k, v in (params or {}).items() if v is not None}):
            path += ("&" if "?" in path else "?") + query
        try:
            response = self._pool.urlopen(
                method,
                path,
                body=None if body is None else encode(body, content_type),
                headers={**self._headers, "Content-Type": content_type, **(headers or {})},
            )
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, "Unreachable", f"{method} {path} got no answer: {error}") from None
        answer: Any = response.data.decode(errors="replace")
        if "json" in response.headers.get("Content-Type", ""):
            answer = codec.loads(response.data)
        if response.status >= 400:
            status = answer if isinstance(answer, dict) else {"message": answer.strip()}
            reason = status.get("reason") or response.reason or ""
            raise ApiError(response.status, reason, status.get("message", ""))
        return answer

    def get(self, kind: KindLike, name: str, namespace: str | None = None) -> Object | None:
        found: Object | None = self._unless_absent("GET", self._path(kind, namespace, name))
        return found

    def list(
        self,
        kind: KindLike,
        namespace: str | None = None,
        *,
        label_selector: str | None = None,
        field_selector: str | None = None,
        all_namespaces: bool = False,
    ) -> builtins.list[Object]:
        endpoint = self.endpoint(kind)
        path = endpoint.path(None if all_namespaces else namespace or self.namespace)
        params = {"labelSelector": label_selector, "fieldSelector": field_selector}
        header = {"apiVersion": endpoint.kind.api_version, "kind": endpoint.kind.name}
        return [header | item for item in self.request("GET", path, params=params)["items"]]

    def create(self, obj: Any, namespace: str | None = None) -> Object:
        wire = _to_wire(obj)
        path = self._path(Kind.of(wire), _metadata(wire).get("namespace") or namespace)
        return self._once_served(self.request("POST", path, wire))

    def apply(self, source: Any, namespace: str | None = None) -> Any:
        """Force a server-side apply of an object, a list of objects or a YAML file.

        It returns the object, or a list for a list or a file, once any CRD among them is served.
        """
        if isinstance(source, str | os.PathLike):
            source = _read_yaml(Path(source))
        if isinstance(source, Sequence):
            return [self.apply(item, namespace) for item in source]
        wire = _to_wire(source)
        metadata = _metadata(wire)
        path = self._path(
            Kind.of(wire), metadata.get("namespace") or namespace, metadata.get("name", "")
        )
        applied = self.request(
            "PATCH",
            path,
            wire | {"metadata": {k: v for k, v in metadata.items() if k != "managedFields"}},
            params={"fieldManager": USER_AGENT, "force": "true"},
            content_type="application/apply-patch+yaml",
        )
        return self._once_served(applied)

    def patch(
        self,
        kind: KindLike,
        name: str,
        patch: Object | builtins.list[Object],
        namespace: str | None = None,
        *,
        subresource: str | None = None,
    ) -> Object:
        """A dict is a merge patch, and a list is a JSON patch."""
        path = self._path(kind, namespace, name) + (f"/{subresource}" if subresource else "")
        style = "merge" if isinstance(patch, dict) else "json"
        patched: Object = self.request(
            "PATCH", path, patch, content_type=f"application/{style}-patch+json"
        )
        return patched

    def delete(self, kind: KindLike, name: str, namespace: str | None = None) -> bool:
        """Ask for deletion, without waiting for finalizers. False if the object was absent."""
        options = {"propagationPolicy": "Background"}
        return self._unless_absent("DELETE", self._path(kind, namespace, name), options) is not None

    def events(self, obj: Any) -> builtins.list[Object]:
        """The Events about an object."""
        wire = _to_wire(obj)
        metadata = _metadata(wire)
        if "uid" in metadata:
            selector = f"involvedObject.uid={metadata['uid']}"
            return self.list("v1/Event", field_selector=selector, all_namespaces=True)
        selector = f"involvedObject.kind={wire['kind']},involvedObject.name={metadata['name']}"
        namespaced = self.endpoint(Kind.of(wire)).namespaced
        namespace = metadata.get("namespace") if namespaced else "default"
        return self.list("v1/Event", namespace, field_selector=selector)

    def endpoint(self, kind: KindLike) -> Endpoint:
        kind = kind_of(kind)
        if endpoint := self._endpoints.get(kind) or self._discover(kind):
            return endpoint
        raise ApiError(404, "NotFound", f"the API server does not serve {kind}; apply its CRD")

    def _discover(self, kind: Kind) -> Endpoint | None:
        resources = (self._unless_absent("GET", kind.root) or {}).get("resources", [])
        names = {resource["name"] for resource in resources}
        for resource in resources:
            plural = resource["name"]
            if resource["kind"] == kind.name and "/" not in plural:
                endpoint = Endpoint(
                    kind, plural, resource["namespaced"], f"{plural}/status" in names
                )
                self._endpoints[kind] = endpoint
                return endpoint
        return None

    def _path(self, kind: KindLike, namespace: str | None, name: str | None = None) -> str:
        return self.endpoint(kind).path(namespace or self.namespace, name)

    def _unless_absent(self, method: str, path: str, body: Object | None = None) -> Any:
        try:
            return self.request(method, path, body)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def _once_served(self, obj: Object) -> Object:
        if obj.get("kind") == "CustomResourceDefinition":
            spec = obj["spec"]
            for version in spec["versions"]:
                if version["served"]:
                    self._wait_served(Kind(spec["group"], version["name"], spec["names"]["kind"]))
        return obj

    def _wait_served(self, kind: Kind) -> None:
        def served() -> object:
            endpoint = self._discover(kind)
            return endpoint and self._unless_absent("GET", f"{endpoint.path()}?limit=1")

        wait_for(served, message=f"the API server to serve {kind}")


def _to_wire(obj: Any) -> Object:
    wire = obj if isinstance(obj, Mapping) else whole_wire(obj)
    if not isinstance(wire, Mapping) or not wire.get("apiVersion") or not wire.get("kind"):
        raise ConfigError(f"{obj!r:.100} is not a Kubernetes object; it needs apiVersion and kind")
    return dict(wire)


def _metadata(wire: Object) -> Object:
    return wire.get("metadata") or {}


def _read_yaml(path: Path) -> list[Object]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        return [document for document in YAML(typ="safe").load_all(path) if document]
    except (OSError, YAMLError) as error:
        raise ConfigError(f"cannot read manifests from {path}: {error}") from None
