"""Finds what Python's and pydantic's regular expressions allow, and the API server's do not."""

import re

_TOKEN = re.compile(
    r"""(?P<escape>\\[pPx]\{[^}]*\}|\\[0-7]{3}|\\.)
    |(?P<set>\[\^?\]?(?:\\.|\[:\w+:\]|[^\]])*\])
    |(?P<open>\(\?P?<\w+>|\(\?[imsU]*(?:-[imsU]+)?:|\((?!\?))
    |(?P<flags>\(\?[imsU]*(?:-[imsU]+)?\))
    |(?P<extension>\(\?..?)
    |(?P<repeat>(?:[*+?]|\{(?P<low>\d+)(?:,(?P<high>\d*))?\})\??)
    |(?P<close>\))
    |.""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\[pPx]\{[^}]*\}|\\[0-7]{3}|\\.", re.DOTALL)
# A Unicode class is a category such as Lu, or a script such as Greek.
_KNOWN = re.compile(
    r"\\(?:[pP]\{\^?[A-Z][A-Za-z_]*\}|x\{\w+\}|[0-7]{3}|[0adDfnpPrsStvwWx]|[ -/:-@[-`{-~])"
)
_PROPERTY = re.compile(r"\\[pP]\{\^?(?:Alphabetic|Emoji|Lowercase|Uppercase|White_Space|XID_\w+)\}")
_ANCHORS = (r"\A", r"\b", r"\B", r"\z")
_MOST_REPEATS = 1000


def pattern_fault(pattern: str) -> str | None:
    """What the server's patterns do not have, if this one uses it."""
    repeats, last, previous = [1], 1, ""
    for token in _TOKEN.finditer(pattern):
        text, kind = token[0], token.lastgroup
        if kind == "extension":
            looks = re.match(r"\(\?<?[=!]", text)
            return "look-around" if looks else f"group that starts with {text[:3]}"
        if kind in ("escape", "set") and text not in _ANCHORS:
            for escape in _ESCAPE.findall(text):
                if not _KNOWN.fullmatch(escape) or _PROPERTY.fullmatch(escape):
                    return "back-references" if escape[1].isdigit() else escape
        if kind == "repeat":
            if previous == "repeat":
                return "possessive or doubled repeats"
            last *= max(1, int(token["high"] or token["low"] or 1))
            if last > _MOST_REPEATS:
                return f"more than {_MOST_REPEATS} repeats"
        elif kind == "close" and len(repeats) > 1:
            last = repeats.pop()
        else:
            last = 1
            repeats += [1] * (kind == "open")
        repeats[-1], previous = max(repeats[-1], last), kind or ""
    return None
