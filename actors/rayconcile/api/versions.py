"""The versions of one kind: which is stored, and how an object gets from one to another."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rayconcile.api.plan import Plan
from rayconcile.api.webhooks import ConverterSpec
from rayconcile.errors import ConfigError
from rayconcile.kube.kinds import Kind
from rayconcile.model.resource import Resource
from rayconcile.model.schema import structural_schema, without_descriptions


@dataclass(frozen=True)
class Versions:
    models: dict[Kind, type[Resource] | None]
    """`None` for a version that is only named as text."""
    converters: list[ConverterSpec]
    candidates: list[Kind]
    """Those with the best claim to be stored."""

    @classmethod
    def of(cls, plan: Plan, kind: Kind) -> "Versions":
        def alike(other: Kind) -> bool:
            return (other.group, other.name) == (kind.group, kind.name)

        named = list(dict.fromkeys(filter(alike, (*plan.named_kinds, kind))))
        models: dict[Kind, type[Resource] | None] = dict.fromkeys(named)
        for model in plan.models:
            if alike(model.__kind__) and models.get(model.__kind__) is None:
                models[model.__kind__] = model
        marked = [one for one, model in models.items() if model and model.__declaration__.storage]
        converters = [spec for spec in plan.converters if alike(spec.source)]
        return cls(models, converters, marked or list(filter(alike, plan.kinds)) or named)

    @property
    def storage(self) -> Kind:
        return self.candidates[0]

    @property
    def is_declared(self) -> bool:
        """Whether the author says that these are one kind's versions, by more than their names."""
        declarations = (model.__declaration__ for model in self.models.values() if model)
        return bool(self.converters) or any(one.storage or one.deprecated for one in declarations)

    def route(self, source: Kind, target: Kind) -> list[tuple[Kind, ConverterSpec | None]] | None:
        """The fewest steps, each a version and its converter. A like schema needs none."""
        routes: dict[Kind, list[tuple[Kind, ConverterSpec | None]]] = {source: []}
        reached = [source]
        for here in reached:
            for there, converter in self._steps(here):
                if there not in routes:
                    routes[there] = [*routes[here], (there, converter)]
                    reached.append(there)
        return routes.get(target)

    def missing(self, version: Kind) -> list[str]:
        """A line for each direction between `version` and the storage version that has no route."""
        return [
            f"{source.name} cannot be converted from {source.version} to {target.version}, whose "
            f"schemas differ; add @operator.converter({self._label(source)}, {self._label(target)})"
            for source, target in ((version, self.storage), (self.storage, version))
            if self.route(source, target) is None
        ]

    def storage_fault(self) -> str | None:
        if len(self.candidates) == 1 or not all(map(self.models.get, self.candidates)):
            return None
        rivals = " and ".join(kind.version for kind in self.candidates)
        return (
            f"{rivals} of {self.storage.name} could each be the storage version; "
            "give exactly one of their classes storage=True"
        )

    def _steps(self, source: Kind) -> Iterator[tuple[Kind, ConverterSpec | None]]:
        declared = {spec.target: spec for spec in self.converters if spec.source == source}
        for target in sorted(self.models, key=lambda kind: kind != self.storage):
            if target in declared:
                yield target, declared[target]
            elif target != source and self._schemas.get(source, 0) == self._schemas.get(target):
                yield target, None

    @cached_property
    def _schemas(self) -> dict[Kind, Any]:
        schemas = {}
        for kind, model in self.models.items():
            try:
                if model is not None:
                    schemas[kind] = without_descriptions(structural_schema(model))
            except ConfigError:
                # Its CRD is written by hand, so nothing shows that it is like another.
                continue
        return schemas

    def _label(self, kind: Kind) -> str:
        model = self.models[kind]
        if model is None:
            return repr(str(kind))
        twins = [one for one in self.models.values() if one and one.__name__ == model.__name__]
        module = f"{model.__module__.rpartition('.')[2]}." if len(twins) > 1 else ""
        return module + model.__name__


def versioned_kinds(plan: Plan) -> list[Versions]:
    """One for each kind that the operator names, and that has several versions or a converter."""
    distinct = {(kind.group, kind.name): kind for kind in plan.named_kinds}
    found = (Versions.of(plan, kind) for kind in distinct.values())
    return [versions for versions in found if len(versions.models) > 1]
