"""Declared validators, mutators and converters."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict, get_args

from rayconcile.api.admission import Operation
from rayconcile.api.declared import suggestion
from rayconcile.errors import ConfigError
from rayconcile.kube.kinds import Kind
from rayconcile.kube.selectors import LabelSelector
from rayconcile.model.quantities import Duration, seconds
from rayconcile.model.resource import Model, Resource

Role: TypeAlias = Literal["validator", "mutator"]
SERVER_PATIENCE = 30
"""The longest that the API server waits for a webhook."""


class AdmissionKeywords(TypedDict, total=False):
    name: str
    operations: Iterable[str]
    label_selector: str | None
    failure_policy: Literal["Fail", "Ignore", "fail", "ignore"]
    timeout: Duration


@dataclass(frozen=True)
class AdmissionSpec:
    role: Role
    name: str
    kind: Kind
    model: Model | None
    handler: Callable[..., Any]
    operations: tuple[str, ...] = ("CREATE", "UPDATE")
    label_selector: LabelSelector | None = None
    failure_policy: str = "Fail"
    timeout: float = 5

    @property
    def title(self) -> str:
        return f"the {self.role} {self.name}"

    @property
    def slug(self) -> str:
        """Its part of a URL, and of a name in a webhook configuration."""
        words = re.findall(r"[a-z0-9]+", f"{self.kind.name} {self.name}".lower())
        return "-".join(words)[:63].rstrip("-")

    @property
    def path(self) -> str:
        return f"/{'mutate' if self.role == 'mutator' else 'validate'}/{self.slug}"


@dataclass(frozen=True)
class ConverterSpec:
    source: Kind
    target: Kind
    handler: Callable[[Any], Any]
    source_model: type[Resource] | None
    target_model: type[Resource] | None

    @property
    def title(self) -> str:
        return (
            f"the converter of {self.source.name} "
            f"from {self.source.version} to {self.target.version}"
        )


def admission_options(role: Role, given: AdmissionKeywords) -> dict[str, Any]:
    """The keywords of a decorator, checked, as fields of `AdmissionSpec`."""
    known = AdmissionKeywords.__annotations__
    if unknown := given.keys() - known.keys():
        raise ConfigError(f"unknown keyword {min(unknown)!r}; {suggestion(min(unknown), known)}")
    options: dict[str, Any] = {}
    if (named := given.get("operations")) is not None:
        allowed = [one for one in get_args(Operation) if (role, one) != ("mutator", "DELETE")]
        listed = named if isinstance(named, Iterable) and not isinstance(named, str) else [named]
        options["operations"] = tuple(dict.fromkeys(str(one).upper() for one in listed))
        if not options["operations"] or not set(options["operations"]) <= set(allowed):
            raise ConfigError(f"operations is {named!r}; choose among {', '.join(allowed)}")
    if text := given.get("label_selector"):
        options["label_selector"] = selector = LabelSelector.parse(text)
        if any(one.operator in "<>" for one in selector.requirements):
            raise ConfigError("a webhook's label_selector cannot use < or >; compare in the code")
    if (policy := given.get("failure_policy")) is not None:
        options["failure_policy"] = str(policy).capitalize()
        if options["failure_policy"] not in ("Fail", "Ignore"):
            raise ConfigError(f"failure_policy is {policy!r}; choose 'Fail' or 'Ignore'")
    if (timeout := given.get("timeout")) is not None:
        options["timeout"] = seconds(timeout)
        if not 0 < options["timeout"] <= SERVER_PATIENCE:
            raise ConfigError(
                f"timeout is {timeout!r}; the API server allows above 0, up to {SERVER_PATIENCE}s"
            )
    return options
