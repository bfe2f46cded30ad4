"""The worker's loop and its watchdog, with a consumer and runs that the test plays by hand."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from rayconcile.api.settings import Settings
from rayconcile.errors import ApiError, RayconcileError, RunCancelled
from rayconcile.execute.messages import Batch, Orders, Poll
from rayconcile.execute.worker import Process, WorkerLoop
from rayconcile.leader.grant import Grant
from rayconcile.reconcile.run import Outcome, Run
from rayconcile.reconcile.ticket import DEPOSED, LAPSED

GRACE = Settings().cancel_grace


class Bench(Process):
    """The loop's process, its link and its runners, all in one."""

    threaded = False

    def __init__(self, clock, grant):
        super().__init__()
        self.clock, self.loop, self.grant = clock, clock.loop, grant
        self.tickets, self.reports, self.exited, self.answering = {}, [], False, True
        self._done = {}
        self.cpu = lambda: 0.0
        plan = SimpleNamespace(settings=Settings())
        runners = SimpleNamespace(plan=plan, loop=clock.loop, cpu=dict, start=self._start)
        self.worker = WorkerLoop(runners, self, Poll(1, "one", 100), self)

    def poll(self, poll, report):
        self.reports += [report] if report else []
        self.answer, self._asked_at = Future(), self.clock()
        return self.answer

    def report(self, report):
        self.reports.append(report)
        self.delivery = Future()
        return self.delivery

    def exit(self, last_words):
        self.exited = True

    def give(self, *run_ids):
        runs = tuple(Run(run_id, "reconcile", b"{}", "added", 1, False) for run_id in run_ids)
        self.order(batches=(Batch("a", self.grant.term, runs),))

    def order(self, **orders):
        while self.answer.done():
            self.run_for(self.tick)
        self.answer.set_result(Orders(**{"grant": self.grant, **orders}))
        self.worker.step()
        self.clock.advance()

    def finish(self, run_id):
        self._done[run_id](Outcome(run_id, "done"))

    def run_for(self, seconds):
        end = self.clock() + seconds
        while self.clock() < end and not self.exited:
            if self.answering and not self.answer.done() and self.clock() > self._asked_at + 1:
                self.answer.set_result(Orders(self.grant))
            self.clock.advance(self.tick * 1.01)
            self.worker.step()

    @property
    def reported(self):
        return [outcome.run_id for report in self.reports for outcome in report.outcomes]

    def _start(self, controller, run, ticket, done):
        # A future stands in for the task, and the run goes on though it is cancelled.
        ticket.task = self.loop.create_future()
        self.tickets[run.id], self._done[run.id] = ticket, done


@pytest.fixture
def bench(clock, term, timing):
    return Bench(clock, Grant(term, timing.grant))


def test_a_grant_counts_from_when_it_was_asked_for(clock, bench, timing):
    clock.advance(timing.grant + 0.1)
    bench.give(1)
    with pytest.raises(RunCancelled):
        bench.tickets[1].check()


def test_a_long_run_keeps_its_right_to_write_while_polls_are_answered(bench, timing):
    bench.give(1)
    bench.run_for(2 * timing.silence)
    assert bench.tickets[1].permit().seconds > 0
    assert not bench.exited


def test_each_outcome_is_reported_once_and_waits_for_no_slower_run(bench):
    bench.give(1, 2, 3, 4, 5)
    bench.finish(2)
    bench.run_for(2)
    assert bench.reported == [2]


def test_runs_are_said_to_wait_only_while_they_use_no_cpu(clock, bench):
    bench.cpu = clock
    bench.give(1)
    bench.run_for(2)
    assert not any(report.idle for report in bench.reports)
    bench.cpu = lambda spent=clock(): spent  # noqa: B008
    bench.run_for(2)
    assert any(report.idle for report in bench.reports)


def test_an_outcome_says_for_how_long_an_unanswered_write_may_land(bench):
    bench.give(1)
    permit = bench.tickets[1].permit()
    with pytest.raises(ApiError), permit.sending():
        raise ApiError(0, "Unreachable", "the connection was reset")
    bench.finish(1)
    bench.worker.step()
    assert bench.reports[-1].unanswered[1] >= permit.seconds


def test_a_cancel_stops_that_run_alone_and_the_terms_end_stops_all(bench):
    bench.give(1, 2)
    bench.order(cancels=((1, "its object changed"), (99, "it has ended already")))
    assert [one.task.cancelled() for one in bench.tickets.values()] == [True, False]
    bench.order(grant=None)
    assert [one.stopped for one in bench.tickets.values()] == ["its object changed", DEPOSED]


def test_a_worker_whose_consumer_is_silent_stops_its_runs_and_then_ends(bench, timing):
    bench.give(1)
    bench.answering = False
    bench.run_for(timing.grant + 1)
    assert (bench.tickets[1].stopped, bench.exited) == (LAPSED, False)
    # With a write in flight no run counts as stuck, so only the silence can end the process.
    with bench.tickets[1]._sending(3600):
        bench.run_for(timing.silence - timing.grant - 1)
    assert bench.exited


def test_a_report_that_is_lost_fails_the_worker(bench):
    bench.give(1)
    bench.run_for(0.5)
    bench.finish(1)
    bench.worker.step()
    bench.delivery.set_exception(OSError("the connection broke"))
    bench.order()
    with pytest.raises(RayconcileError, match=r"lost its consumer.*the connection broke"):
        bench.worker.serve()


def test_runs_behind_a_blocker_are_given_back(clock, bench):
    bench.give(1)
    clock.loop.freeze(3600)
    bench.give(2, 3)
    bench.run_for(GRACE / 2)
    assert sorted(run_id for report in bench.reports for run_id in report.given_back) == [2, 3]
    assert bench.reports[-1].blocked


def test_a_run_that_will_not_stop_ends_the_process_once_its_neighbours_are_done(bench):
    bench.give(1, 2)
    bench.order(cancels=((1, "its object changed"),))
    bench.run_for(GRACE + 1)
    assert (bench.reports[-1].closing, bench.exited) == (True, False)
    assert [one for report in bench.reports for one in report.abandoned] == [
        Outcome(1, "cancelled")
    ]
    bench.finish(2)
    bench.run_for(1)
    assert (bench.reported, bench.exited) == ([2], True)
    assert bench.reports[-1].notice.culprits == (Outcome(1, "cancelled"),)


def test_an_exit_notice_covers_the_write_of_a_run_whose_report_may_have_been_lost(clock, bench):
    bench.give(1, 2)
    bench.order(cancels=((1, "its object changed"),))
    bench.run_for(GRACE + 1)
    permit = bench.tickets[2].permit()
    may_land_until = clock() + permit.seconds
    with pytest.raises(ApiError), permit.sending():
        raise ApiError(0, "Unreachable", "the connection was reset")
    bench.finish(2)
    bench.run_for(1)
    assert clock() + bench.reports[-1].notice.unanswered >= may_land_until
