"""What a handler may return."""

from dataclasses import dataclass

from rayconcile.model.quantities import Duration, seconds


@dataclass(frozen=True, init=False)
class Requeue:
    """Run again after a delay, or sooner if the object changes: `Requeue(after="30s")`."""

    after: float

    def __init__(self, after: Duration = 0) -> None:
        object.__setattr__(self, "after", seconds(after))
