"""A worker's loop. Runs share an event loop in one thread, while this thread talks to the consumer
and keeps watch, so that a blocked loop stops neither heartbeats nor the watchdog.
"""

import contextlib
import logging
import os
import threading
import time
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import replace
from typing import Protocol

from rayconcile.clock import Clock, now
from rayconcile.errors import RayconcileError
from rayconcile.execute.messages import ExitNotice, Orders, Poll, Report
from rayconcile.execute.runners import Runners
from rayconcile.execute.watchdog import Watchdog, abandon
from rayconcile.leader.grant import Authority, Timing
from rayconcile.reconcile.run import Outcome, Run
from rayconcile.reconcile.ticket import DEPOSED, LAPSED, Ticket

_TICK = 0.02
"""How soon a worker notices that its runs only wait, and so asks for more."""
_IDLE_SHARE = 0.15
"""Below this share of a CPU, they only wait."""
_REPORT_WITHIN = 0.25
"""Finished runs are reported together, when half are done or this long has passed."""

log = logging.getLogger("rayconcile")


class Link(Protocol):
    def poll(self, poll: Poll, report: Report | None) -> Future[Orders]: ...
    def report(self, report: Report) -> Future[None]: ...


class Process:
    """All that the loop's rules need of the operating system."""

    clock: Clock = staticmethod(now)
    cpu: Clock = staticmethod(time.process_time)
    tick = _TICK
    threaded = True

    def __init__(self) -> None:
        self.woken = threading.Event()

    def wake(self) -> None:
        self.woken.set()

    def exit(self, last_words: Future[None] | None) -> None:
        with contextlib.suppress(Exception):
            if last_words is not None:
                last_words.result(1)
        os._exit(1)


class WorkerLoop:
    def __init__(
        self, runners: Runners, link: Link, poll: Poll, process: Process | None = None
    ) -> None:
        self._runners, self._link, self._poll = runners, link, poll
        self._process = process = process or Process()
        settings, self._clock = runners.plan.settings, process.clock
        self._timing, self._authority = Timing.of(settings), Authority(process.clock)
        self._tickets: dict[int, Ticket] = {}
        self._controllers: dict[int, str] = {}
        self._watchdog = Watchdog(runners.loop, self._tickets, settings.cancel_grace)
        # The two threads meet only in these deques, whose operations are atomic.
        self._unstarted: deque[tuple[str, Run, Ticket]] = deque()
        self._finished: deque[Outcome] = deque()
        self._waiting = 0
        """How many runs were last seen waiting. No report waits for them."""
        self._answer: Future[Orders] | None = None
        self._ended = False
        self._unanswered_until = 0.0
        """For runs that have been reported, since a notice can arrive where a report did not."""
        self._failure: BaseException | None = None
        self._told = Report(poll.worker)
        self._handlers_cpu = Counter(runners.cpu())
        self._restart_meters()
        self._ask(None)

    def serve(self) -> None:
        while (pause := self.step()) is not None:
            self._process.woken.wait(pause)
            self._process.woken.clear()
        if self._failure is not None:
            raise RayconcileError(f"the worker lost its consumer: {self._failure!r}")

    def step(self) -> float | None:
        """Do what is due. Says how long to wait unless woken, or `None` once it has ended."""
        if self._answer is not None and self._answer.done():
            self._obey(self._answer)
        if self._half_are_done():
            self._report()
        if self._tickets and self._clock() - self._ticked_at >= self._process.tick:
            self._tick()
        if self._tickets:
            return self._process.tick
        return None if self._ended else self._timing.hold

    def _half_are_done(self) -> bool:
        busy = len(self._tickets) - self._waiting
        return len(self._finished) >= max(1, (busy or self._waiting) / 2)

    def _ask(self, report: Report | None) -> None:
        self._asked_at = self._clock()
        self._answer = self._link.poll(self._poll, report)
        self._answer.add_done_callback(lambda _: self._process.wake())

    def _obey(self, answer: Future[Orders]) -> None:
        self._failure = self._failure or answer.exception()
        orders = Orders(None, end=True) if self._failure else answer.result()
        self._authority.accept(orders.grant, self._asked_at)
        if orders.grant is None:
            self._stop_all(DEPOSED)
        if not self._tickets:
            self._restart_meters()
        patient = self._process.threaded
        for batch in orders.batches:
            for run in batch.runs:
                ticket = Ticket(self._authority, batch.term, self._timing, patient)
                self._tickets[run.id], self._controllers[run.id] = ticket, batch.controller
                self._unstarted.append((batch.controller, run, ticket))
        if orders.batches:
            self._runners.loop.call_soon_threadsafe(self._start_next)
        for run_id, reason in orders.cancels:
            self._stop(run_id, reason)
        self._answer, self._ended = None, orders.end
        # With new runs in hand, the next poll waits to carry their report, which halves the calls.
        if not orders.end and not orders.batches:
            self._ask(None)

    def _start_next(self) -> None:
        # One for each turn of the loop, so that those behind a blocker can be given back.
        with contextlib.suppress(IndexError):
            self._runners.start(*self._unstarted.popleft(), self._finish)
            self._runners.loop.call_soon(self._start_next)

    def _finish(self, outcome: Outcome) -> None:
        self._finished.append(outcome)
        if self._half_are_done():
            self._process.wake()

    def _stop(self, run_id: int, reason: str) -> None:
        if (ticket := self._tickets.get(run_id)) is not None and not ticket.interrupted:
            ticket.stop(reason)
            self._runners.loop.call_soon_threadsafe(ticket.interrupt)

    def _stop_all(self, reason: str) -> None:
        for run_id in self._tickets:
            self._stop(run_id, reason)

    def _restart_meters(self) -> None:
        self._reported_at = self._ticked_at = self._clock()
        self._cpu_reported = self._cpu_ticked = self._process.cpu()
        self._finished_ticked = 0

    def _tick(self) -> None:
        now, cpu, watchdog = self._clock(), self._process.cpu(), self._watchdog
        elapsed, finished = now - self._ticked_at, len(self._finished)
        watchdog.ping(elapsed)
        quiet = cpu - self._cpu_ticked < _IDLE_SHARE * elapsed and finished == self._finished_ticked
        idle = quiet and not watchdog.silent_for and not self._unstarted
        self._ticked_at, self._cpu_ticked, self._finished_ticked = now, cpu, finished
        if self._answer is not None and not self._answer.done():
            self._mind_silence(now - self._asked_at)
        owed = bool(finished) or (self._answer is None and not self._ended)
        if idle and (finished or self._waiting < len(self._tickets)):
            self._report(idle=True)
        elif (
            (owed and now - self._reported_at >= _REPORT_WITHIN)
            or watchdog.blocked != self._told.blocked
            or (watchdog.blocked and self._unstarted)
        ):
            self._report()
        stuck = watchdog.stuck(now)
        if (notice := watchdog.notice(stuck, now)) is not None:
            self._exit(notice)
        elif newly := [run_id for run_id in stuck if not self._tickets[run_id].abandoned]:
            # Their neighbours may run for hours, and no slot or shard must wait for those.
            self._report(abandoned=tuple(abandon(one, self._tickets[one]) for one in newly))

    def _mind_silence(self, silence: float) -> None:
        """The consumer will give these runs to another worker, so they must stop before then."""
        if self._authority.lapsed and silence > 2 * self._timing.hold:
            self._stop_all(LAPSED)
        if silence > self._timing.silence * 0.95:
            log.error("a worker heard nothing from its consumer for %.0fs, and ends", silence)
            self._process.exit(None)

    def _exit(self, notice: ExitNotice) -> None:
        self._authority.accept(None, 0)
        # Measured only now that no further write can start.
        waits = [ticket.unanswered() for ticket in self._tickets.values()]
        notice = replace(notice, unanswered=max(0, self._unanswered_until - self._clock(), *waits))
        self._process.exit(self._link.report(Report(self._poll.worker, notice=notice)))

    def _report(self, idle: bool = False, abandoned: tuple[Outcome, ...] = ()) -> None:
        cpu, elapsed = self._process.cpu() - self._cpu_reported, self._clock() - self._reported_at
        used = self._cpu_by_controller(cpu)
        outcomes = tuple(self._finished.popleft() for _ in range(len(self._finished)))
        unanswered = {one.run_id: self._tickets[one.run_id].unanswered() for one in abandoned}
        unanswered |= {one.run_id: self._drop(one.run_id).unanswered() for one in outcomes}
        holders = self._watchdog.holders() if self._watchdog.blocked else []
        given_back = []
        with contextlib.suppress(IndexError):
            while self._watchdog.blocked:
                given_back.append(self._unstarted.pop()[1].id)
                self._drop(given_back[-1])
        self._waiting = len(self._tickets) if idle else min(self._waiting, len(self._tickets))
        self._told = Report(
            self._poll.worker,
            outcomes,
            {run_id: seconds for run_id, seconds in unanswered.items() if seconds},
            used,
            cpu / elapsed if elapsed else 0,
            idle,
            self._watchdog.blocked,
            self._controllers[holders[0]] if holders else None,
            tuple(given_back),
            abandoned,
            bool(abandoned) or self._told.closing,
        )
        self._reported_at, self._finished_ticked = self._clock(), -len(outcomes)
        self._cpu_reported += cpu
        if self._answer is None and not self._ended:
            self._ask(self._told)
        else:
            self._link.report(self._told).add_done_callback(self._delivered)

    def _cpu_by_controller(self, total: float) -> dict[str, float]:
        """A controller that is alone is charged for its threads and child tasks too."""
        before, self._handlers_cpu = self._handlers_cpu, Counter(self._runners.cpu())
        present = dict.fromkeys(self._controllers.values(), total)
        if len(present) == 1:
            return present
        return {name: self._handlers_cpu[name] - before[name] for name in present}

    def _drop(self, run_id: int) -> Ticket:
        del self._controllers[run_id]
        ticket = self._tickets.pop(run_id)
        self._unanswered_until = max(self._unanswered_until, self._clock() + ticket.unanswered())
        return ticket

    def _delivered(self, sent: Future[None]) -> None:
        # The consumer would wait for a lost outcome for ever. A failed worker it understands.
        self._failure = self._failure or sent.exception()
