"""The objects in the cluster that send the API server to an operator's webhooks."""

import base64
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from urllib.parse import urlsplit

from rayconcile.api.plan import Plan
from rayconcile.api.versions import versioned_kinds
from rayconcile.errors import ApiError
from rayconcile.kube.client import JSON_PATCH, Client
from rayconcile.kube.kinds import Kind, Object
from rayconcile.webhook.certificates import certificates_in
from rayconcile.webhook.names import CONFIGURATION_KINDS, CRDS, Names, roles_of

_REMEDY = "apply what `rayconcile manifests` writes"
_CRD_CLAIM: tuple[str, Object] = (
    "rayconcile",
    {"f:spec": {"f:conversion": {"f:webhook": {"f:clientConfig": {"f:caBundle": {}}}}}},
)


@dataclass(frozen=True)
class Installed:
    """A webhook configuration, or a CRD with a conversion webhook."""

    path: str
    obj: Object

    @property
    def client_configs(self) -> dict[str, Object]:
        """By JSON pointer."""
        if webhook := self.obj.get("spec", {}).get("conversion", {}).get("webhook"):
            return {"/spec/conversion/webhook/clientConfig": webhook["clientConfig"]}
        webhooks = enumerate(self.obj.get("webhooks") or ())
        return {f"/webhooks/{index}/clientConfig": one["clientConfig"] for index, one in webhooks}

    @property
    def hosts(self) -> set[str]:
        """The names that the API server expects in a certificate."""
        return {
            "{name}.{namespace}.svc".format_map(config["service"])
            if "service" in config
            else urlsplit(config["url"]).hostname or ""
            for config in self.client_configs.values()
        }

    async def publish(self, client: Client, wanted: Callable[[list[bytes]], list[bytes]]) -> None:
        """Raises an `ApiError` 409 if the object has changed since it was read."""
        patch: list[Object] = []
        for pointer, config in self.client_configs.items():
            present = certificates_in(base64.b64decode(config.get("caBundle", "")))
            if set(bundle := wanted(present)) != set(present):
                value = base64.b64encode(b"".join(bundle)).decode()
                patch.append({"op": "add", "path": f"{pointer}/caBundle", "value": value})
        obj = await self._patch(client, self.obj, patch) if patch else self.obj
        # A field that we hold outlives the apply that drops a CRD's conversion, and the server
        # refuses what is left. One that nobody holds goes with its parent.
        entries = obj["metadata"].get("managedFields") or []
        others = [one for one in entries if (one.get("manager"), one.get("fieldsV1")) != _CRD_CLAIM]
        if others != entries:
            step = {"op": "add", "path": "/metadata/managedFields", "value": others}
            await self._patch(client, obj, [step])

    async def _patch(self, client: Client, obj: Object, steps: list[Object]) -> Object:
        version = obj["metadata"]["resourceVersion"]
        guard = {"op": "replace", "path": "/metadata/resourceVersion", "value": version}
        return await client.request("PATCH", self.path, [*steps, guard], content_type=JSON_PATCH)


async def find_installed(
    client: Client, plan: Plan, names: Names
) -> tuple[list[Installed], list[str]]:
    """What is there, and a line for each webhook that the API server would not call."""
    found, gaps = [], []
    for role in roles_of(plan):
        title = f"the {CONFIGURATION_KINDS[role]} {names.configuration}"
        if (obj := await client.find(path := names.configuration_path(role))) is None:
            gaps.append(f"{title} is not installed; {_REMEDY}")
            continue
        found.append(Installed(path, obj))
        listed = {webhook["name"] for webhook in obj.get("webhooks") or ()}
        gaps += [
            f"{title} lacks {spec.title}; {_REMEDY}"
            for spec in plan.admissions
            if spec.role == role and names.webhook(spec.slug) not in listed
        ]
    for versions in (one for one in versioned_kinds(plan) if one.converters):
        crd = await find_crd(client, versions.models)
        if crd is not None and crd.client_configs:
            found.append(crd)
        else:
            name = versions.storage.name
            gaps.append(f"no CRD of {name} with a conversion webhook is installed; {_REMEDY}")
    return found, gaps


async def find_crd(client: Client, versions: Iterable[Kind]) -> Installed | None:
    """The CRD that serves any of these versions of a kind."""
    for kind in versions:
        try:
            path = f"{CRDS}/{(await client.endpoint(kind)).plural}.{kind.group}"
            return Installed(path, await client.read(path))
        except ApiError as error:
            if error.status != 404:
                raise
    return None
