"""Keeps a replica's certificate fresh, and trusted by the API server."""

import asyncio
import functools
import logging
import ssl
import time
from pathlib import Path
from urllib.parse import urlsplit

from rayconcile.api.plan import Plan
from rayconcile.errors import ApiError, ConfigError, RayconcileError
from rayconcile.kube.client import Client
from rayconcile.kube.connection import load_key_pair
from rayconcile.webhook.certificates import expiry_of
from rayconcile.webhook.installed import find_installed
from rayconcile.webhook.metrics import Metrics
from rayconcile.webhook.names import Names
from rayconcile.webhook.rotation import Identity, Rotation, Schedule
from rayconcile.webhook.sources import Mounted, SelfIssued

_PERIOD_AT_START = 0.5

log = logging.getLogger("rayconcile")


class ServerTls:
    def __init__(self, plan: Plan, client: Client, schedule: Schedule, metrics: Metrics) -> None:
        self._plan, self._client, self._schedule, self._metrics = plan, client, schedule, metrics
        self._names = names = Names.of(plan, client.credentials.namespace)
        folder, url = plan.settings.webhook_cert_dir, plan.settings.webhook_url
        self._source = Mounted(Path(folder)) if folder else SelfIssued(client, names, schedule)
        self._host = urlsplit(url or "").hostname or f"{names.service}.{names.namespace}.svc"
        self._rotation = Rotation(schedule.overlap, time.monotonic)
        self._current: ssl.SSLContext | None = None
        self._expires_at = 0.0
        self._started = False
        self._faults: list[str] = []
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        """For the listener. Each new connection gets the newest certificate."""
        self.context.sni_callback = self._choose

    @property
    def problems(self) -> list[str]:
        """Once it serves, a replica stays ready: all of them would leave the Service at once."""
        if self._started and time.time() < self._expires_at:
            return []
        return self._faults or ["the webhooks are waiting for a certificate"]

    async def run(self) -> None:
        sound = False
        while True:
            known = self._faults
            try:
                self._faults = await self._refresh()
                # The second sound check in a row leaves the API server time to see the first one's.
                self._started |= sound and self._current is not None and not self._faults
                sound = not self._faults
            except RayconcileError as error:
                sound = False
                self._rotation.withdraw()
                # A conflict means that another replica was first, with the same intent.
                if not (isinstance(error, ApiError) and error.status == 409):
                    self._metrics.certificate_errors.inc()
                    self._faults = [f"cannot keep the webhooks' certificate current: {error}"]
            for fault in (fault for fault in self._faults if fault not in known):
                log.warning("%s", fault)
            period = self._schedule.period
            await asyncio.sleep(period if self._started else min(period, _PERIOD_AT_START))

    async def _refresh(self) -> list[str]:
        # The bundles are read before the CA, so an old CA is never written over a newer one.
        installed, gaps = await find_installed(self._client, self._plan, self._names)
        offered = await self._source.offer({self._host}.union(*(one.hosts for one in installed)))
        context = None if offered == self._rotation.serving else _context(offered)
        for one in installed:
            await one.publish(self._client, functools.partial(self._bundle, offered))
        if self._rotation.advance(offered):
            expiry = expiry_of(offered.chain)
            self._current, self._expires_at = context, expiry.timestamp()
            self._metrics.certificate_reads.inc()
            self._metrics.certificate_expiry.set(self._expires_at)
            log.info("the webhooks' certificate is good until %s", expiry.date())
        if self._current is not None and self._expires_at < time.time():
            gaps.append("the webhooks' certificate has expired; replace it")
        return gaps

    def _bundle(self, offered: Identity, present: list[bytes]) -> list[bytes]:
        expired = [one for one in present if expiry_of(one).timestamp() < time.time()]
        return self._rotation.bundle(present, offered, expired)

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> int | None:
        if self._current is None:
            return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE
        connection.context = self._current
        return None


def _context(identity: Identity) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        load_key_pair(context, identity.chain, identity.key)
    except ssl.SSLError:
        raise ConfigError("tls.crt and tls.key are not a matching, unencrypted PEM pair") from None
    return context
