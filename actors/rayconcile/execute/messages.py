"""What passes between a consumer and a worker.

A worker starts empty and polls for batches, so a task that is stuck in Ray's scheduler, or was sent
to a dead node, holds no object.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rayconcile.leader.grant import Grant, Term
from rayconcile.reconcile.run import Outcome, Run


@dataclass(frozen=True)
class Poll:
    """Held by the consumer until it has news. It is also the worker's heartbeat."""

    worker: int
    node: str
    pid: int


@dataclass(frozen=True)
class Batch:
    controller: str
    term: Term
    runs: tuple[Run, ...]


@dataclass(frozen=True)
class Orders:
    grant: Grant | None
    batches: tuple[Batch, ...] = ()
    cancels: tuple[tuple[int, str], ...] = ()
    """Run ids, each with the reason."""
    end: bool = False


@dataclass(frozen=True)
class ExitNotice:
    """A worker is about to end its own process, to stop these runs."""

    reason: str
    culprits: tuple[Outcome, ...]
    unanswered: float
    """For how long a write that it has sent may yet land."""


@dataclass(frozen=True)
class Report:
    worker: int
    outcomes: tuple[Outcome, ...] = ()
    unanswered: Mapping[int, float] = field(default_factory=dict)
    """By run id: for how long a write that got no answer may yet land."""
    cpu: Mapping[str, float] = field(default_factory=dict)
    """By controller: the CPU seconds that its runs have used since the last report."""
    load: float = 0.0
    """The share of that time for which the process used a CPU."""
    idle: bool = False
    """The runs that it still holds are only waiting, and so leave room for more."""
    blocked: bool = False
    """Something holds the event loop."""
    blocker: str | None = None
    """The controller whose handler does, if that is known."""
    given_back: tuple[int, ...] = ()
    """Runs that it did not start."""
    abandoned: tuple[Outcome, ...] = ()
    """Runs that were told to stop and go on. They can no longer write."""
    closing: bool = False
    """A run will not stop, so the process must end once the others have. Send no more."""
    notice: ExitNotice | None = None
