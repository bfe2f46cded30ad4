"""Durations and resource requests, as people write them."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import TypeAlias

from rayconcile.errors import ConfigError

Duration: TypeAlias = float | str | timedelta
"""Seconds, a `timedelta`, or text such as `"30s"`, `"250ms"` or `"1h30m"`."""

Shape: TypeAlias = tuple[tuple[str, float], ...]
"""A resource request under Ray's names, sorted, so that equal requests compare equal."""

_LONGEST_TEXT = 64
_MOST_YEARS = 200
"""Python's timers overflow at 292."""
_LARGEST = 2**63
_NUMBER = r"\d+(?:\.\d+)?"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(rf"({_NUMBER})(ms|s|m|h|d)")
_SCALES = {"": 1, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_SCALES |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_QUANTITY = re.compile(rf"({_NUMBER})({'|'.join(_SCALES)})")
_RAY_NAMES = {"cpu": "CPU", "cpus": "CPU", "num_cpus": "CPU", "memory": "memory"}
_RAY_NAMES |= {"gpu": "GPU", "gpus": "GPU", "num_gpus": "GPU"}


def seconds(duration: object) -> float:
    if isinstance(duration, str) and len(duration) > _LONGEST_TEXT:
        raise ConfigError(
            f"a duration of {len(duration):,} characters is past the limit of {_LONGEST_TEXT}; "
            "give text such as '30s' or '5m'"
        )
    number = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(duration, str):
        if re.fullmatch(_NUMBER, duration):
            number = float(duration)
        elif duration and not _SPAN.sub("", duration):
            number = sum(float(count) * _SECONDS[unit] for count, unit in _SPAN.findall(duration))
    if isinstance(number, int | float) and number > _MOST_YEARS * 365 * _SECONDS["d"]:
        raise ConfigError(f"the duration is past the limit of {_MOST_YEARS} years; shorten it")
    if (amount := _amount(number)) is None:
        raise ConfigError(
            f"{duration!r:.80} is not a duration; give seconds, or text such as '30s' or '5m'"
        )
    return amount


def shape_of(resources: object) -> Shape:
    if not isinstance(resources, Mapping):
        raise ConfigError(f"resources must be a dict such as {{'cpu': 2}}, not {resources!r}")
    shape: dict[str, float] = {}
    for name, value in resources.items():
        match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
        amount = _amount(float(match[1]) * _SCALES[match[2]] if match else value)
        if amount is None or not isinstance(name, str):
            raise ConfigError(
                f"resources[{name!r}] is {value!r:.80}; give a number, '500m' or '2Gi', "
                "below the limit of 2**63"
            )
        ray_name = _RAY_NAMES.get(name.lower(), name)
        if ray_name == "GPU" and amount > 1 and not amount.is_integer():
            raise ConfigError(f"resources[{name!r}] is {value!r}; above 1, GPUs come whole")
        if 0 < amount < 1e-4:
            raise ConfigError(f"resources[{name!r}] is {value!r}; Ray's least amount is 0.0001")
        if amount:
            shape[ray_name] = amount
    return tuple(sorted(shape.items()))


def fits(shape: Shape, resources: Mapping[str, float]) -> int:
    """How many of that shape a node with these resources can hold."""
    return min(int(resources.get(name, 0) / amount + 1e-9) for name, amount in shape)


def describe(shape: Shape) -> str:
    return ", ".join(f"{name}={amount:.12g}" for name, amount in shape)


def _amount(value: object) -> float | None:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _LARGEST:
        return float(value)
    return None
