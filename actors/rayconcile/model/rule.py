"""A CEL rule that the API server enforces on a field."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import GetJsonSchemaHandler

from rayconcile.errors import ConfigError
from rayconcile.kube.kinds import Object

RULES = "x-kubernetes-validations"


@dataclass(frozen=True)
class Rule:
    """Put it in `Annotated`. `self` is the field's value, with its keys as on the wire.

    spec: Annotated[Spec, Rule("self.min <= self.max", message="min is above max")]
    """

    cel: str
    message: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.cel, str) or not self.cel.strip():
            raise ConfigError(f"Rule takes CEL as text, such as 'self > 0', not {self.cel!r}")
        if self.message is not None and len(str(self.message).strip().splitlines()) != 1:
            raise ConfigError(f"the message of Rule({self.cel!r}) must be one line of text")

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Object:
        described, rule = handler(schema), {"rule": self.cel.strip()}
        if self.message is not None:
            rule["message"] = str(self.message).strip()
        elif "\n" in rule["rule"]:
            # The server wants a message for a rule of several lines.
            rule["message"] = f"failed rule: {' '.join(self.cel.split())}"
        return described | {RULES: [*described.get(RULES, ()), rule]}
