"""Whether the CRDs in a cluster fit an operator's models."""

import contextlib
from collections.abc import Iterator, Mapping

from rayconcile.api.plan import Plan
from rayconcile.deploy.catalog import model_of
from rayconcile.deploy.crd import crds_of
from rayconcile.deploy.drift import drift_of
from rayconcile.errors import ApiError, ConfigError
from rayconcile.kube import codec
from rayconcile.kube.built_in import is_built_in
from rayconcile.kube.client import APPLY_PATCH, Client
from rayconcile.kube.kinds import Endpoint, Kind, Object
from rayconcile.model.resource import Resource
from rayconcile.model.rule import RULES
from rayconcile.webhook.names import CRDS


async def check_crds(
    client: Client, plan: Plan, served: Mapping[Kind, Endpoint]
) -> tuple[list[str], list[str]]:
    """Errors and warnings."""
    errors: list[str] = []
    warnings: list[str] = []
    for kind, endpoint in served.items():
        if is_built_in(kind) or (model := model_of(kind, plan)) is None:
            continue
        if (schema := await _schema(client, endpoint)) is None:
            warnings.append(f"the schema of {kind} cannot be read, so it was not compared")
            continue
        for is_error, line in _findings(model, schema):
            (errors if is_error else warnings).append(f"the installed CRD of {kind} {line}")
    # A model that no CRD can express has one that is written by hand.
    with contextlib.suppress(ConfigError):
        for crd in crds_of(plan):
            warnings += await _refusal(client, crd)
    return errors, warnings


def _findings(model: type[Resource], schema: Object) -> Iterator[tuple[bool, str]]:
    drift, remedy = drift_of(model, schema), "update the CRD, or the model"
    if lacking := ", ".join(dict.fromkeys(drift.lacking)):
        yield True, f"lacks {lacking}, which the server would drop; {remedy}"
    if differing := "; ".join(dict.fromkeys(drift.differing)):
        yield True, f"differs from {model.__name__}: {differing}; {remedy}"
    if respelt := ", ".join(dict.fromkeys(drift.respelt)):
        line = f"has {respelt} in snake_case, so a value that was not read from it is dropped"
        yield False, f"{line}; give the field that spelling as its alias"


async def _schema(client: Client, endpoint: Endpoint) -> Object | None:
    kind = endpoint.kind
    crd = await _if_readable(client, f"{CRDS}/{endpoint.plural}.{kind.group}")
    for version in crd["spec"]["versions"] if crd else ():
        if version["name"] == kind.version:
            return dict(version["schema"]["openAPIV3Schema"])
    # Every account may read this, but it shows a change a moment later.
    published = await _if_readable(client, f"/openapi/v3{kind.root}")
    wanted = {"group": kind.group, "version": kind.version, "kind": kind.name}
    for schema in published["components"]["schemas"].values() if published and crd is None else ():
        if wanted in schema.get("x-kubernetes-group-version-kind", ()):
            return dict(schema)
    return None


async def _if_readable(client: Client, path: str) -> Object | None:
    try:
        return await client.find(path)
    except ApiError as error:
        if error.status == 0:
            raise
        return None


async def _refusal(client: Client, crd: Object) -> list[str]:
    """Only the server can compile CEL, and knows which versions are stored."""
    name = crd["metadata"]["name"]
    stored = ((await _if_readable(client, f"{CRDS}/{name}")) or {}).get("status", {})
    versions = {version["name"] for version in crd["spec"]["versions"]}
    if dropped := sorted(set(stored.get("storedVersions") or ()) - versions):
        return [
            f"{name} may have objects stored in {', '.join(dropped)}, so the server would refuse "
            "the generated CRD; keep that version until `rayconcile migrate` has run"
        ]
    if RULES.encode() not in codec.dumps(crd):
        return []
    params = {"dryRun": "All", "force": "true", "fieldManager": "rayconcile"}
    try:
        await client.request(
            "PATCH", f"{CRDS}/{name}", crd, params=params, content_type=APPLY_PATCH
        )
    except ApiError as error:
        if error.status == 422:
            return [f"the server would refuse the generated CRD: {error.message}"]
    return []
