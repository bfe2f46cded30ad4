"""Finds a `ctx.map` with a checkpoint, for which the operator has not asked for permission."""

import ast
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from rayconcile.api.maps.batches import PERMISSION, VERBS
from rayconcile.api.plan import Plan
from rayconcile.config.source import display
from rayconcile.kube.kinds import Kind

_CONFIG_MAP = Kind("", "v1", "ConfigMap")


def unpermitted_checkpoints(plan: Plan, modules: Sequence[ModuleType]) -> Iterator[str]:
    allowed = {
        verb
        for one in plan.permissions
        if one.kind == _CONFIG_MAP and not (one.subresource or one.names)
        for verb in one.verbs
    }
    if allowed >= set(VERBS) or any(_CONFIG_MAP in spec.owns for spec in plan.controllers):
        return
    for module in modules:
        # A package may have no source of its own.
        with contextlib.suppress(OSError, TypeError):
            for call in filter(_has_checkpoint, ast.walk(ast.parse(inspect.getsource(module)))):
                place = f"{display(Path(inspect.getfile(module)))}:{getattr(call, 'lineno', 0)}"
                yield f"{place}: a checkpoint is kept in ConfigMaps; add {PERMISSION}"


def _has_checkpoint(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, "map"), _, keywords):
            given = (ast.unparse(one.value) for one in keywords if one.arg == "checkpoint")
            return next(given, "None") != "None"
    return False
