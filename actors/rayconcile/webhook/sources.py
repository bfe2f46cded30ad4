"""Where a replica's certificate comes from: a CA kept in a Secret, or mounted files."""

import base64
import logging
import secrets
from collections.abc import Set
from datetime import UTC, datetime
from pathlib import Path

from rayconcile.errors import ConfigError
from rayconcile.kube.client import APPLY_PATCH, MERGE_PATCH, Client
from rayconcile.kube.kinds import Object
from rayconcile.webhook.certificates import KeyPair, certificates_in, leads_to
from rayconcile.webhook.names import OPERATOR_LABEL, Names
from rayconcile.webhook.rotation import Identity, Schedule

_KEYS = ("ca.crt", "ca.key")

log = logging.getLogger("rayconcile")


class SelfIssued:
    def __init__(self, client: Client, names: Names, schedule: Schedule) -> None:
        self._client, self._names, self._schedule = client, names, schedule
        self._path = f"/api/v1/namespaces/{names.namespace}/secrets/{names.secret}"
        self._issued: dict[tuple[bytes, frozenset[str]], KeyPair] = {}

    async def offer(self, hosts: Set[str]) -> Identity:
        """Raises an `ApiError` 409 if another replica is first to write a CA."""
        authority, now = await self._authority(), datetime.now(UTC)
        wanted = (authority.certificate_pem, frozenset(hosts))
        if wanted not in self._issued or self._issued[wanted].is_due(now):
            self._issued = {wanted: authority.server(hosts, now, self._schedule.serving)}
        pair = self._issued[wanted]
        return Identity((authority.certificate_pem,), pair.certificate_pem, pair.key_pem)

    async def _authority(self) -> KeyPair:
        secret, now = await self._client.find(self._path) or await self._create(), datetime.now(UTC)
        if data := secret.get("data"):
            try:
                authority = KeyPair.parse(*(base64.b64decode(data.get(key, "")) for key in _KEYS))
            except ValueError:
                raise ConfigError(
                    f"the Secret {self._names.namespace}/{self._names.secret} holds no CA that "
                    "Rayconcile made; delete it, or use webhook_cert_dir for your own certificates"
                ) from None
            if not authority.is_due(now):
                return authority
        # Go tells the CAs of one bundle apart by their names.
        name = f"{self._names.operator}-ca-{secrets.token_hex(4)}"
        authority = KeyPair.authority(name, now, self._schedule.authority)
        pems = zip(_KEYS, (authority.certificate_pem, authority.key_pem), strict=True)
        patch = {
            "metadata": {"resourceVersion": secret["metadata"]["resourceVersion"]},
            "data": {key: base64.b64encode(pem).decode() for key, pem in pems},
        }
        await self._client.request("PATCH", self._path, patch, content_type=MERGE_PATCH)
        log.info("made a CA for the webhooks, in the Secret %s", self._names.secret)
        return authority

    async def _create(self) -> Object:
        """Empty, and by an apply: RBAC can limit that to one name, which it cannot for a POST."""
        metadata = {"name": self._names.secret, "labels": {OPERATOR_LABEL: self._names.operator}}
        return await self._client.request(
            "PATCH",
            self._path,
            {"apiVersion": "v1", "kind": "Secret", "metadata": metadata},
            params={"fieldManager": self._names.operator},
            content_type=APPLY_PATCH,
        )


class Mounted:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def offer(self, hosts: Set[str]) -> Identity:
        authority = self._folder / "ca.crt"
        try:
            identity = Identity(
                tuple(certificates_in(authority.read_bytes())) if authority.exists() else (),
                (self._folder / "tls.crt").read_bytes(),
                (self._folder / "tls.key").read_bytes(),
            )
        except OSError as error:
            raise ConfigError(
                f"cannot read {error.filename}: {error.strerror}; "
                "webhook_cert_dir must hold tls.crt and tls.key"
            ) from None
        # The files are read, and may be written, one at a time.
        chain = certificates_in(identity.chain)
        if chain and identity.authorities and not leads_to(chain, identity.authorities):
            raise ConfigError(
                f"no CA in {authority} issued tls.crt, so the API server would not trust it; "
                "put its CA there, and any intermediate certificates in tls.crt"
            )
        return identity
