"""Asks the API server whether an operator could work there. It changes nothing."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from rayconcile.api.plan import Plan
from rayconcile.deploy.findings import ClusterFindings
from rayconcile.deploy.installed_crds import check_crds
from rayconcile.deploy.rbac import Identity, Need, needs
from rayconcile.deploy.webhooks import configurations, stale_parts, webhook_needs
from rayconcile.errors import ApiError, RayconcileError
from rayconcile.kube.built_in import is_built_in
from rayconcile.kube.client import Client
from rayconcile.kube.credentials import Credentials, Source
from rayconcile.kube.kinds import Endpoint, Kind
from rayconcile.leader.fence import POLICY_API, judges_shards, policy_name
from rayconcile.leader.fence_check import Fence, absent, without_shards
from rayconcile.webhook.installed import find_installed
from rayconcile.webhook.names import Names

_PATIENCE = 20


def check_cluster(plan: Plan, source: Source | None = None) -> ClusterFindings:
    """Blocks. Raises `RayconcileError` if there are no credentials, or no answer."""
    return asyncio.run(_check(plan, Credentials(source or Source.discover())))


def served_kinds(plan: Plan) -> dict[Kind, Endpoint]:
    """Blocks. What discovery says of those of the operator's kinds that are served."""

    async def ask(credentials: Credentials) -> dict[Kind, Endpoint]:
        async with connected(credentials) as client:
            return (await _discover(client, plan))[0]

    return asyncio.run(ask(Credentials(Source.discover())))


@contextlib.asynccontextmanager
async def connected(credentials: Credentials) -> AsyncIterator[Client]:
    client = Client(credentials)
    try:
        try:
            await client.request("GET", "/api", timeout=_PATIENCE)
        except ApiError as error:
            if error.status not in (401, 403):
                raise
            raise RayconcileError(
                f"the API server at {credentials.server} does not accept these credentials: {error}"
            ) from None
        yield client
    finally:
        await client.close()


async def _check(plan: Plan, credentials: Credentials) -> ClusterFindings:
    async with connected(credentials) as client:
        namespace = await _home(client, plan)
        served, errors = await _discover(client, plan)
        caller = await Fence.open(client)
        wanted = needs(plan, namespace, Identity(caller.user, caller.group), served)
        wanted += webhook_needs(plan, namespace, served)
        verdicts = await asyncio.gather(*(_is_allowed(client, need) for need in wanted))
        errors += [
            f"{caller.user} may not {need} ({need.why}); "
            "apply the RBAC that `rayconcile manifests` writes"
            for need, allowed in zip(wanted, verdicts, strict=True)
            if not allowed
        ]
        fenced = plan.controllers and plan.settings.fence == "server"
        if fenced and await _lacks_fence(client, plan.name, namespace):
            errors.append(str(absent(plan.name, namespace)))
        elif fenced and plan.settings.shards > 1:
            errors += await _shard_gaps(client, plan.name, namespace)
        if plan.settings.leader_election == "single" and await _is_absent(
            client, f"/api/v1/namespaces/{namespace}"
        ):
            errors.append(f"the namespace {namespace}, for the Lease, does not exist; create it")
        crds = await check_crds(client, plan, served)
        errors += [*crds.errors, *await _webhook_gaps(client, plan, namespace, served)]
    return ClusterFindings(errors, [*_without_status(plan, served), *crds.warnings], crds.unchecked)


async def _home(client: Client, plan: Plan) -> str:
    """Where it is installed. Helm or kustomize may have chosen, and the code does not know."""
    settings, usual = plan.settings, plan.lease_namespace(client.credentials.namespace)
    is_chosen = settings.lease_namespace or settings.named_namespaces
    if is_chosen or not (settings.fence == "server" or plan.has_webhooks):
        return usual
    homes = []
    with contextlib.suppress(ApiError):
        named = {"fieldSelector": f"metadata.name={plan.name}"}
        accounts = await client.read("/api/v1/serviceaccounts", named)
        homes = sorted(one["metadata"]["namespace"] for one in accounts["items"] or ())
    if homes[1:] and usual not in homes:
        raise RayconcileError(
            f"{plan.name} is installed in {' and '.join(homes)}; "
            "set RAYCONCILE_LEASE_NAMESPACE to the one to check"
        )
    return homes[0] if len(homes) == 1 else usual


async def _shard_gaps(client: Client, operator: str, namespace: str) -> list[str]:
    path = f"/apis/{POLICY_API}/validatingadmissionpolicies/{policy_name(operator, namespace)}"
    # The lack of permission to read it is reported already.
    with contextlib.suppress(ApiError):
        if not judges_shards(await client.request("GET", path, timeout=_PATIENCE)):
            return [str(without_shards(operator, namespace))]
    return []


async def _webhook_gaps(
    client: Client, plan: Plan, namespace: str, served: dict[Kind, Endpoint]
) -> list[str]:
    try:
        installed, gaps = await find_installed(client, plan, Names.of(plan, namespace))
    except ApiError as error:
        if error.status != 403:
            raise
        # The lack of that permission is reported already.
        return []
    held = {
        (one.obj["kind"], webhook["name"]): webhook
        for one in installed
        for webhook in one.obj.get("webhooks") or ()
    }
    for configuration in configurations(plan, namespace, served):
        for webhook in configuration["webhooks"]:
            found = held.pop((configuration["kind"], webhook["name"]), None)
            if found is not None and (stale := stale_parts(webhook, found)):
                gaps.append(
                    f"the installed webhook {webhook['name']} differs in {', '.join(stale)}; "
                    "apply what `rayconcile manifests` writes"
                )
    gaps += [
        f"the {kind} calls {name}, which the operator does not serve; remove it"
        for kind, name in held
    ]
    configs = (config for one in installed for config in one.client_configs.values())
    services = {
        "{namespace}/services/{name}".format_map(c["service"]) for c in configs if "service" in c
    }
    for service in sorted(services):
        if await _is_absent(client, f"/api/v1/namespaces/{service}"):
            name = service.replace("/services/", "/")
            gaps.append(f"the Service {name}, for the webhooks, does not exist; apply it")
    return gaps


async def _discover(client: Client, plan: Plan) -> tuple[dict[Kind, Endpoint], list[str]]:
    served, errors = {}, []
    for kind in plan.named_kinds:
        try:
            served[kind] = await client.endpoint(kind)
        except ApiError as error:
            if error.status == 0:
                raise
            if error.status == 404 and kind in plan.optional_kinds:
                continue
            errors.append(error.message if error.status == 404 else f"cannot find {kind}: {error}")
    return served, errors


async def _is_allowed(client: Client, need: Need) -> bool:
    resource, _, subresource = need.resource.partition("/")
    attributes = {
        "verb": need.verb,
        "group": need.group,
        "resource": resource,
        "subresource": subresource,
        "namespace": need.namespace or "",
        "name": need.name or "",
    }
    review = await client.request(
        "POST",
        "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
        {"spec": {"resourceAttributes": attributes}},
        timeout=_PATIENCE,
    )
    return bool(review["status"]["allowed"])


async def _lacks_fence(client: Client, operator: str, namespace: str) -> bool:
    for plural in ("validatingadmissionpolicies", "validatingadmissionpolicybindings"):
        path = f"/apis/{POLICY_API}/{plural}/{policy_name(operator, namespace)}"
        if await _is_absent(client, path):
            return True
    return False


async def _is_absent(client: Client, path: str) -> bool:
    """What these credentials may not read is given the benefit of the doubt."""
    try:
        return await client.find(path) is None
    except ApiError as error:
        if error.status == 403:
            return False
        raise


def _without_status(plan: Plan, served: dict[Kind, Endpoint]) -> Iterator[str]:
    for kind in plan.kinds:
        if kind in served and not served[kind].has_status and not is_built_in(kind):
            yield (
                f"{kind} has no status subresource, so a status write needs patch on the whole "
                "object and raises its generation; add `subresources: {status: {}}` to its CRD"
            )
