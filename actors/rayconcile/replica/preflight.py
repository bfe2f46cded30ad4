"""What can be known to be wrong before Ray starts."""

from rayconcile.api.plan import Plan
from rayconcile.errors import ApiError, RayconcileError
from rayconcile.kube.client import Client
from rayconcile.kube.credentials import Credentials, Source
from rayconcile.leader.fence import POLICY_API, policy_name
from rayconcile.leader.fence_check import absent

_PATIENCE = 10


async def preflight(plan: Plan, credentials: Credentials) -> Source:
    """Returns the source with which other processes prove that they reach this cluster."""
    client = Client(credentials)
    try:
        await reach(client)
        if plan.controllers and plan.settings.fence == "server":
            await _find_fence(client, plan.name, plan.lease_namespace(credentials.namespace))
        return await client.pinned_source()
    finally:
        await client.close()


async def reach(client: Client) -> None:
    try:
        await client.request("GET", "/api", timeout=_PATIENCE)
    except ApiError as error:
        if error.status == 0:
            raise
        if error.status == 401 or "system:anonymous" in error.message:
            raise RayconcileError(
                f"the API server at {client.credentials.server} does not accept these credentials: "
                f"{error}"
            ) from None


async def _find_fence(client: Client, operator: str, namespace: str) -> None:
    """A quick answer for the usual mistake. The leader's dry run is the proof."""
    for plural in ("validatingadmissionpolicies", "validatingadmissionpolicybindings"):
        path = f"/apis/{POLICY_API}/{plural}/{policy_name(operator, namespace)}"
        try:
            await client.request("GET", path, timeout=_PATIENCE)
        except ApiError as error:
            if error.status == 404:
                raise absent(operator, namespace) from None
