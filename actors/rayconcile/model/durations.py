"""A `timedelta` field in Kubernetes' spelling, such as `1h30m`."""

import re
from datetime import timedelta
from decimal import Decimal
from typing import Any

from pydantic_core import PydanticKnownError, SchemaValidator, ValidationError, core_schema

_NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9}
_NANOSECONDS |= {"m": 60 * 10**9, "h": 3600 * 10**9, "d": 86400 * 10**9}
_SPAN = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_NANOSECONDS)})"
_KUBERNETES = re.compile(rf"[-+]?(0|({_SPAN})+)")
_LONGEST = 100
_PYDANTIC = SchemaValidator(core_schema.timedelta_schema())
_PYDANTIC_FORMS = "P[0-9.YMWDTHS]+|[0-9]+ days?|([0-9]+ ?(d|days?),? ?)?[0-9]+:[0-9:.]+"

PATTERN = rf"^[-+]?(0|({_SPAN})+|{_PYDANTIC_FORMS})$"
"""What a CRD accepts. Pydantic's own forms, such as `PT90M`, are in objects that exist."""


class _Spelt(timedelta):
    """Remembers that it was `90m`, since the server would take `1h30m` for a change."""

    text: str

    def __reduce__(self) -> tuple[Any, ...]:
        return read_duration, (self.text,)

    def __repr__(self) -> str:
        return repr(self + timedelta())


def read_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        length = _parse(value)
    except (ValidationError, OverflowError):
        raise PydanticKnownError("time_delta_parsing", {"error": ""}) from None
    if write_duration(length) == value:
        return length
    spelt = _Spelt(length.days, length.seconds, length.microseconds)
    spelt.text = value
    return spelt


def write_duration(length: timedelta) -> str:
    if isinstance(length, _Spelt):
        return length.text
    minutes, rest = divmod(abs(length), timedelta(minutes=1))
    seconds = f"{rest.total_seconds():f}".rstrip("0").rstrip(".")
    parts = zip((*map(str, divmod(minutes, 60)), seconds), "hms", strict=True)
    text = "".join(count + unit for count, unit in parts if count != "0") or "0s"
    return f"-{text}" if length < timedelta() else text


def _parse(text: str) -> timedelta:
    if len(text) > _LONGEST or not _KUBERNETES.fullmatch(text):
        other: timedelta = _PYDANTIC.validate_python(text)
        return other
    total = sum(Decimal(count) * _NANOSECONDS[unit] for count, unit in re.findall(_SPAN, text))
    return timedelta(microseconds=int((-total if text[0] == "-" else total) / 1000))
