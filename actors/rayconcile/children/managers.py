"""Field managers: the names that a controller writes under, and which fields its apply inherits.

The server removes a field that an apply leaves out only if that same manager applied it last, and
nobody else holds it. So before an apply, what the controller wrote in other ways is handed over.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rayconcile.api.context.manifests import ApplyOptions
from rayconcile.api.plan import ControllerSpec, Plan
from rayconcile.children.fields import (
    applied_by,
    entries_of,
    held_by,
    is_apply,
    minus,
    name_of,
    owner_fields,
    union,
)
from rayconcile.kube.kinds import Object
from rayconcile.kube.ownership import controller_of

_DOMAIN = ".rayconcile.io/"
_PATCH, _NAMED, ONCE = "/patch", "/named", "/once"
_LONGEST_CONTROLLER, _LONGEST_NAME = 60, 128
UNKNOWN = "before-first-apply"
"""The server gives it every field of an object whose `managedFields` were lost."""


def manager_of(operator: str, controller: str) -> str:
    if len(controller.encode()) > _LONGEST_CONTROLLER or not controller.isprintable():
        controller = _digest(controller)
    return f"{operator}{_DOMAIN}{controller}"


def operator_of(manager: str) -> str | None:
    """The Rayconcile operator that has a controller with this field manager."""
    operator, found, _ = manager.partition(_DOMAIN)
    return operator if found else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Managers:
    """The field managers of one controller."""

    operator: str
    """Writes status and Events. The first release wrote everything under it."""
    own: str
    siblings: frozenset[str]
    """Those of the operator's other controllers."""
    alone: bool
    """Whether no other controller has this kind, and so these children."""
    pruned: frozenset[str] | None = None
    """The names of the kinds that any controller of the operator prunes. `None` is every kind."""

    @classmethod
    def of(cls, plan: Plan, spec: ControllerSpec) -> "Managers":
        others = [one for one in plan.controllers if one.name != spec.name]
        return cls(
            plan.name,
            manager_of(plan.name, spec.name),
            frozenset(manager_of(plan.name, one.name) for one in others),
            all(one.kind.name != spec.kind.name for one in others),
            frozenset(kind.name for one in plan.controllers if one.prune for kind in one.owns),
        )

    @cached_property
    def digest(self) -> str:
        return _digest(self.own)

    @cached_property
    def digests(self) -> frozenset[str]:
        """Of all the operator's controllers."""
        return frozenset(map(_digest, {self.own, *self.siblings}))

    def prunes(self, child: Object) -> bool:
        """Whether any controller of the operator prunes its kind."""
        return self.pruned is None or child["kind"] in self.pruned

    @property
    def additions(self) -> str:
        """For a patch that adds to the run's own apply. The next apply would otherwise undo it."""
        return self.own + _PATCH

    @property
    def once(self) -> str:
        """For what `once=True` creates. No apply inherits it, so none can drop a password."""
        return self.own + ONCE

    def stored_as(self, given: str | None) -> str:
        """The name for an author's `field_manager`, which must not pass for a former one."""
        if given is None or not self.is_former(given):
            return given or self.own
        fits = len(f"{given}{_NAMED}".encode()) <= _LONGEST_NAME
        return (given if fits else _digest(given)) + _NAMED

    def is_former(self, name: str) -> bool:
        """Of the first release, or of a controller that has since been renamed or removed."""
        if operator_of(name) != self.operator:
            return name == self.operator
        current = name == self.own or name in self.siblings
        return not (current or name.endswith((_PATCH, _NAMED, ONCE)))

    def handed_over(
        self, live: Object, options: ApplyOptions, sections: Object, changing: bool
    ) -> list[Object] | None:
        """`managedFields` as they must be before an apply, or `None` if they are so.

        The apply inherits creates and patches only in `sections`. `changing` says that it differs
        from the last one, and so may drop a field.
        """
        mine = applied_by(live, manager := self.stored_as(given := options.field_manager))
        others = [one for one in entries_of(live) if one is not mine]
        taken = [one for one in others if name_of(one) in options.take_over]
        spare = [one for one in others if one in taken or self._is_spare(one, options.owned)]
        if not spare:
            return None
        fields = held_by(mine)
        for entry in self._inherited(spare, given, first=mine is None):
            held = _as_stored(entry, live)
            fields = union(fields, held if is_apply(entry) else _within(held, sections))
        for entry in taken:
            fields = union(fields, _removable(_as_stored(entry, live), live))
        if not changing and fields == held_by(mine):
            return None
        after = [one for one in live["metadata"].get("managedFields") or () if one not in spare]
        # A field that is held twice outlives the apply that drops it.
        # A create goes on holding the owner reference, which shows that it made the child.
        but_owner = minus(fields, owner_fields(controller_of(live)[0] or ""))
        rests = [
            {
                **one,
                "fieldsV1": minus(_as_stored(one, live), fields if is_apply(one) else but_owner),
            }
            for one in spare
        ]
        if rests == spare:
            return None
        after = [one for one in after if one is not mine] + [one for one in rests if held_by(one)]
        head = mine or {"manager": manager, "operation": "Apply", "fieldsType": "FieldsV1"}
        if fields:
            after.append({"apiVersion": live["apiVersion"], **head, "fieldsV1": fields})
        return after

    def shielded(self, live: Object, manifest: Object) -> list[Object] | None:
        """`managedFields` in which `once` holds what its manifest names, or `None` if it does.

        An earlier apply or create may have written the password, and the next would drop it.
        """
        held, ours = dict[str, Any](), dict[str, Any]()
        for entry in entries_of(live):
            if (name := name_of(entry)) == self.once:
                held = held_by(entry)
            elif name in (self.own, UNKNOWN) or self.is_former(name):
                ours = union(ours, _as_stored(entry, live))
        named = _named_in(_within(ours, sections_of(manifest)), manifest)
        if (fields := union(held, named)) == held:
            return None
        head = {"manager": self.once, "operation": "Update", "fieldsType": "FieldsV1"}
        others = [one for one in live["metadata"]["managedFields"] if name_of(one) != self.once]
        return [*others, {**head, "apiVersion": live["apiVersion"], "fieldsV1": fields}]

    def _is_spare(self, entry: Object, owned: bool) -> bool:
        """Whether it is this controller's own, from before or by another way than an apply."""
        name = name_of(entry)
        if is_apply(entry):
            return self.is_former(name)
        # Only of a child is it known whose controller wrote it.
        earlier = name == UNKNOWN or (self.alone and self.is_former(name))
        return name in (self.own, self.additions) or (owned and earlier)

    def _inherited(self, spare: list[Object], given: str | None, first: bool) -> list[Object]:
        if given is not None:
            return [one for one in spare if first and is_apply(one) and name_of(one) == given]
        former = [one for one in spare if first and self.is_former(name_of(one))]
        # Beside a former apply, a former patch was an addition to it.
        former = list(filter(is_apply, former)) or former
        return former + [one for one in spare if name_of(one) == self.own]


def sections_of(manifest: Object) -> Object:
    """Its top-level fields, among which labels and annotations count as two."""
    meta = manifest["metadata"]
    named: Object = {
        f"f:{name}": {} for name in ("labels", "annotations") if meta.get(name) is not None
    }
    top = (name for name, value in manifest.items() if value is not None and name != "status")
    return {f"f:{name}": {} for name in top} | {"f:metadata": named}


def _within(fields: Object, sections: Object) -> Object:
    taken = {name: inner for name, inner in fields.items() if name in sections}
    meta = taken.pop("f:metadata", {})
    for name in meta.keys() & sections.get("f:metadata", ()):
        # No manifest is expected to repeat Rayconcile's own labels.
        if keys := [key for key in meta[name] if key != "." and "rayconcile.io/" not in key]:
            taken.setdefault("f:metadata", {})[name] = {key: {} for key in keys}
    return taken


def _named_in(fields: Object, value: Any) -> Object:
    """Those that a manifest has. A list counts as a whole."""
    if not isinstance(value, dict):
        return fields
    found = {
        name: _named_in(held, value[name[2:]]) for name, held in fields.items() if name[2:] in value
    }
    return {name: held for name, held in found.items() if held or not fields[name]}


def _removable(fields: Object, live: Object) -> Object:
    """All but what a manifest never speaks for: the status, finalizers and other owners."""
    meta = fields.get("f:metadata", {})
    ours = owner_fields(controller_of(live)[0] or "")["f:metadata"]["f:ownerReferences"]
    owners = {key: held for key, held in meta.get("f:ownerReferences", {}).items() if key in ours}
    marks = _within(fields, {"f:metadata": {"f:labels": {}, "f:annotations": {}}})
    rest = {name: held for name, held in fields.items() if name not in ("f:metadata", "f:status")}
    return union(rest | marks, {"f:metadata": {"f:ownerReferences": owners}} if owners else {})


def _as_stored(entry: Object, live: Object) -> Object:
    """What was applied as a Secret's `stringData` is stored, unowned, in `data`."""
    fields = dict(held_by(entry))
    if live["kind"] != "Secret" or "f:stringData" not in fields:
        return fields
    texts = fields.pop("f:stringData")
    return union(fields, {"f:data": texts})
