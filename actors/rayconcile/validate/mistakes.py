"""Mistakes that show in how an operator is declared, though it may run in spite of them."""

import difflib
import inspect
from collections.abc import Iterator
from typing import Any, get_origin

from rayconcile.api.annotations import annotations_of
from rayconcile.api.context import BlockingContext, Context
from rayconcile.api.plan import ControllerSpec, Plan
from rayconcile.kube.built_in import built_in, built_in_names, is_built_in
from rayconcile.model.resource import is_kind
from rayconcile.reconcile.handlers import is_async
from rayconcile.validate.signatures import hooks_of, place_of

_NEVER_AN_OBJECT = (str, bytes, int, float, bool, list, tuple, set)


def unknown_kinds(plan: Plan) -> Iterator[tuple[str, bool]]:
    """Each with whether it is close enough to a known kind to be surely a misspelling."""
    for kind in plan.named_kinds:
        if is_built_in(kind) and built_in(kind) is None:
            names = {name.lower(): name for name in built_in_names(kind.group)}
            near = difflib.get_close_matches(kind.name.lower(), names, 1, cutoff=0.8)
            hint = f"did you mean {names[near[0]]}?" if near else "check it with --cluster"
            yield f"{kind} is not a built-in kind that is known here; {hint}", bool(near)


def annotation_warnings(plan: Plan) -> Iterator[str]:
    for spec in plan.controllers:
        for hook in (one for one in hooks_of(spec) if one.parameters == ("obj", "ctx")):
            obj, ctx = (get_origin(hint) or hint for hint in annotations_of(hook.code))
            for fault in filter(None, (_object_fault(spec, obj), _context_fault(hook.code, ctx))):
                yield f"{place_of(hook.code)}{hook.title} {fault}"


def _object_fault(spec: ControllerSpec, hint: Any) -> str | None:
    given = spec.model or dict
    if not (hint in (*_NEVER_AN_OBJECT, dict) or is_kind(hint)) or issubclass(given, hint):
        return None
    remedy = "correct the annotation" if spec.model else "name the kind by its model to get that"
    what = f"the model {given.__name__}" if spec.model else "a dict"
    return f"annotates its object as {hint.__name__}, but is given {what}; {remedy}"


def _context_fault(code: Any, hint: Any) -> str | None:
    function = getattr(code, "reconcile", code) if isinstance(code, type) else code
    function = getattr(function, "func", function)
    if is_async(function) or is_async(inspect.unwrap(function)):
        return "is async, so annotate its context as Context" if hint is BlockingContext else None
    plain = "is a plain def, so nothing is awaited; annotate its context as BlockingContext"
    return plain if hint is Context else None
