"""The versions of Ray and Python that a cluster may have. pyproject.toml must say the same."""

import os
import re

from rayconcile.errors import RayconcileError

OLDEST_RAY, NEWEST_RAY = (2, 58), (2, 61)
OLDEST_PYTHON = (3, 11)


def require_supported(address: str, ray: str, python: str | None) -> None:
    """A job runs on the cluster's own Ray and Python, which no installer has checked."""
    found = []
    if not OLDEST_RAY <= _minor(ray) <= NEWEST_RAY:
        found.append(f"Ray {ray}")
    if python is not None and _minor(python) < OLDEST_PYTHON:
        found.append(f"Python {python}")
    if found:
        raise RayconcileError(
            f"the cluster at {address} runs {' and '.join(found)}, but this Rayconcile supports "
            f"Ray {_text(OLDEST_RAY)} to {_text(NEWEST_RAY)} on Python {_text(OLDEST_PYTHON)} or "
            "newer; submit to such a cluster, or use `rayconcile run`, which starts its own Ray"
        )


def token_mode() -> dict[str, str]:
    """The variables that make Ray send a token that the user has named.

    Before 2.61, Ray ignores the token unless it is also told to authenticate.
    """
    named = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    return {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")} if named else {}


def _minor(version: str) -> tuple[int, ...]:
    match = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()


def _text(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
