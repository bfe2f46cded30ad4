"""The typed `metadata` that every resource has."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field

from rayconcile.model.wire import camel_case

_EITHER_SPELLING = ConfigDict(alias_generator=camel_case, validate_by_name=True, extra="allow")


class OwnerReference(BaseModel):
    """An object whose deletion takes this one with it."""

    model_config = _EITHER_SPELLING

    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool | None = None
    block_owner_deletion: bool | None = None


class ObjectMeta(BaseModel):
    """An object's identity. What the server assigns is empty until the object is created."""

    model_config = _EITHER_SPELLING

    name: str = ""
    generate_name: str | None = None
    namespace: str | None = None
    uid: str = ""
    generation: int | None = None
    resource_version: str = ""
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    finalizers: list[str] = Field(default_factory=list)
    owner_references: list[OwnerReference] = Field(default_factory=list)
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
