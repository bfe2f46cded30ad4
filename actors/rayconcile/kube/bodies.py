"""Request bodies, spelt so that the API server reads back the very values that were given."""

import re
from decimal import Decimal
from typing import Any

import orjson

from rayconcile.errors import ConfigError
from rayconcile.kube import codec

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

_NOT_YAML_TEXT = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_ESCAPED_BY_GO = re.compile("[<>&\u2028\u2029]")
_STRING_OR_KEY = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(:?)')
_STRING_OR_INTEGER = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*)*")(:?)|(?<![\d.])(-?\d{19,})')
_MANY_DIGITS = re.compile(rb"[:,[]-?\d{19}")
_LONGEST_IMPLICIT_KEY = 1000


def encode(body: Any, content_type: str = JSON) -> bytes:
    """Raises `ConfigError` for a value that the server would change or cannot take."""
    if isinstance(body, bytes):
        return body
    try:
        data = codec.dumps(body)
    except orjson.JSONEncodeError as error:
        raise ConfigError(
            f"cannot send this to the API server: {error}; text must be valid Unicode, "
            "and an integer past 64 bits must go as text"
        ) from None
    if _MANY_DIGITS.search(data):
        _check_integers(data)
    if content_type == APPLY_PATCH:
        return _STRING_OR_KEY.sub(_explicit_key, for_line_readers(data.decode())).encode()
    if content_type == JSON_PATCH:
        # A `test` step compares text as it is spelt, and the server spells it as Go does.
        return _ESCAPED_BY_GO.sub(_escaped, data.decode()).encode()
    return data


def for_line_readers(json: str) -> str:
    """Escapes what JSON allows raw, and YAML or a terminal takes for a line break or a control."""
    return _NOT_YAML_TEXT.sub(_escaped, json)


def _escaped(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"


def _explicit_key(match: re.Match[str]) -> str:
    """YAML looks only 1,024 characters ahead for a key's colon, unless `?` announces the key."""
    return f"? {match[1]} : " if match[2] and len(match[1]) > _LONGEST_IMPLICIT_KEY else match[0]


def _check_integers(data: bytes) -> None:
    """The error names the key and not the number, which may be secret."""
    key = b""
    for text, colon, digits in _STRING_OR_INTEGER.findall(data):
        key, number = text if colon else key, int(digits or 0)
        if not -(2**63) <= number < 2**63 and Decimal(repr(float(number))) != number:
            raise ConfigError(
                f"the API server would round the number in {key.decode()}, which is past a signed "
                "64-bit integer; send it as text"
            )
