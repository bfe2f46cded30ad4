"""The pool, with workers that the test plays by hand."""

from types import SimpleNamespace

import pytest

from rayconcile.execute.messages import ExitNotice, Poll, Report
from rayconcile.execute.nodes import Node
from rayconcile.execute.pool import Ending, WorkerPool
from rayconcile.execute.signal import Signal
from rayconcile.reconcile.run import Outcome


class Worker:
    def __init__(self, bench, state, ended):
        self.bench, self.state, self.ended = bench, state, ended
        self.dismissed = False

    def dismiss(self):
        self.dismissed = True

    def begin_poll(self, **report):
        poll = Poll(self.state.id, self.state.node or "one", 100 + self.state.id)
        report = Report(self.state.id, **report) if report else None
        task = self.bench.clock.loop.create_task(self.bench.pool.poll(poll, report))
        self.bench.clock.advance()
        return task

    def poll(self, **report):
        task = self.begin_poll(**report)
        while not task.done():
            self.bench.clock.advance(0.01)
        return task.result()

    def report(self, **report):
        self.bench.pool.report(Report(self.state.id, **report))


class Bench:
    """Also the pool's launcher."""

    def __init__(self, owner, nodes):
        self.clock, self.workers = owner.clock, []
        self.pool = WorkerPool(owner, self, nodes)
        self.pool.tick()

    def launch(self, worker, avoid, ended):
        self.workers.append(Worker(self, worker, ended))
        return self.workers[-1].dismiss

    def run_for(self, seconds):
        for _ in range(round(seconds * 10)):
            self.clock.advance(0.1)
            self.pool.tick()

    def start(self, *jobs):
        """On the first worker, which says that its runs only wait until it has them all."""
        worker = self.workers[0]
        for job in jobs:
            self.pool.submit(job)
        for _ in jobs:
            if not all(job.place for job in jobs):
                worker.orders = worker.poll(idle=True)
        assert all(job.place for job in jobs)
        return worker


@pytest.fixture
def bench(clock, timing, authority, nodes, specs_of):
    specs = specs_of(a={}, b={}, big={"resources": {"cpu": 1}})
    facts = {"specs": specs, "timing": timing, "authority": authority, "clock": clock}
    return Bench(SimpleNamespace(changed=Signal(), **facts), nodes)


def test_controllers_share_one_worker_that_is_there_before_their_first_run(bench, new_job):
    assert len(bench.workers) == 1
    bench.start(new_job("a"), new_job("b"))
    assert len(bench.workers) == 1


def test_a_held_poll_is_answered_as_soon_as_there_is_a_run(clock, bench, new_job):
    poll = bench.workers[0].begin_poll()
    assert not poll.done()
    bench.pool.submit(job := new_job())
    clock.advance()
    assert [batch.runs for batch in poll.result().batches] == [(job.run,)]


def test_no_run_is_handed_over_without_a_grant(clock, bench, new_job, authority):
    bench.pool.submit(job := new_job())
    authority.accept(None, clock())
    orders = bench.workers[0].poll()
    assert (orders.grant, orders.batches, job.place) == (None, (), None)


def test_a_worker_hears_at_once_that_the_term_is_over(clock, bench, new_job, authority):
    poll = bench.start(new_job()).begin_poll()
    authority.accept(None, clock())
    bench.pool.tick()
    clock.advance()
    assert poll.result().grant is None


def test_a_run_that_has_not_started_is_cancelled_on_the_spot(bench, new_job):
    bench.pool.submit(job := new_job())
    bench.pool.cancel(job, "its object changed")
    assert job.outcome.result().verdict == "cancelled"
    assert bench.workers[0].poll().batches == ()


def test_a_cancelled_run_that_has_started_ends_only_when_its_worker_says_so(bench, new_job):
    worker = bench.start(job := new_job())
    bench.pool.cancel(job, "its object changed")
    assert worker.poll().cancels == ((job.run.id, "its object changed"),)
    assert not job.outcome.done()
    worker.report(outcomes=(Outcome(job.run.id, "cancelled"),), unanswered={job.run.id: 3})
    assert (job.outcome.result().verdict, job.hold) == ("cancelled", 3)


def test_a_run_that_is_given_back_counts_as_never_started(bench, new_job):
    bench.start(job := new_job()).report(given_back=(job.run.id,))
    assert (job.outcome.result().verdict, job.place) == ("cancelled", None)


def test_a_dead_workers_run_is_held_until_its_grant_and_its_writes_have_ended(
    clock, bench, new_job, timing
):
    asked_at, worker = clock(), bench.start(job := new_job())
    worker.ended(Ending("killed"))
    assert clock() + job.hold >= asked_at + worker.orders.grant.seconds + timing.write_margin
    assert job.outcome.result().error == "its worker died: killed"


def test_a_death_among_several_runs_counts_against_none_of_them(bench, new_job):
    jobs = [new_job("a"), new_job("b")]
    bench.start(*jobs).ended(Ending("killed"))
    assert [job.outcome.result().error for job in jobs] == ["", ""]


def test_a_run_is_not_suspected_when_its_node_died(bench, new_job):
    bench.start(job := new_job()).ended(Ending("gone", node_died=True))
    assert (job.outcome.result().error, job.outcome.result().suspect) == ("", False)


def test_an_exit_notice_names_the_culprit_and_shortens_the_hold(bench, new_job):
    worker = bench.start(culprit := new_job("a"), bystander := new_job("b"))
    blame = Outcome(culprit.run.id, "crashed", error="it blocked", suspect=True)
    worker.report(notice=ExitNotice("its event loop was blocked", (blame,), 0.5))
    worker.ended(Ending("exited"))
    spared = bystander.outcome.result()
    assert (culprit.outcome.result(), spared.error, spared.suspect) == (blame, "", False)
    assert (culprit.hold, bystander.hold) == (0.5, 0.5)


def test_a_silent_worker_is_given_up_and_is_told_to_end_if_it_returns(bench, new_job, timing):
    worker = bench.start(job := new_job())
    bench.run_for(timing.silence - 1)
    assert not job.outcome.done()
    bench.run_for(timing.hold + 2)
    assert (job.outcome.result().verdict, worker.dismissed) == ("crashed", True)
    orders = worker.poll(outcomes=(Outcome(job.run.id, "done"),))
    assert (orders.end, orders.grant) == (True, None)


def test_other_controllers_get_a_new_worker_when_one_blocks_the_shared_one(clock, bench, new_job):
    bench.start(new_job("a")).report(blocked=True, blocker="a")
    bench.pool.submit(job := new_job("b"))
    clock.advance()
    assert [batch.runs for batch in bench.workers[1].poll().batches] == [(job.run,)]


def test_workers_that_cannot_start_are_retried_with_a_pause_and_explained(bench):
    bench.workers[0].ended(Ending("no module named boto3"))
    assert (len(bench.workers), bench.pool.problem) == (
        1,
        "a worker could not start: no module named boto3",
    )
    bench.run_for(15)
    bench.workers[1].poll()
    assert bench.pool.problem is None


def test_a_worker_that_waits_for_a_node_that_has_gone_is_started_elsewhere(bench, nodes):
    nodes.update([Node("two", "two", 0, {"CPU": 4})])
    bench.run_for(0.2)
    assert [(one.state.node, one.dismissed) for one in bench.workers] == [
        ("one", True),
        ("two", False),
    ]


def test_a_draining_node_finishes_its_runs_and_gets_no_more(bench, nodes, new_job):
    old = bench.start(running := new_job())
    nodes.update([Node("one", "one", 0, {"CPU": 4}, True), Node("two", "two", 0, {"CPU": 1})])
    bench.run_for(0.2)
    bench.pool.submit(job := new_job())
    assert (old.poll(idle=True).batches, running.outcome.done()) == ((), False)
    bench.workers[1].poll()
    assert job.place[0] == "two"
    assert old.poll(outcomes=(Outcome(running.run.id, "done"),)).end


def test_a_request_that_no_node_can_meet_is_answered_at_once(clock, bench, new_job):
    bench.pool.submit(job := new_job("big", cpu=64))
    clock.advance()
    assert job.outcome.result().verdict == "unschedulable"


@pytest.mark.parametrize(("crashes", "isolated"), [(2, True), (4, False)], ids=["new", "known"])
def test_a_killer_that_is_first_known_when_it_runs_alone_isolates_its_controller(
    bench, new_job, crashes, isolated
):
    shared = bench.workers[0]
    bench.pool.submit(killer := new_job("a", crashes=crashes))
    bench.clock.advance()
    (alone,) = bench.workers[1:]
    alone.poll()
    alone.ended(Ending("exited"))
    assert killer.outcome.result().error == "its worker died: exited"
    bench.pool.submit(later := new_job("a"))
    shared.poll()
    assert (later.place is None) == isolated


def test_an_abandoned_run_has_its_outcome_at_once_and_ends_with_its_worker(bench, new_job):
    worker = bench.start(stuck := new_job(), quick := new_job())
    outcomes = tuple(Outcome(job.run.id, "cancelled") for job in (stuck, quick))
    worker.report(outcomes=outcomes[1:])
    worker.report(abandoned=outcomes, unanswered={stuck.run.id: 3}, closing=True)
    assert (stuck.outcome.result(), stuck.hold, stuck.abandoned.done()) == (outcomes[0], 3, False)
    assert quick.abandoned is None
    worker.ended(Ending("it ended"))
    assert stuck.abandoned.done()
