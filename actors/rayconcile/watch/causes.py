"""Why an object is to run. Several changes may come before one run, and each is kept."""

from collections.abc import Container
from typing import Self, TypeAlias

_MOST_CAUSES, _MOST_MARKS = 20, 8
_OTHERS = "other changes"

Causes: TypeAlias = dict[str, tuple[str, ...]]
"""By text, the marks of the events that said it."""


class OtherObject(str):
    """The reason for a run that an event of a child or a watched object causes."""

    object: str
    mark: str
    """As in `Write`."""

    def __new__(cls, event: str, object: str, mark: str) -> Self:
        self = super().__new__(cls, f"{event} of {object}")
        self.object, self.mark = object, mark
        return self


def add_cause(causes: Causes, reason: str) -> None:
    if not isinstance(reason, OtherObject):
        causes.setdefault(reason, ())
    elif reason not in causes and len(causes) >= _MOST_CAUSES:
        causes[_OTHERS] = ()
    elif len(marks := causes.get(reason, ())) <= _MOST_MARKS:
        causes[str(reason)] = (*marks, reason.mark)


def in_words(causes: Causes, own_marks: Container[str]) -> tuple[str, ...]:
    """The echo of a run's own write is named only if nothing else happened."""
    echoes = [
        text
        for text, marks in causes.items()
        if 0 < len(marks) <= _MOST_MARKS and all(mark in own_marks for mark in marks)
    ]
    others = tuple(text for text in causes if text not in echoes)
    return others or tuple(f"its own {text}" for text in echoes)
