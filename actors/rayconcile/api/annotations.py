"""What an author's annotations say of a handler's object and context."""

import inspect
from contextlib import suppress
from typing import Any

from rayconcile.model.resource import Model, is_kind


def annotations_of(handler: Any) -> tuple[Any, Any]:
    """Of its object and its context. Each is `None` if it is missing, or cannot be resolved."""
    is_class = isinstance(handler, type)
    function: Any = getattr(handler, "reconcile", None) if is_class else handler
    hints: list[Any] = [None, None]
    for index in range(2):
        # Annotations are the author's code, and may name what exists only for a type checker.
        with suppress(Exception):
            parameter = list(inspect.signature(function).parameters.values())[is_class + index]
            hint = None if parameter.annotation is parameter.empty else parameter.annotation
            for _ in range(2):
                # A quoted name under `from __future__ import annotations` is text twice over.
                if isinstance(hint, str):
                    hint = eval(
                        hint, inspect.unwrap(getattr(function, "func", function)).__globals__
                    )
            hints[index] = hint
    return hints[0], hints[1]


def annotated_model(handler: Any) -> Model | None:
    hint = annotations_of(handler)[0]
    return hint if is_kind(hint) else None
