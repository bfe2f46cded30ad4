"""Lets another thread see how much CPU a run's plain handlers have used so far."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar


class ThreadMeter:
    """It reads zero except on Linux, where one thread can read the CPU clock of another."""

    def __init__(self) -> None:
        self.began = False
        self.in_handler = False
        # One attribute, so that a reader never adds a clock to the wrong offset.
        self._reading: tuple[float, int | None] = (0.0, None)

    @property
    def seconds(self) -> float:
        offset, clock = self._reading
        return offset if clock is None else offset + time.clock_gettime(clock)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Enter it in the handler's thread."""
        if sys.platform == "linux":
            clock = time.pthread_getcpuclockid(threading.get_ident())
            self._reading = (self.seconds - time.clock_gettime(clock), clock)
        self.began = self.in_handler = True
        try:
            yield
        finally:
            self._reading, self.in_handler = (self.seconds, None), False


current_meter = ContextVar[ThreadMeter | None]("current_meter", default=None)
"""That of the run, if its executor paces it."""
