"""How to reach a cluster's server: whom to trust, what to present, and through which proxy."""

import hashlib
import ipaddress
import os
import re
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO
from urllib.parse import urlsplit

from rayconcile.errors import ConfigError
from rayconcile.kube.kubeconfig import Profile

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----(.*?)-----END CERTIFICATE-----", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Tls:
    """All that a TLS context is made from, so that an unchanged one can be kept."""

    authority: bytes = field(repr=False)
    insecure: bool
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)

    def context(self, profile: Profile) -> ssl.SSLContext:
        # Not `create_default_context`: from Python 3.13 it refuses the CAs of many clusters.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self.insecure and self.authority:
            raise profile.cluster.error(
                "sets both insecure-skip-tls-verify and a certificate-authority; keep one"
            )
        if self.insecure:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif self.authority:
            try:
                context.load_verify_locations(cadata=self.authority.decode("ascii", "ignore"))
            except (ssl.SSLError, ValueError):
                raise profile.cluster.error("certificate-authority is no PEM certificate") from None
        else:
            context.load_default_certs()
        if self.certificate:
            self._present(context, profile)
        return context

    def _present(self, context: ssl.SSLContext, profile: Profile) -> None:
        if not self.key:
            raise profile.user.error("has a client-certificate but no client-key")
        try:
            load_key_pair(context, self.certificate, self.key)
        except ssl.SSLError:
            raise profile.user.error(
                "the client certificate and key are not a matching, unencrypted PEM pair"
            ) from None


def load_key_pair(context: ssl.SSLContext, chain: bytes, key: bytes) -> None:
    # OpenSSL reads keys from files alone. This one is private, and gone at once.
    with _private_file() as (file, path):
        file.write(chain + b"\n" + key)
        file.flush()
        context.load_cert_chain(path, password="")


@contextmanager
def _private_file() -> Iterator[tuple[IO[bytes], str]]:
    """In memory on Linux, where a pod may have no folder to write to."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("key"), "wb") as file:
            yield file, f"/proc/self/fd/{file.fileno()}"
    else:
        with tempfile.NamedTemporaryFile() as named:
            yield named, named.name


def ca_fingerprint(profile: Profile) -> str | None:
    """A digest of the cluster's CA certificates that ignores their order and layout."""
    bodies = _CERTIFICATE.findall(profile.cluster.pem("certificate-authority"))
    packed = sorted({b"".join(body.split()) for body in bodies})
    return hashlib.sha256(b"\n".join(packed)).hexdigest() if packed else None


def is_loopback(server: str) -> bool:
    host = urlsplit(server).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def proxy_for(profile: Profile) -> str | None:
    """The cluster's `proxy-url`, or else the one that the environment sets for its server."""
    proxy, origin = profile.cluster.text("proxy-url"), f"{profile.cluster.where}: proxy-url"
    if not proxy:
        origin = "HTTPS_PROXY" if profile.server.startswith("https:") else "HTTP_PROXY"
        proxy = _variable(origin)
        exempt = (_exempts(rule, profile.server) for rule in _variable("NO_PROXY").split(","))
        if not proxy or is_loopback(profile.server) or any(exempt):
            return None
    if "://" not in proxy:
        return f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise ConfigError(f"{origin} must be an http:// or https:// proxy; SOCKS is not supported")
    return proxy


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _exempts(rule: str, server: str) -> bool:
    rule, url = rule.strip().lower(), urlsplit(server)
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule, strict=False)
    name = rule.removesuffix(f":{port}").strip("[]").removeprefix("*")
    if name.startswith("."):
        return host.endswith(name)
    return rule == "*" or (bool(name) and (host == name or host.endswith(f".{name}")))
