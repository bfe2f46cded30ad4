"""Carries each Ray process's metrics to the driver.

They wait in Ray's head, so that none is lost with a consumer, and no consumer's loop pays for them.
"""

import asyncio
import atexit
import contextlib
import functools
import logging
import pickle
import threading
import time

from rayconcile.backends.ray import job_store
from rayconcile.observe import request_metrics
from rayconcile.observe.combiner import Combiner
from rayconcile.observe.reader import REPORT_WITHIN, Reader, Reading

_EVERY = 1.0
_CPU_SHARE = 0.02
"""A process with very many series is read less often, so that reading takes no more than this."""

log = logging.getLogger("rayconcile")


class _Reporter:
    def __init__(self) -> None:
        self._reader, self._prefix = Reader(), job_store.job_key("metrics/")
        self._unsent: Reading | None = None
        self._lock = threading.Lock()
        self._pause, self._stopped = _EVERY, False
        threading.Thread(target=self._run, name="metrics", daemon=True).start()
        atexit.register(self.stop)

    def stop(self) -> None:
        self._stopped = True
        self._report()

    def _report(self) -> None:
        # What fails is sent again under the same key, and the driver counts it once.
        with self._lock, contextlib.suppress(Exception):
            self._send()
            began = time.thread_time()
            self._unsent = self._reader.read(last=self._stopped)
            self._pause = max(_EVERY, (time.thread_time() - began) / _CPU_SHARE)
            self._send()

    def _send(self) -> None:
        if (reading := self._unsent) is not None:
            name = f"{reading.process}/{reading.number:012}"
            job_store.put(self._prefix + name.encode(), pickle.dumps(reading))
            self._unsent = None

    def _run(self) -> None:
        while True:
            self._report()
            time.sleep(min(self._pause, REPORT_WITHIN))


@functools.cache
def keep_reporting() -> _Reporter:
    """Call it once the author's modules are imported, in any process but the driver."""
    request_metrics.register()
    return _Reporter()


async def collect_readings(combiner: Combiner) -> None:
    prefix = job_store.job_key("metrics/")

    def collect() -> None:
        waiting = job_store.under(prefix)
        combiner.add(pickle.loads(waiting[key]) for key in sorted(waiting))
        for key in waiting:
            job_store.delete(key)

    while True:
        await asyncio.sleep(_EVERY)
        try:
            await asyncio.to_thread(collect)
        except Exception as error:
            log.debug("the workers' metrics were not fetched, and will be next time: %r", error)
