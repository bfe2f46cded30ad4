"""A pickle made by an earlier release lacks the fields that were added since."""

from typing import Any

from pydantic import BaseModel


class DefaultsOnLoad(BaseModel):
    def __setstate__(self, state: dict[Any, Any]) -> None:
        fields = vars(self.model_construct()) | state["__dict__"]
        super().__setstate__(state | {"__dict__": fields})
