"""Secrets: how the server stores one, and which values are worth hiding."""

import base64
import itertools
import re
from collections.abc import Iterator
from typing import Any

from rayconcile.errors import ConfigError
from rayconcile.kube.kinds import Object

_CREDENTIAL = re.compile(r"pass|pw|secret|token|key|credential|auth|pin\b|seed|salt|otp", re.I)
_WORD_OR_NUMBER = re.compile(r"[A-Za-z][a-z]*(?:[-_. ][a-z]+)*|-?[0-9]{1,5}(?:\.[0-9]{1,2})?")
_LONGEST_WORD = 15
_SECTIONS = ("data", "stringData")


def is_ordinary(key: str, value: str) -> bool:
    """Whether it is a word such as `admin` or a small number, and its key names no credential.

    Hiding such a value would also hide that word wherever an author happens to use it.
    """
    short = len(value) <= _LONGEST_WORD
    return short and bool(_WORD_OR_NUMBER.fullmatch(value)) and not names_a_credential(key)


def names_a_credential(key: str) -> bool:
    return _CREDENTIAL.search(key) is not None


def shared_length(one: str, other: str) -> int:
    """How many characters two texts have in common at their start."""
    return sum(itertools.takewhile(bool, map(str.__eq__, one, other)))


def values_in(body: Any) -> Iterator[tuple[str, str]]:
    """Each value of a Secret, or of a patch of one, as text and with the keys that lead to it.

    A value should be text, but one of any other type is as secret.
    """
    if isinstance(body, dict):
        pending = [("", body.get(section)) for section in _SECTIONS]
    else:
        pending = []
        for step in (step for step in body or () if isinstance(step, dict)):
            section, _, key = str(step.get("path")).removeprefix("/").partition("/")
            if section in _SECTIONS:
                pending.append((key, step.get("value")))
            elif not section and isinstance(step.get("value"), dict):
                yield from values_in(step["value"])
    seen: set[int] = set()
    while pending:
        key, value = pending.pop()
        if isinstance(value, bytes):
            yield key, value.decode(errors="replace")
        elif isinstance(value, str | int | float):
            yield key, str(value)
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, dict):
                pending += [(f"{key}/{name}", inner) for name, inner in value.items()]
            elif isinstance(value, list | tuple):
                pending += [(key, inner) for inner in value]


def as_stored(obj: Object) -> Object:
    """With a Secret's `stringData` moved into `data`.

    The server does that only after it has noted who owns which field, so a key that was applied
    as `stringData` could never be dropped.
    """
    if (obj.get("apiVersion"), obj.get("kind")) != ("v1", "Secret") or "stringData" not in obj:
        return obj
    stored = dict(obj)
    texts = stored.pop("stringData") or {}
    if not isinstance(texts, dict):
        raise ConfigError("a Secret's stringData is a dict of keys to text")
    for key, text in texts.items():
        try:
            encoded = base64.b64encode(b"" if text is None else text.encode()).decode()
        except (AttributeError, UnicodeEncodeError):
            raise ConfigError(
                f"stringData[{key!r}] of the Secret is not Unicode text; "
                "pass it through str(), or put it in data as base64"
            ) from None
        stored["data"] = {**(stored.get("data") or {}), key: encoded}
    return stored
