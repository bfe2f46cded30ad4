"""One run from start to end: finalizers, the handler, then status and Events."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rayconcile.api.conditions import condition
from rayconcile.api.context import Context
from rayconcile.api.context.buffer import Buffer, RecordedEvent
from rayconcile.api.plan import ControllerSpec, Handler, Plan
from rayconcile.api.results import FAILED, Requeue, Result, Waiting
from rayconcile.api.tracking import RayWork, Tracker
from rayconcile.children.claims import hide_claims
from rayconcile.children.managers import Managers
from rayconcile.errors import ApiError, RayconcileError, RunCancelled, TerminalError
from rayconcile.kube import codec
from rayconcile.kube.client import Client
from rayconcile.kube.discovery import is_served_in_any_version
from rayconcile.kube.kinds import Endpoint
from rayconcile.model.resource import InvalidObjectError
from rayconcile.observe import tracing
from rayconcile.observe.logs import RunLog, Subject, authors_traceback, described, subject
from rayconcile.reconcile.backend import Home, LiveBackend
from rayconcile.reconcile.change_log import ChangeLog, dotted
from rayconcile.reconcile.events import NAMESPACE_CLOSED, FailureLimiter, post_event, post_events
from rayconcile.reconcile.expiring import Expiring
from rayconcile.reconcile.finalizers import KEPT, Finalizers
from rayconcile.reconcile.handlers import Handlers
from rayconcile.reconcile.lifespan import Lifespan
from rayconcile.reconcile.polling import POLL, next_look
from rayconcile.reconcile.primary import Primary
from rayconcile.reconcile.run import Outcome, Run
from rayconcile.reconcile.shared_reads import SharedReads
from rayconcile.reconcile.ticket import Ticket
from rayconcile.reconcile.writer import Writer
from rayconcile.watch.store import key_of, pack
from rayconcile.watch.written import WriteLog

_WORK_ENDS = 5.0
"""The longest that tracked work holds its object after the run. Ray may not answer for minutes."""
_PRUNE_AGAIN = 1.0
_LONGEST_WAIT_MESSAGE = 1000
log = logging.getLogger("rayconcile")


class Runner:
    """What one process keeps between runs of one controller."""

    def __init__(
        self,
        plan: Plan,
        spec: ControllerSpec,
        client: Client,
        home: Home,
        lifespan: Lifespan,
        ray_work: RayWork | None,
    ) -> None:
        self.lifespan, self._ray_work = lifespan, ray_work
        self.plan, self.spec, self.client, self.home = plan, spec, client, home
        self.handlers = Handlers(spec)
        self.reads = SharedReads()
        self.cached_kinds = set(plan.watched_kinds)
        self.finalizers = Finalizers(plan, spec, client)
        self.managers = Managers.of(plan, spec)
        self.settled_status, self.patched = Expiring[int](), Expiring[str]()
        self.failures, self.held_prunes = FailureLimiter(), FailureLimiter()

    async def perform(self, run: Run, ticket: Ticket) -> Outcome:
        """Never raises. Call it in a task of its own, which the ticket may cancel."""
        ticket.task, tracker = asyncio.current_task(), Tracker(self._ray_work)
        ticket.on_stop = tracker.stop
        try:
            lifecycle = _Lifecycle(self, run, ticket, tracker)
            if run.queued is None:
                return await lifecycle.run()
            with tracing.run_span(run.purpose, self.spec.kind, run.queued, run.attempt) as ended:
                outcome = await lifecycle.run()
                ended(outcome.verdict, outcome.error)
                return outcome
        except BaseException as error:
            # With no outcome, the object would stay locked.
            return Outcome(run.id, "error", error=type(error).__name__)
        finally:
            # Tasks and threads that the handler left behind write nothing more.
            ticket.task = None
            ticket.stop("the run has ended")
            if tracker.endings:
                # So that the object's next run, or its finalizer, does not meet this one's work.
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait(
                        map(asyncio.wrap_future, tracker.endings), timeout=_WORK_ENDS
                    )


class _Lifecycle:
    _primary: Primary
    _backend: LiveBackend

    def __init__(self, runner: Runner, run: Run, ticket: Ticket, tracker: Tracker) -> None:
        self._tracker = tracker
        self._runner, self._spec, self._run, self._ticket = runner, runner.spec, run, ticket
        self._obj = codec.loads(run.body)
        self._subject = Subject(runner.spec.name, str(key_of(self._obj)), ticket.term.number)
        self._subject.note(self._obj)
        writes = WriteLog(runner.cached_kinds, run.writes, key_of(self._obj).uid)
        self._writer = Writer(runner.client, ticket, runner.plan.name, writes, ChangeLog())
        self._buffer = Buffer()
        self._began = self._reconciled = False
        self._held_back = ""
        subject.set(self._subject)

    async def run(self) -> Outcome:
        try:
            result = await self._act()
            if self._reconciled and self._spec.prune and not isinstance(result, Waiting):
                result = await self._prune(result)
            if self._keeps_ready and (result or self._reconciled):
                self._buffer.ready_after(result, self._subject.scrub)
            await self._buffer.flush_status(self._backend.write_status)
            if log.isEnabledFor(logging.DEBUG):
                fields = ", ".join(map(dotted, self._primary.fields))
                log.debug("%s ended%s", self._run.purpose, fields and f", and updated {fields}")
            outcome = await self._outcome_of(result)
        except BaseException as error:
            outcome = self._judge(error)
        if not self._began:
            return outcome
        if outcome.verdict != "cancelled" and (outcome.error or self._buffer.events):
            outcome = await self._wind_up(outcome)
        if outcome.verdict == "cancelled" and self._buffer.events:
            await self._post_parting_events()
        primary, refused = self._primary, self._ticket.refused_writes
        return outcome._replace(
            written=primary.written,
            echoes=tuple(primary.echoes),
            refused_writes=refused,
            writes=tuple(self._writer.log.writes.values()),
            fingerprints=frozenset(self._backend.children.fingerprints),
            held_back=self._held_back,
            changes=tuple(self._writer.changes.writes),
            own_fields=tuple(primary.fields),
        )

    @property
    def _keeps_ready(self) -> bool:
        """An object that has left the selector may be another installation's by now."""
        return self._spec.ready_condition and self._run.purpose in ("reconcile", "finalize")

    async def _outcome_of(self, result: Result) -> Outcome:
        run, runner = self._run, self._runner
        if result is None:
            return Outcome(run.id, "done")
        if isinstance(result, Requeue):
            return Outcome(run.id, "requeue", result.after)
        message = self._subject.scrub(result.message) or result.reason
        if result.reason == FAILED:
            await self._post_failure(FAILED, message)
        after = next_look(result, self._obj, self._spec, runner.plan.settings)
        if run.purpose == "depart" and math.isinf(after):
            after = POLL
        return Outcome(run.id, "waiting", after, waits_for=message[:_LONGEST_WAIT_MESSAGE])

    async def _act(self) -> Result:
        runner = self._runner
        self._ticket.check()
        endpoint, served = await self._endpoint()
        self._primary = primary = Primary(self._obj, endpoint, self._writer, runner.settled_status)
        primary.gone = not served
        self._backend = LiveBackend(
            runner, self._run, primary, self._writer, self._subject, self._buffer
        )
        self._began = True
        for fight in self._run.fights:
            log.warning("%s", fight)
            self._buffer.events.append(RecordedEvent("Fight", fight, warning=True))
        if self._run.purpose == "depart":
            return await self._depart()
        if self._run.reread or self._run.reattach:
            await primary.reread()
        if self._run.reattach:
            await runner.finalizers.reattach(primary, self._run.installation, self._run.own)
        if self._run.purpose == "attach":
            return None
        if self._run.purpose == "finalize":
            return await self._finalize()
        return await self._reconcile()

    async def _endpoint(self) -> tuple[Endpoint, bool]:
        """With `False` for an object that went with its CRD, and is still owed its deleted hook."""
        kind, client = self._spec.kind, self._runner.client
        namespaced, departs = "namespace" in self._obj["metadata"], self._run.purpose == "depart"
        try:
            endpoint = await client.endpoint(kind)
            if endpoint.namespaced != namespaced:
                endpoint = await client.endpoint(kind, fresh=True)
        except ApiError as error:
            if error.status != 404 or not departs:
                raise
            # One that only left the selector outlives a version that is no longer served.
            selective = self._runner.finalizers.is_selective
            if selective and await is_served_in_any_version(kind, client.find):
                raise
            return Endpoint(kind, "", namespaced, False), False
        return endpoint, endpoint.namespaced == namespaced or not departs

    async def _reconcile(self) -> Result:
        primary, before = self._primary, self._primary.obj
        # Before the finalizer, so that an object that fails its model is never written.
        view = self._view()
        await self._runner.finalizers.attach(primary, self._run.installation)
        view = view if primary.obj is before else self._view()
        if primary.gone or primary.terminating:
            return None
        self._reconciled = True
        return await self._call([await self._runner.handlers.reconciler()], view)

    async def _prune(self, result: Result) -> Result:
        if not (unwanted := self._backend.children.unwanted()):
            return result
        # Status first: if the server refuses it, the run has failed, and deletes nothing.
        await self._buffer.flush_status(self._backend.write_status)
        held = await self._backend.children.prune(unwanted, requeued=result is not None)
        if held is None:
            return result
        self._held_back = self._subject.scrub(held.event.message)
        if self._runner.held_prunes.count(self._primary.key.uid):
            log.log(logging.WARNING if held.warning else logging.INFO, "%s", self._held_back)
            self._buffer.events.append(held.event)
        # A change of labels or annotations alone may wake nobody.
        return Requeue(_PRUNE_AGAIN) if held.retry else result

    async def _finalize(self) -> Result:
        finalizers = [] if self._primary.gone else self._spec.own_finalizers(self._primary.obj)
        hooks = [finalizer.handler for finalizer in finalizers]
        if again := await self._call(hooks, self._view(lenient=True)):
            return again
        # Status first: once the finalizer is off, the object may be gone.
        await self._buffer.flush_status(self._backend.write_status)
        await self._runner.finalizers.release(self._primary)
        return None

    async def _depart(self) -> Result:
        primary, run, finalizers = self._primary, self._run, self._runner.finalizers
        last = primary.obj
        if (finalizers.is_selective or run.unfinalized) and not primary.gone:
            await primary.reread()
        else:
            primary.gone = True
        if run.unfinalized and primary.gone:
            log.warning("the API server did not wait for its finalizer, which runs now")
            hooks = [finalizer.handler for finalizer in self._spec.own_finalizers(last)]
            if again := await self._call(hooks, self._view(lenient=True)):
                return again
        owed_its_hook = await finalizers.depart(primary, run.installation, run.own, self._buffer)
        if not owed_its_hook:
            return None
        return await self._call(self._spec.deleted, self._view(lenient=True), not primary.gone)

    def _view(self, lenient: bool = False) -> Any:
        """A copy, since the handler may change what it is given."""
        obj = self._primary.show()
        self._subject.note(obj)
        body = self._run.body if obj is self._obj else pack(obj)
        return self._spec.view(hide_claims(codec.loads(body)), lenient=lenient)

    async def _call(
        self, handlers: Sequence[Handler], view: Any, left_selector: bool = False
    ) -> Result:
        run, ticket, timeout = self._run, self._ticket, self._spec.timeout
        where = {"controller": self._subject.controller, "object": self._subject.object}
        context = Context(
            self._backend,
            self._buffer,
            self._spec.model,
            RunLog(log, where),
            run.event,
            left_selector,
            run.attempt,
            ticket.term.number,
            await self._runner.lifespan.state() if handlers else None,
            self._tracker,
            ticket.term.shard,
        )
        timer = None
        if timeout is not None:
            ticket.deadline = ticket.clock() + timeout
            timer = asyncio.get_running_loop().call_later(timeout, self._time_out)
        try:
            for handler in handlers:
                ticket.check()
                result = await self._runner.handlers.call(handler, view, context, self._buffer)
                if ticket.task is not None and ticket.task.cancelling():
                    # A handler that cancelled its own task has yet to be told.
                    await asyncio.sleep(0)
                if ticket.stopped is not None:
                    raise RunCancelled(ticket.stopped)
                if result is not None:
                    return result
            return None
        finally:
            if timer is not None:
                timer.cancel()
                ticket.deadline = None

    def _time_out(self) -> None:
        self._ticket.stop(f"timed out after {self._spec.timeout:g}s", timed_out=True)
        self._ticket.interrupt()

    def _judge(self, error: BaseException) -> Outcome:
        ticket, run_id = self._ticket, self._run.id
        if ticket.timed_out:
            reason = ticket.stopped or ""
            ticket.excuse_timeout()
            log.error("%s", reason, extra={"trace": authors_traceback(error)})
            return Outcome(run_id, "error", error=reason, timed_out=True)
        # Only the ticket can say so: a handler may raise either kind of cancellation by itself.
        if ticket.stopped is not None:
            log.info("cancelled: %s", ticket.stopped)
            return Outcome(run_id, "cancelled")
        text = described(error)
        if isinstance(error, TerminalError):
            reason = "InvalidObject" if isinstance(error, InvalidObjectError) else "ReconcileFailed"
            self._buffer.events.insert(0, RecordedEvent(reason, text, warning=True))
            log.error("%s; waiting for the object to change", text)
            return Outcome(run_id, "terminal", error=text or type(error).__name__)
        if isinstance(error, ApiError) and error.status == 403 and " cannot " in error.message:
            text += "; declare it with operator.allow, and apply `rayconcile manifests` again"
        trace = authors_traceback(error)
        extra = {"trace": trace} if "\n" in trace else {}
        log.error("attempt %d failed: %s", self._run.attempt, text, extra=extra)
        return Outcome(
            run_id, "error", error.retry_after if isinstance(error, ApiError) else 0, text
        )

    async def _wind_up(self, outcome: Outcome) -> Outcome:
        """Send what is still buffered. A failed run's status is written too."""
        reason = "FinalizerFailed" if self._run.purpose == "finalize" else "ReconcileFailed"
        reason = "FinalizerKept" if outcome.error.startswith(KEPT) else reason
        try:
            outcome = await self._write_last_status(outcome, reason)
            hopeless = self._primary.gone or NAMESPACE_CLOSED in outcome.error
            # A handler may record the error as a Warning of its own before it raises.
            warnings = {event.message for event in self._buffer.events if event.warning}
            told = warnings & {outcome.error, outcome.error.partition(": ")[2]}
            if outcome.verdict == "error" and not hopeless and not told:
                await self._post_failure(reason, outcome.error)
            await self._buffer.flush_events(self._backend.post_events)
        except BaseException as error:
            return self._judge(error)
        return outcome

    async def _write_last_status(self, outcome: Outcome, reason: str) -> Outcome:
        buffer, write = self._buffer, self._backend.write_status
        unready = self._keeps_ready and outcome.error
        if unready:
            buffer.ready_after_error(reason, outcome.error)
        try:
            await buffer.flush_status(write)
        except RayconcileError as error:
            if described(error) != outcome.error:
                log.error("the status was not written: %s", error)
            outcome = outcome._replace(verdict="error", error=outcome.error or described(error))
            # `Ready` must not stay true because the server refuses the rest of the status.
            if unready and buffer.status:
                with contextlib.suppress(RayconcileError):
                    await write({}, {"Ready": condition("Ready", False, reason, outcome.error)})
        return outcome

    async def _post_failure(self, reason: str, message: str) -> None:
        if count := self._runner.failures.count(self._primary.key.uid):
            event, series = RecordedEvent(reason, message, True), f"{self._spec.name} {reason}"
            await post_event(self._writer, self._primary.obj, event, count, series)

    async def _post_parting_events(self) -> None:
        """They must not make the run outlast `cancel_grace`, or it would be abandoned."""
        writer, events = replace(self._writer, parting=True), self._buffer.events
        try:
            async with asyncio.timeout(self._runner.plan.settings.cancel_grace / 2):
                await post_events(writer, self._primary.obj, events, self._subject.scrub)
        except BaseException as error:
            cause = str(error) or "no time was left"
            log.info("%d Events of the cancelled run were not posted: %s", len(events), cause)
