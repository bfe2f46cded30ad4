"""The errors that an author raises, catches or reads."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

_MOST_KEYS = 10


class RayconcileError(Exception):
    """An error whose message says all that is needed, so the CLI prints no traceback for it."""


class ConfigError(RayconcileError, ValueError):
    """A setting, declaration, config file or kubeconfig is wrong."""


class InvalidRegistrationError(ConfigError):
    """The operator is wired so that some of it would do nothing. `gaps` lists every cause."""

    def __init__(self, gaps: Iterable[str]) -> None:
        self.gaps = tuple(gaps)
        super().__init__(self.gaps)

    def __str__(self) -> str:
        return "\n  - ".join(("the operator's registrations have gaps:", *self.gaps))


class TerminalError(RayconcileError):
    """Raise it when retrying cannot help. The object waits for its next change."""


class NotOwnedError(RayconcileError):
    """`ctx.apply` met an object that this owner does not control, and left it alone."""


class MapError(RayconcileError):
    """Some entries of a `ctx.map` failed. `failures` has the last error of each, by its key."""

    def __init__(self, name: str, total: int, failures: Mapping[Any, BaseException]) -> None:
        super().__init__(name, total, failures)
        self.failures = dict(failures)

    def __str__(self) -> str:
        name, total, failures = self.args
        keys: dict[str, list[str]] = {}
        for key, error in islice(failures.items(), _MOST_KEYS):
            keys.setdefault(f"{type(error).__name__}: {error!s:.200}", []).append(f"{key!r:.100}")
        lines = [f"{', '.join(some)} with {cause}" for cause, some in keys.items()]
        lines += [f"and {more} more"] if (more := len(failures) - _MOST_KEYS) > 0 else []
        return f"{len(failures)} of {total} entries of {name} failed: {'; '.join(lines)}"


class ApiError(RayconcileError):
    """The API server refused a request. `status` is the HTTP code, or 0 if no answer came."""

    def __init__(self, status: int, reason: str, message: str, retry_after: float = 0.0) -> None:
        super().__init__(status, reason, message, retry_after)
        self.status = status
        self.reason = reason
        self.message = message
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.message} ({self.status} {self.reason})" if self.status else self.message


class RunCancelled(BaseException):
    """This run may not go on: it was cancelled, timed out, or leadership was lost.

    It is no `Exception`, so that `except Exception` in a handler cannot swallow it.
    """
