"""The only way that a run writes: under its ticket."""

import re
from dataclasses import dataclass
from typing import Any

from rayconcile.errors import ApiError
from rayconcile.kube.client import JSON, Client
from rayconcile.kube.kinds import Object
from rayconcile.kube.secrets import values_in
from rayconcile.kube.transport import Params
from rayconcile.leader.fence import REFUSAL
from rayconcile.observe.redaction import without_echoes
from rayconcile.reconcile.ticket import Ticket
from rayconcile.watch.written import WriteLog

_SECRETS = re.compile(r"/api/v1/namespaces/[^/]+/secrets\b")


@dataclass(frozen=True)
class Writer:
    client: Client
    ticket: Ticket
    field_manager: str
    log: WriteLog

    async def write(
        self, method: str, path: str, body: Any, content_type: str = JSON, **params: str
    ) -> Object:
        sent: Params = (
            params if method == "DELETE" else {"fieldManager": self.field_manager, **params}
        )
        try:
            answer = await self.client.write(
                method, path, body, self.ticket.permit, params=sent, content_type=content_type
            )
        except ApiError as error:
            if REFUSAL in error.message:
                raise self.ticket.refuse("the API server knows a newer term") from None
            if _SECRETS.match(path):
                # In place: a new error would keep this one as its context.
                error.message = without_echoes(error.message, values_in(body), path.split("/"))
                error.args = (error.status, error.reason, error.message, error.retry_after)
            raise
        self.log.note(answer, deleting=method == "DELETE")
        return answer
