"""Runs in the consumer's own process. One that will not stop can only be abandoned."""

import asyncio
import contextvars
import functools
import logging
import os
from collections import deque
from collections.abc import Callable

from rayconcile.execute.pacing import SAMPLE_EVERY, Pacer
from rayconcile.execute.runners import Runners
from rayconcile.execute.state import Job, Owner
from rayconcile.execute.watchdog import abandon
from rayconcile.reconcile.handlers import plain_purposes
from rayconcile.reconcile.meter import ThreadMeter, current_meter
from rayconcile.reconcile.run import Outcome
from rayconcile.reconcile.ticket import Ticket

_STILL_COMPUTES = (
    "an abandoned run still computes, so fewer plain handlers start, and none once about twelve "
    "do; restart the replica if it never ends"
)
log = logging.getLogger("rayconcile")


class InlineExecutor:
    """The runners' event loop may be the consumer's, or that of another thread."""

    problem = None

    def __init__(self, owner: Owner, runners: Runners, node: str) -> None:
        self._owner, self._runners, self._place = owner, runners, (node, os.getpid())
        self._concurrency = {spec.name: spec.concurrency for spec in owner.specs}
        self._grace = runners.plan.settings.cancel_grace
        self._tickets: dict[Job, Ticket] = {}
        self._plain = {spec.name: plain_purposes(spec) for spec in owner.specs}
        self._pacer = Pacer(owner.clock)
        self._waiting = {spec.name: deque[Job]() for spec in owner.specs}
        """Plain runs that came though there was no room, as from an author's own consumer."""
        self._recheck: asyncio.TimerHandle | None = None
        loop = asyncio.get_running_loop()
        apart = runners.loop is not loop
        self._there = runners.loop.call_soon_threadsafe if apart else loop.call_soon
        self._here: Callable[..., object] = loop.call_soon_threadsafe if apart else loop.call_soon
        runners.open()

    def workers(self, controller: str) -> int:
        return 0

    def room(self, controller: str) -> int:
        if "reconcile" not in self._plain[controller]:
            return self._concurrency[controller]
        return self._paced_room(controller) - len(self._waiting[controller])

    def is_full(self, job: Job) -> bool:
        return False

    def submit(self, job: Job) -> None:
        if job.run.purpose in self._plain[job.controller]:
            self._waiting[job.controller].append(job)
            self._start_waiting()
        else:
            self._start(job, None)

    def cancel(self, job: Job, reason: str) -> None:
        if job.place is None and job.cancelled is None:
            job.cancelled = reason
            self._waiting[job.controller].remove(job)
            job.finish(Outcome(job.run.id, "cancelled"))
        elif job in self._tickets and job.cancelled is None:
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
                # It stays with the pacer, since its thread still takes the interpreter lock.
                del self._tickets[job]
                job.abandon(abandon(job.run.id, ticket), ticket.unanswered())
                if self._pacer.is_computing(job):
                    log.warning(_STILL_COMPUTES, extra={"controller": job.controller})

    def _paced_room(self, controller: str) -> int:
        room = self._pacer.room(controller)
        if room <= len(self._waiting[controller]) and self._recheck is None:
            # Nothing tells when a thread turns from computing to waiting.
            self._recheck = asyncio.get_running_loop().call_later(SAMPLE_EVERY, self._look_again)
        return room

    def _look_again(self) -> None:
        self._recheck = None
        self._start_waiting()
        self._owner.changed()

    def _start_waiting(self) -> None:
        for controller, jobs in self._waiting.items():
            while jobs and self._paced_room(controller) > 0:
                self._pacer.add(jobs[0], controller, meter := ThreadMeter())
                self._start(jobs.popleft(), meter)

    def _start(self, job: Job, meter: ThreadMeter | None) -> None:
        job.place = self._place
        self._tickets[job] = ticket = Ticket(self._owner.authority, job.term, self._owner.timing)
        done = functools.partial(self._here, self._finish, job, ticket)
        context = contextvars.copy_context()
        context.run(current_meter.set, meter)
        self._there(self._runners.start, job.controller, job.run, ticket, done, context=context)

    def _finish(self, job: Job, ticket: Ticket, outcome: Outcome) -> None:
        self._tickets.pop(job, None)
        self._pacer.remove(job)
        job.finish(outcome, ticket.unanswered())
        self._start_waiting()
