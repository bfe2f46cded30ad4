"""The base of declarations that read alike from code and from the config file."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from rayconcile.api.pickles import DefaultsOnLoad
from rayconcile.errors import ConfigError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., None])

_WANTED = {
    "string_type": "text",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
    "tuple_type": "a list",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "callable_type": "a function",
}


def _listed(value: object) -> object:
    if value is None:
        return ()
    return value if isinstance(value, list | tuple | set | frozenset) else (value,)


Several = Annotated[tuple[T, ...], BeforeValidator(_listed)]
"""A list, for which a lone value may stand."""


class Declared(DefaultsOnLoad):
    """Keys are camelCase in a file and snake_case in code. Each also accepts the other."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        alias_generator=lambda name: to_camel(name.rstrip("_")),
        validate_by_name=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )


def for_code(init: F) -> F:
    """Keeps pydantic from calling this `__init__` for a file's data, whose errors need paths."""
    init.__pydantic_base_init__ = True  # type: ignore[attr-defined]
    return init


@contextmanager
def short_errors(subject: str, *models: type[BaseModel]) -> Iterator[None]:
    """Turns pydantic's report into one line. `models` supply the names to suggest."""
    try:
        yield
    except ValidationError as error:
        known = [name for model in models for name in model.model_fields]
        found = (f"{dotted(item['loc'])} {complaint(item, known)}" for item in error.errors())
        raise ConfigError(f"{subject}: {'; '.join(text.strip() for text in found)}") from None


def complaint(detail: ErrorDetails, known: Iterable[str]) -> str:
    """What is wrong and what to do, worded to follow the name of the key."""
    kind, value = detail["type"], detail["input"]
    if kind in ("extra_forbidden", "invalid_key"):
        return f"is an unknown key; {suggestion(str(detail['loc'][-1]), known)}"
    if kind == "missing":
        return "is missing; add it"
    if kind == "value_error":
        cause = detail["ctx"]["error"]
        # A ConfigError is a sentence of its own. Any other is written to follow the key.
        return f"is wrong: {cause}" if isinstance(cause, ConfigError) else str(cause)
    if kind == "literal_error":
        return f"is {shown(value)}; use {detail['ctx']['expected']}"
    if kind == "string_type" and isinstance(value, int | float):
        return f"is {shown(value)}; put it in quotes to make it text"
    if kind in _WANTED:
        return f"is {shown(value)}; give {_WANTED[kind]}"
    return f"is {shown(value)}; it {detail['msg'].partition(' ')[2]}"


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:100], choices, 1)
    if close:
        return f"did you mean {choices[close[0]]}?"
    nearest = difflib.get_close_matches(word.lower()[:100], choices, 1, 0)
    if len(choices) > 12:
        return f"remove it, or use the nearest, {choices[nearest[0]]}"
    return f"use one of {', '.join(choices.values())}" if choices else "remove it"


def dotted(path: Sequence[Any]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")


def shown(value: object) -> str:
    if value is None:
        return "empty"
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
