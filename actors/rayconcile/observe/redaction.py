"""Makes text fit to show: with no Secret's value, no control character, and a bounded length."""

import base64
import bisect
import contextlib
import json
import re
import threading
from collections.abc import Container, Iterable, Iterator

from rayconcile.kube.secrets import is_ordinary, shared_length

HIDDEN = "[secret]"
_SHORTEST = 4
_BEGINNING = 16
"""Errors often quote only the start of a long value. This much of one is hidden too."""
_SHORT_WORD = 8
_ECHO = re.compile(
    # A patch that does not decode is quoted back merged with the whole stored object.
    r'(?<=Invalid value: )"(?:map\[|\{)(?:[^"\\]|\\.)*"'
    # An apply prints a value of the wrong type as Go does, with no sure sign of where it ends.
    r"|(?<=, got )&.*",
    re.DOTALL,
)
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line that cannot steer a terminal: each control character is spelt out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def without_echoes(refusal: str, values: Iterable[tuple[str, str]], names: Container[str]) -> str:
    """The server's refusal of a Secret, less the values that were sent, however short or ordinary.

    A value that is also one of `names` stays, since the log shows those anyway.
    """
    text, redactor = _ECHO.sub(HIDDEN, refusal), Redactor()
    forms: set[str] = set()
    for key, value in values:
        found = set(_forms("password", value))
        if not any(one in names for one in found):
            redactor.add(key, value)
            forms |= {*found, value.lower()}
    text = redactor.scrub(text, len(text))
    # The mark itself comes out as it is, whatever part of it is also a value.
    forms.add(HIDDEN)
    if quoted := sorted((one for one in forms if one.strip() and one in text), key=len)[::-1]:
        text = re.sub(rf"(?<!\w)(?:{'|'.join(map(re.escape, quoted))})(?!\w)", HIDDEN, text)
    return text


class Redactor:
    """Hides the values that it was told of. A line costs the same however many there are."""

    def __init__(self) -> None:
        # Indexed at the first line, which most runs never log. A handler's thread may log it.
        self._pending: list[tuple[str, str]] = []
        self._lock = threading.Lock()
        self._heads: set[str] = set()
        self._short: set[str] = set()
        self._long: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._pending or self._heads)

    def add(self, key: str, value: str) -> None:
        """`value` is plain or in base64."""
        self._pending.append((key, value))

    def scrub(self, text: str, limit: int) -> str:
        """The first `limit` characters or so, and a note if there were more."""
        with self._lock:
            self._index()
            # With room to recognise a value that the limit cuts through.
            window = text[: limit + _BEGINNING]
            parts, kept, at, end = [], 0, 0, min(len(text), limit)
            while self._heads and at < end:
                if window[at : at + _SHORTEST] in self._heads and (size := self._match(window, at)):
                    parts += [window[kept:at], HIDDEN]
                    kept = at + size
                at = max(at + 1, kept)
        rest = len(text) - max(end, kept)
        return "".join(
            [*parts, window[kept:end], f"... [{rest:,} more characters]" if rest else ""]
        )

    def _index(self) -> None:
        before = len(self._long)
        while self._pending:
            for form in set(_forms(*self._pending.pop())):
                if len(form) >= _SHORTEST:
                    self._heads.add(form[:_SHORTEST])
                    (self._short.add if len(form) < _BEGINNING else self._long.append)(form)
        if len(self._long) != before:
            self._long.sort()

    def _match(self, text: str, at: int) -> int:
        """The length of the longest value, or beginning of one, that starts here."""
        rest = text[at:]
        place = bisect.bisect(self._long, rest)
        neighbours = self._long[max(0, place - 1) : place + 1]
        shared = max((shared_length(rest, one) for one in neighbours), default=0)
        if shared >= _BEGINNING:
            return shared
        for size in range(min(len(rest), _BEGINNING - 1), _SHORTEST - 1, -1):
            if rest[:size] in self._short:
                part_of_a_word = size < _SHORT_WORD and rest[: size + 1].isalpha()
                return 0 if part_of_a_word and len(rest) > size else size
        return 0


def _forms(key: str, value: str) -> Iterator[str]:
    """The ways in which a value is likely to be printed."""
    yield base64.b64encode(value.encode(errors="replace")).decode()
    texts = [value]
    with contextlib.suppress(ValueError):
        raw = base64.b64decode(value, validate=True)
        texts += [raw.decode(errors="replace").strip(), repr(raw.strip())[2:-1]]
    for text in texts:
        if not is_ordinary(key, text):
            yield from (text, repr(text)[1:-1], json.dumps(text)[1:-1])
