"""A certificate authority, and the certificates that it issues."""

import contextlib
import ipaddress
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, repr=False)
class KeyPair:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def authority(cls, name: str, now: datetime, lifetime: timedelta) -> "KeyPair":
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        extensions = [x509.BasicConstraints(ca=True, path_length=0), usage]
        return _sign(None, distinguished(name), extensions, now, now + lifetime)

    @classmethod
    def parse(cls, certificate: bytes, key: bytes) -> Self:
        """Raises `ValueError` unless they are a pair."""
        try:
            private = serialization.load_pem_private_key(key, None)
        except TypeError:
            raise ValueError("the key is encrypted") from None
        public = x509.load_pem_x509_certificate(certificate)
        if not isinstance(private, ec.EllipticCurvePrivateKey):
            raise ValueError("the key is not an elliptic-curve key")
        if public.public_key() != private.public_key():
            raise ValueError("the key does not match the certificate")
        return cls(public, private)

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    @property
    def key_pem(self) -> bytes:
        form = serialization.PrivateFormat.TraditionalOpenSSL
        return self.key.private_bytes(_PEM, form, serialization.NoEncryption())

    def is_due(self, now: datetime) -> bool:
        """Whether less than a third of its life is left."""
        end = self.certificate.not_valid_after_utc
        return now > end - (end - self.certificate.not_valid_before_utc - _CLOCK_SKEW) / 3

    def server(self, hosts: Iterable[str], now: datetime, lifetime: timedelta) -> "KeyPair":
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        names = x509.SubjectAlternativeName(map(_alternative_name, sorted(hosts)))
        end = min(now + lifetime, self.certificate.not_valid_after_utc)
        return _sign(self, distinguished("server"), [usage, names], now, end)

    def client(self, subject: x509.Name, now: datetime, lifetime: timedelta) -> "KeyPair":
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        return _sign(self, subject, [usage], now, now + lifetime)


def distinguished(common: str, groups: Iterable[str] = ()) -> x509.Name:
    organizations = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in groups]
    return x509.Name([*organizations, x509.NameAttribute(NameOID.COMMON_NAME, common)])


def certificates_in(bundle: bytes) -> list[bytes]:
    """Each in one spelling, so that they can be compared. What is not PEM holds none."""
    try:
        return [one.public_bytes(_PEM) for one in x509.load_pem_x509_certificates(bundle)]
    except ValueError:
        return []


def expiry_of(chain: bytes) -> datetime:
    """That of the first certificate."""
    return x509.load_pem_x509_certificate(chain).not_valid_after_utc


def leads_to(chain: Sequence[bytes], authorities: Sequence[bytes]) -> bool:
    """Whether a certificate of the chain is one of the authorities, or was issued by one."""
    load = x509.load_pem_x509_certificate
    for link, authority in itertools.product(chain, authorities):
        with contextlib.suppress(ValueError, TypeError, InvalidSignature):
            if link != authority:
                load(link).verify_directly_issued_by(load(authority))
            return True
    return False


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _sign(
    issuer: KeyPair | None,
    subject: x509.Name,
    extensions: Iterable[x509.ExtensionType],
    now: datetime,
    end: datetime,
) -> KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    signer = issuer.key if issuer else key
    builder = x509.CertificateBuilder(
        issuer_name=issuer.certificate.subject if issuer else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=end,
    )
    # From 3.13 on, Python verifies strictly and needs both identifiers.
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    for extension in (*extensions, *identifiers):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return KeyPair(builder.sign(signer, hashes.SHA256()), key)
