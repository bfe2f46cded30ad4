"""Finds the variable that keeps the author's code from being pickled."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from rayconcile.api.controller import Controller
from rayconcile.api.operator import Operator
from rayconcile.api.plan import Plan
from rayconcile.model.resource import Model, kind_of
from rayconcile.validate.signatures import hooks_of, name_of, place_of

Pickler: TypeAlias = Callable[[object], object]
"""Packs a value as it is packed for workers, and raises if it cannot."""

_CODE = (FunctionType, MethodType, ModuleType, type, functools.partial, Controller, Operator)


def unpicklable(plan: Plan, pickler: Pickler) -> list[str]:
    """Why the plan cannot be pickled whole. Nothing, if it can."""
    for model in _models(plan):
        # Resolves forward references, as packing for real does.
        kind_of(model)
    if (failure := _failure(plan, pickler)) is None:
        return []
    reasons = []
    for title, code in _authors_code(plan):
        for variable, cause in _culprits(code, "", pickler, set()):
            why = f"uses {variable}" if variable else f"is a {type(code).__name__} object"
            reasons.append(f"{place_of(code)}{title} {why} ({cause})")
    return list(dict.fromkeys(reasons)) or [failure]


def _authors_code(plan: Plan) -> Iterator[tuple[str, Any]]:
    for spec in plan.controllers:
        yield from ((hook.title, hook.code) for hook in hooks_of(spec))
    yield from ((f"the model {model.__name__}", model) for model in _models(plan))
    yield from ((f"the lifespan {name_of(one)}", one) for one in plan.lifespans)
    for entry in plan.registrations:
        yield f"the component {name_of(entry.component)}", entry.component


def _models(plan: Plan) -> Iterator[Model]:
    for spec in plan.controllers:
        yield from filter(None, (spec.model, *(watch.model for watch in spec.watches)))


def _failure(value: object, pickler: Pickler) -> str | None:
    try:
        pickler(value)
    except Exception as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return None


def _culprits(value: Any, name: str, pickler: Pickler, seen: set[int]) -> Iterator[tuple[str, str]]:
    """Follows code down to data: a lock is blamed, and not the function that uses it."""
    if id(value) in seen or (failure := _failure(value, pickler)) is None:
        return
    seen.add(id(value))
    if isinstance(value, _CODE):
        for inner, part in _parts(value, name):
            yield from _culprits(part, inner, pickler, seen)
    elif _failure(type(value), pickler) is not None:
        yield from _culprits(type(value), name, pickler, seen)
    else:
        fields = getattr(value, "__dict__", {})
        held = next((key for key, part in fields.items() if _failure(part, pickler)), None)
        if held is not None and not name:
            name = f"the attribute `{held}`"
        yield name, failure


def _parts(code: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What travels with `code`. An operator's parts are each looked at in their own right."""
    if isinstance(code, Controller):
        yield name, inspect.unwrap(code)
    elif isinstance(code, MethodType):
        yield from ((name, code.__func__), (name, code.__self__))
    elif isinstance(code, functools.partial):
        yield name, code.func
        for label, value in (*enumerate(code.args, 1), *code.keywords.items()):
            yield f"the argument `{label}` of a partial of {name_of(code)}", value
    elif isinstance(code, ModuleType):
        for label, value in list(vars(code).items()):
            if not label.startswith("__"):
                yield f"the global `{label}` of the module {code.__name__}", value
    elif isinstance(code, type):
        yield from ((name, base) for base in code.__bases__)
        for label, value in list(vars(code).items()):
            # Pydantic's own attributes only repeat what the author's methods hold.
            if label != "_abc_impl" and not label.startswith(("__pydantic", "__dict", "__weakref")):
                value = getattr(value, "fget", None) or getattr(value, "__func__", value)
                yield f"the class attribute `{code.__name__}.{label}`", value
    elif isinstance(code, FunctionType):
        yield from _variables(code, f", through {code.__qualname__}" if name else "")


def _variables(function: FunctionType, via: str) -> Iterator[tuple[str, Any]]:
    for label in _global_names(function.__code__):
        if label in function.__globals__:
            yield f"the global `{label}`{via}", function.__globals__[label]
    for label, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield f"the closure variable `{label}`{via}", cell.cell_contents
    for label, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        yield f"the default of `{label}`{via}", parameter.default


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
