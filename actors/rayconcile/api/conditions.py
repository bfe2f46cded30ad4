"""One entry of `status.conditions`, within the bounds of the standard schema."""

import re

from rayconcile.kube.kinds import Object
from rayconcile.model.wire import to_wire

REASON = re.compile(r"[A-Za-z]([A-Za-z0-9_,:]{0,1022}[A-Za-z0-9_])?")
_LONGEST_MESSAGE = 32_768


def condition(type: str, status: bool | str | None, reason: str, message: str) -> Object:
    text = "Unknown" if status is None else str(status)
    if text not in ("True", "False", "Unknown"):
        raise ValueError(f"condition {type} has the status {status!r}; give True, False or None")
    said = {"reason": to_wire(reason or _reason_for(type)), "message": _fitting(message)}
    return {"type": type, "status": text, **said}


def _reason_for(type: str) -> str:
    """`Ready` gives `Ready`, and `example.com/backed-up` gives `BackedUp`."""
    if REASON.fullmatch(type):
        return type
    words = re.findall(r"[A-Za-z0-9]+", type.rpartition("/")[2])
    reason = "".join(word[0].upper() + word[1:] for word in words)
    return (reason if reason[:1].isalpha() else f"Is{reason}")[:1024]


def _fitting(message: object) -> str:
    data = ("" if message is None else str(message)).encode(errors="backslashreplace")
    if len(data) > _LONGEST_MESSAGE:
        data = data[: _LONGEST_MESSAGE - 3] + b"..."
    return data.decode(errors="ignore")
