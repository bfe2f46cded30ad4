"""What a consumer knows of its runs and workers, and what it asks of an executor."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rayconcile.api.plan import ControllerSpec
from rayconcile.clock import Clock
from rayconcile.execute.messages import ExitNotice
from rayconcile.execute.signal import Signal
from rayconcile.leader.grant import Authority, Term, Timing
from rayconcile.model.quantities import Shape
from rayconcile.observe.snapshot import WorkSnapshot
from rayconcile.reconcile.run import Outcome, Run


@dataclass(eq=False)
class Job:
    """A run on its way. The controller makes it, and the executor writes the rest."""

    controller: str
    run: Run
    term: Term
    shape: Shape
    """The resources that it reserves, if any."""
    crashes: int
    """How many workers in a row have died under its object."""
    since: float
    outcome: asyncio.Future[Outcome] = field(default_factory=asyncio.Future)
    causes: tuple[str, ...] = ()
    hold: float = 0.0
    """For how long after its outcome the run may still act, or a write of it land."""
    place: tuple[str, int] | None = None
    """The node and process, once it has started."""
    cancelled: str | None = None
    work: WorkSnapshot | None = None
    """What the run last said of its Ray work."""
    abandoned: asyncio.Future[None] | None = None
    """Set if it got its outcome while its code still ran. It is done once that has ended."""

    def finish(self, outcome: Outcome, hold: float = 0) -> None:
        """Its code has ended."""
        if self.abandoned is not None:
            return self.abandoned.set_result(None)
        self.hold = hold
        self.outcome.set_result(outcome)

    def abandon(self, outcome: Outcome, hold: float) -> None:
        """Its code goes on, but can start no write. `finish` is still to be called."""
        self.finish(outcome, hold)
        self.abandoned = asyncio.Future()


class Owner(Protocol):
    """The consumer, as its executors see it."""

    specs: Sequence[ControllerSpec]
    timing: Timing
    authority: Authority
    clock: Clock
    changed: Signal


class Executor(Protocol):
    """Where runs happen."""

    @property
    def problem(self) -> str | None: ...
    def workers(self, controller: str) -> int: ...
    def room(self, controller: str) -> int: ...
    def is_full(self, job: Job) -> bool: ...
    def submit(self, job: Job) -> None: ...
    def cancel(self, job: Job, reason: str) -> None: ...

    def tick(self) -> None:
        """Called often, and whenever the consumer's authority changes."""


@dataclass(eq=False)
class WorkerState:
    """The pool's record of one worker. The pool alone writes it."""

    id: int
    lane: "Lane"
    shape: Shape
    pooled: bool
    node: str | None
    """Chosen beforehand, unless it reserves resources and Ray chooses."""
    active_at: float
    """When it last took or finished a run."""
    heard_at: float
    pid: int | None = None
    """Known from its first poll."""
    started_at: float = 0.0
    jobs: dict[int, Job] = field(default_factory=dict)
    held: Counter[str] = field(default_factory=Counter)
    """How many of `jobs` each controller has."""
    waiting: Counter[str] = field(default_factory=Counter)
    """How many of those were last seen using no CPU."""
    load: float = 0.0
    blocked: bool = False
    closing: bool = False
    notice: ExitNotice | None = None
    term: Term | None = None
    """That of its latest grant."""
    granted_until: float = 0.0
    cancels: list[tuple[int, str]] = field(default_factory=list)
    poll: asyncio.Future[None] | None = None
    """Its held poll, which is woken when there is news."""
    dismiss: Callable[[], None] = lambda: None

    @property
    def is_open(self) -> bool:
        """Whether it may be given more runs."""
        return self.pid is not None and not self.closing and not self.blocked

    def wake(self) -> None:
        if self.poll is not None and not self.poll.done():
            self.poll.set_result(None)


class Lane(Protocol):
    """A group of workers, with the runs that wait for them."""

    controller: str | None
    """`None` if controllers share it."""
    workers: list[WorkerState]

    @property
    def is_in_use(self) -> bool: ...
    def add(self, job: Job) -> None: ...
    def remove(self, job: Job) -> bool: ...
    def hand_over(self, worker: WorkerState) -> list[Job]: ...
    def is_spent(self, worker: WorkerState) -> bool: ...

    def takers(self) -> Iterator[WorkerState]:
        """The workers to wake, since they can take what waits."""

    def wanted(self) -> list[tuple[Shape, bool]]:
        """The workers to start now, each as its resources and whether it is a pool actor."""
