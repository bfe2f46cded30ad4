"""Runs in the consumer's own process. One that will not stop can only be abandoned."""

import asyncio
import functools
import os
from collections.abc import Callable

from rayconcile.execute.runners import Runners
from rayconcile.execute.state import Job, Owner
from rayconcile.execute.watchdog import abandon
from rayconcile.reconcile.run import Outcome
from rayconcile.reconcile.ticket import Ticket


class InlineExecutor:
    """The runners' event loop may be the consumer's, or that of another thread."""

    problem = None

    def __init__(self, owner: Owner, runners: Runners, node: str) -> None:
        self._owner, self._runners, self._place = owner, runners, (node, os.getpid())
        self._concurrency = {spec.name: spec.concurrency for spec in owner.specs}
        self._grace = runners.plan.settings.cancel_grace
        self._tickets: dict[Job, Ticket] = {}
        loop = asyncio.get_running_loop()
        apart = runners.loop is not loop
        self._there = runners.loop.call_soon_threadsafe if apart else loop.call_soon
        self._here: Callable[..., object] = loop.call_soon_threadsafe if apart else loop.call_soon
        runners.open()

    def workers(self, controller: str) -> int:
        return 0

    def room(self, controller: str) -> int:
        return self._concurrency[controller]

    def is_full(self, job: Job) -> bool:
        return False

    def submit(self, job: Job) -> None:
        job.place = self._place
        self._tickets[job] = ticket = Ticket(self._owner.authority, job.term, self._owner.timing)
        done = functools.partial(self._here, self._finish, job, ticket)
        self._there(self._runners.start, job.controller, job.run, ticket, done)

    def cancel(self, job: Job, reason: str) -> None:
        if job in self._tickets and job.cancelled is None:
            job.cancelled = reason
            self._tickets[job].stop(reason)
            self._there(self._tickets[job].interrupt)

    def tick(self) -> None:
        now = self._owner.clock()
        for job, ticket in list(self._tickets.items()):
            # A run that has no task has ended, or has yet to start on a loop that is blocked.
            overdue = (ticket.task or job.cancelled) and ticket.is_overdue(now, self._grace)
            # A blocked loop never hears the answer to a write, so only its deadline counts.
            if overdue and max(ticket.writes[:], default=now) <= now:
                del self._tickets[job]
                job.abandon(abandon(job.run.id, ticket), ticket.unanswered())

    def _finish(self, job: Job, ticket: Ticket, outcome: Outcome) -> None:
        self._tickets.pop(job, None)
        job.finish(outcome, ticket.unanswered())
