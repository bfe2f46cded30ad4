"""Says which fields of an object are bad without showing their values, which may be secret."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_core.core_schema import ErrorType

from rayconcile.kube.kinds import Object
from rayconcile.kube.secrets import is_ordinary, shared_length

_BUILT_IN = frozenset(get_args(ErrorType))
_TELLTALE_LENGTH = 8


def problems(error: ValidationError, obj: Object) -> list[str]:
    """One line for each bad field, such as `spec.ports[0].port: Field required`."""
    causes: dict[str, list[str]] = {}
    for detail in error.errors(include_url=False):
        causes.setdefault(_path(detail, obj), []).append(_cause(detail))
    return [f"{path}: {', or '.join(dict.fromkeys(found))}" for path, found in causes.items()]


def _path(detail: ErrorDetails, obj: Any) -> str:
    # A location also names the members of unions, which are no part of the object.
    path = ""
    for depth, step in enumerate(detail["loc"], start=1):
        if detail["type"] == "missing" and depth == len(detail["loc"]):
            path += f"[{step}]" if isinstance(step, int) else f".{step}"
        elif isinstance(obj, dict) and step in obj:
            path, obj = f"{path}.{step}", obj[step]
        elif isinstance(obj, list) and isinstance(step, int) and step < len(obj):
            path, obj = f"{path}[{step}]", obj[step]
    return path.removeprefix(".") or "the object"


def _cause(detail: ErrorDetails) -> str:
    kind, message, context = detail["type"], detail["msg"], detail.get("ctx", {})
    if kind == "union_tag_invalid":
        return f"{context['discriminator']} should be one of {context['expected_tags']}"
    if kind in ("value_error", "assertion_error") or kind not in _BUILT_IN:
        field = next((step for step in reversed(detail["loc"]) if isinstance(step, str)), "")
        return _redacted(message.removeprefix("Value error, "), detail["input"], field)
    # A parser's own complaint quotes the part of the input that it stopped at.
    for key in ("error", "encoding_error"):
        if key in context:
            message = message.replace(str(context[key]), "").rstrip(",: ")
    return message


def _redacted(message: str, value: object, field: str) -> str:
    """The words of an author's validator, less any value that they quote and that may be secret."""
    found = {pair for pair in _texts(value, field) if pair[1] and not is_ordinary(*pair)}
    longest_first = sorted(found, key=lambda pair: -len(pair[1]))
    for _, text in longest_first:
        if text.lower() in message.lower():
            message = re.sub(rf"(?i)(?<!\w){re.escape(text)}(?!\w)", "...", message)
    if any(_quotes_beginning(message.lower(), key, text.lower()) for key, text in longest_first):
        return "Refused by a validator of the model"
    return message


def _quotes_beginning(message: str, key: str, text: str) -> bool:
    if len(text) < _TELLTALE_LENGTH or text[:_TELLTALE_LENGTH] not in message:
        return False
    starts = (match.start() for match in re.finditer(re.escape(text[:_TELLTALE_LENGTH]), message))
    quoted = (text[: shared_length(message[start:], text)] for start in starts)
    return any(not is_ordinary(key, beginning.rstrip("-_. ")) for beginning in quoted)


def _texts(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Each value, with the names of the fields that lead to it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}")
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, str):
        yield from ((key, text) for text in (value, value.strip(), repr(value)[1:-1]))
    elif hasattr(value, "__dict__"):
        yield from _texts({name: item for name, item in vars(value).items() if name[0] != "_"}, key)
    elif value is not None:
        yield key, str(value)
