"""The requests that the API server sends, as far as they are read."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator

from rayconcile.api.admission import Operation
from rayconcile.kube.kinds import Kind, Object
from rayconcile.model.wire import camel_case


def _check_head(obj: Object) -> Object:
    if not isinstance(obj.get("metadata"), dict):
        raise ValueError("has no metadata")
    kind_in(obj)
    return obj


def kind_in(obj: Object) -> Kind:
    return Kind.parse(f"{obj.get('apiVersion')}/{obj.get('kind')}")


_Object = Annotated[dict[str, Any], AfterValidator(_check_head)]
_Fragment = Annotated[
    dict[str, Any], AfterValidator(lambda obj: _check_head({"metadata": {}} | obj))
]
"""A server-side apply also converts parts of an object. The answer must have a `metadata`."""


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=camel_case, validate_by_name=True, defer_build=True)


class Sender(_Part):
    username: str = ""
    uid: str = ""
    groups: list[str] = []
    extra: dict[str, list[str]] = {}


class AdmissionRequest(_Part):
    uid: str
    operation: Operation
    name: str = ""
    namespace: str = ""
    user_info: Sender = Sender()
    dry_run: bool = False
    object: _Object | None = None
    old_object: _Object | None = None

    @model_validator(mode="after")
    def _has_a_subject(self) -> Self:
        if not self.subject:
            raise ValueError("has no object")
        return self

    @property
    def subject(self) -> Object:
        return (self.old_object if self.operation == "DELETE" else self.object) or {}

    @property
    def label(self) -> str:
        return "/".join(filter(None, (self.namespace, self.name)))


class ConversionRequest(_Part):
    uid: str
    desiredAPIVersion: str
    objects: list[_Fragment]
