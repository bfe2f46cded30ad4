"""Tells when a worker's event loop is blocked, and when only ending the process stops a run."""

import asyncio
from collections.abc import Mapping

from rayconcile.execute.messages import ExitNotice
from rayconcile.reconcile.run import Outcome
from rayconcile.reconcile.ticket import Ticket

_BLOCKED_AFTER = 0.25
"""Keeps a handler that only computes for a moment from being taken for a blocker."""
_BLOCKER = "it blocked the event loop that other runs share; make the handler a plain def"


class Watchdog:
    """Call it from any thread but the loop's."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, tickets: Mapping[int, Ticket], grace: float
    ) -> None:
        self.silent_for = 0.0
        self._loop, self._tickets, self._grace = loop, tickets, grace
        self._answered = True

    @property
    def blocked(self) -> bool:
        return bool(self._tickets) and self.silent_for >= _BLOCKED_AFTER

    def ping(self, elapsed: float) -> None:
        if self._answered:
            self._answered, self.silent_for = False, 0.0
            self._loop.call_soon_threadsafe(setattr, self, "_answered", True)
        else:
            # Time in which this thread did not run either is no evidence against a handler.
            self.silent_for += min(elapsed, _BLOCKED_AFTER / 2)

    def holders(self) -> list[int]:
        """The run that the loop is executing, if it is executing one."""
        task = asyncio.current_task(self._loop)
        return [i for i, ticket in self._tickets.items() if task and ticket.task is task]

    def stuck(self, now: float) -> list[int]:
        """Runs that were cancelled or timed out, and whose grace has passed."""
        return [
            run_id
            for run_id, ticket in self._tickets.items()
            if ticket.task is not None and ticket.is_overdue(now, self._grace) and not ticket.writes
        ]

    def notice(self, stuck: list[int], now: float) -> ExitNotice | None:
        """Why the process must end now, if it must."""
        if self.silent_for > self._grace and (len(self._tickets) > 1 or stuck):
            culprits, reason = self.holders() or stuck, "its event loop was blocked"
        elif stuck and len(stuck) == len(self._tickets):
            # Only now: a stuck thread harms nobody, and its neighbours deserve to finish.
            culprits, reason = stuck, "a run that was told to stop went on"
        else:
            return None
        return ExitNotice(
            f"{reason} for {self._grace:g}s",
            tuple(_blame(run_id, self._tickets[run_id], now) for run_id in culprits),
            max(ticket.unanswered() for ticket in self._tickets.values()),
        )


def abandon(run_id: int, ticket: Ticket) -> Outcome:
    """Stop waiting for a run that is overdue, and say how it counts."""
    outcome = _blame(run_id, ticket, ticket.clock())
    ticket.abandon()
    return outcome


def _blame(run_id: int, ticket: Ticket, now: float) -> Outcome:
    if ticket.timed_out or (ticket.stopped is None and (ticket.deadline or now) < now):
        error = f"{ticket.stopped or 'timed out'} and did not stop"
        return Outcome(run_id, "crashed", error=error, timed_out=True, suspect=True)
    if ticket.stopped is not None:
        return Outcome(run_id, "cancelled", refused_writes=ticket.refused_writes)
    return Outcome(run_id, "crashed", error=_BLOCKER, suspect=True)
