"""One run's right to go on, and to write."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator

from rayconcile.errors import ApiError, RunCancelled
from rayconcile.kube.client import Permit
from rayconcile.leader.grant import Authority, Term, Timing

DEPOSED = "this replica no longer leads"
LAPSED = "its grant was not renewed in time"
_BEFORE_STORAGE = re.compile(
    "(Internal error occurred: )?(failed calling webhook|admission webhook|failed to create typed)"
)
"""The server also answers 500 when admission, or reading an applied manifest, stops a write."""
log = logging.getLogger("rayconcile")


class Ticket:
    """Good for one term alone. Any thread may `check` it."""

    def __init__(
        self, authority: Authority, term: Term, timing: Timing, patient: bool = False
    ) -> None:
        """`patient` says that another thread renews the grant, so a lapse can be waited out."""
        self.term, self.clock = term, authority.clock
        self.stopped: str | None = None
        self.stopped_at: float | None = None
        self.deadline: float | None = None
        """When the handler's time is up, for a watchdog to tell if the loop is blocked."""
        self.timed_out = False
        self.refused_writes = 0
        self.interrupted = False
        self.abandoned = False
        self.writes: list[float] = []
        """The deadlines of those that have been sent and not yet answered."""
        self._unanswered_until = 0.0
        self.task: asyncio.Task[object] | None = None
        self.on_stop: Callable[[str], None] | None = None
        """Called in whichever thread stops the run. It must not block."""
        self._authority = authority
        self._timing = timing
        self._patient = patient
        self._interrupt_owed = self._overruled = False

    def stop(self, reason: str, *, timed_out: bool = False) -> None:
        """Refuse its writes from now on. `interrupt`, on the loop, then wakes the run."""
        if self.stopped is None or (self.timed_out and not timed_out):
            self.stopped, self.timed_out = reason, timed_out
            self.stopped_at = self.stopped_at or self.clock()
            if self.on_stop is not None:
                self.on_stop(reason)

    def interrupt(self) -> None:
        # A write that was dropped in mid-air could land after the next run's, so it is seen out.
        self._interrupt_owed = bool(self.writes)
        if self.task is not None and self.stopped is not None and not self.writes:
            self.interrupted = not self.timed_out
            self.task.cancel()

    def is_overdue(self, now: float, grace: float) -> bool:
        """Whether it was stopped or timed out more than `grace` ago."""
        return now - min(self.deadline or now, self.stopped_at or now) > grace

    def abandon(self) -> None:
        """Nobody waits for it any more, so `unanswered` must never grow again."""
        self.abandoned = True
        self.stop(self.stopped or "timed out")

    def excuse_timeout(self) -> None:
        """The handler has stopped, and its status may still be written."""
        if self.timed_out:
            self.stopped = self.stopped_at = self.deadline = None
            self.timed_out = False

    def check(self) -> None:
        if self._patient and self._authority.lapsed:
            self._wait_for_renewal()
        if not self._authority.left(self.term):
            self.stop(LAPSED if self._authority.lapsed else DEPOSED)
        if self.stopped is not None:
            raise RunCancelled(self.stopped)

    def permit(self) -> Permit:
        try:
            self.check()
        except RunCancelled as reason:
            raise self.refuse(str(reason)) from None
        return self._permit()

    @property
    def has_lost_term(self) -> bool:
        lost = self._overruled or self.stopped in (DEPOSED, LAPSED)
        return lost or not self._authority.left(self.term)

    def parting_permit(self) -> Permit:
        """For the Events of a run that was stopped, and whose term goes on."""
        if self.has_lost_term or self.abandoned:
            raise RunCancelled(self.stopped or DEPOSED)
        return self._permit()

    def overrule(self) -> RunCancelled:
        self._overruled = True
        return self.refuse("the API server knows a newer term")

    def _permit(self) -> Permit:
        seconds = self._authority.left(self.term) + self._timing.write_margin
        timeout = seconds - self._timing.drift
        return Permit(timeout, self.term.headers, lambda: self._sending(seconds))

    def unanswered(self) -> float:
        """For how much longer a write that got no answer may land."""
        return max(0.0, max([self._unanswered_until, *self.writes]) - self.clock())

    def refuse(self, reason: str) -> RunCancelled:
        self.stop(reason)
        self.refused_writes += 1
        log.warning("a write of term %d was refused: %s", self.term.number, reason)
        return RunCancelled(reason)

    @contextlib.contextmanager
    def _sending(self, seconds: float) -> Iterator[None]:
        self.writes.append(deadline := self.clock() + seconds)
        try:
            # After the append, since another thread may have abandoned it since its permit.
            if self.abandoned:
                raise self.refuse("its run was abandoned")
            yield
        except BaseException as error:
            if _may_yet_land(error):
                self._unanswered_until = max(self._unanswered_until, deadline)
            raise
        finally:
            self.writes.remove(deadline)
            if self._interrupt_owed:
                asyncio.get_running_loop().call_soon(self.interrupt)

    def _wait_for_renewal(self) -> None:
        # Code that holds the interpreter for seconds keeps the next grant from arriving.
        until = time.monotonic() + self._timing.grant
        while self.stopped is None and self._authority.lapsed and time.monotonic() < until:
            time.sleep(0.01)


def _may_yet_land(error: BaseException) -> bool:
    """Neither a dropped connection nor a 5xx, of a proxy or the server, says what etcd did."""
    if not isinstance(error, ApiError):
        return True
    if error.status >= 500:
        return not _BEFORE_STORAGE.match(error.message)
    return error.status == 0 and error.reason != "NotConnected"
