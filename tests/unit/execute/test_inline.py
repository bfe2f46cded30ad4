"""When a run in the consumer's own process starts and is abandoned. The test plays the runs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from rayconcile.api.plan import Finalizer
from rayconcile.api.settings import Settings
from rayconcile.errors import RunCancelled
from rayconcile.execute.inline import InlineExecutor
from rayconcile.execute.signal import Signal
from rayconcile.reconcile.run import Outcome

GRACE = Settings().cancel_grace


@pytest.fixture
def executor_for(clock, timing, authority):
    def make(specs, start):
        facts = {"specs": specs, "timing": timing, "authority": authority, "clock": clock}
        plan = SimpleNamespace(settings=Settings())
        runners = SimpleNamespace(plan=plan, loop=clock.loop, open=dict, start=start)
        return InlineExecutor(SimpleNamespace(changed=Signal(), **facts), runners, "one")

    return make


@pytest.fixture
def run(clock, executor_for, specs_of, new_job):
    def start(controller, given, ticket, done):
        # A future stands in for the task, and the run goes on though it is cancelled.
        ticket.task = clock.loop.create_future()
        run.ticket, run.done = ticket, done

    def after(seconds):
        clock.advance(seconds)
        executor.tick()
        return job.abandoned

    executor = executor_for(specs_of(a={}), start)
    executor.submit(job := new_job())
    run = SimpleNamespace(job=job, after=after, cancel=lambda: executor.cancel(job, "it moved"))
    clock.advance()
    return run


def test_only_a_run_that_was_told_to_stop_is_abandoned_and_only_after_its_grace(run):
    assert run.after(3600) is None
    run.cancel()
    assert run.after(GRACE - 0.1) is None
    assert not run.after(0.2).done()
    assert run.job.outcome.result().verdict == "cancelled"
    run.done(Outcome(run.job.run.id, "done"))
    assert run.after(0.1).done()
    assert run.job.outcome.result().verdict == "cancelled"


def test_a_timeout_counts_though_the_loop_is_blocked_and_is_never_excused(clock, run):
    permit, run.ticket.deadline = run.ticket.permit(), clock()
    assert run.after(GRACE + 0.1) is not None
    assert run.job.outcome.result().timed_out
    run.ticket.excuse_timeout()
    with pytest.raises(RunCancelled):
        run.ticket.permit()
    with pytest.raises(RunCancelled), permit.sending():
        pass


def test_a_write_in_flight_is_waited_for_until_it_can_no_longer_land(run):
    permit = run.ticket.permit()
    with permit.sending():
        run.cancel()
        assert run.after(permit.seconds) is None
        assert run.after(1) is not None


def test_a_run_that_ended_well_and_waits_for_its_tracked_work_is_not_abandoned(run):
    run.ticket.task = None
    run.ticket.stop("the run has ended")
    assert run.after(2 * GRACE) is None


def test_plain_runs_that_come_with_no_room_wait_and_can_be_cancelled(
    clock, executor_for, specs_of, new_job
):
    ends = []
    executor = executor_for(specs_of(a={}), lambda *given: ends.append(given[-1]))
    jobs = [new_job() for _ in range(executor.room("a") + 2)]
    for job in jobs:
        executor.submit(job)
    *started, cancelled, last = jobs
    assert [job for job in jobs if job.place] == started
    assert executor.room("a") <= 0

    executor.cancel(cancelled, "it moved")
    assert cancelled.outcome.result().verdict == "cancelled"
    clock.advance()
    ends[0](Outcome(started[0].run.id, "done"))
    clock.advance()
    assert [job for job in jobs if job.place] == [*started, last]


class AsyncClass:
    async def reconcile(self, obj, ctx): ...


class PlainClass:
    def reconcile(self, obj, ctx): ...


@pytest.mark.parametrize(
    ("handler", "purpose", "paced"),
    [
        (PlainClass, "reconcile", True),
        (PlainClass, "attach", False),
        (AsyncClass, "reconcile", False),
        (AsyncClass().reconcile, "reconcile", False),
        (AsyncClass, "finalize", True),
        (AsyncClass, "depart", True),
    ],
)
def test_only_runs_that_call_a_plain_handler_are_paced(
    executor_for, specs_of, new_job, handler, purpose, paced
):
    (spec,) = specs_of(a={"finalizers": [Finalizer("example.com/a", print)], "deleted": [print]})
    executor = executor_for([replace(spec, handler=handler)], lambda *_: None)
    jobs = [new_job() for _ in range(50)]
    for job in jobs:
        job.run = job.run._replace(purpose=purpose)
        executor.submit(job)
    assert (jobs[-1].place is None) == paced
