"""No turn of a consumer's loop grows with the store."""

from collections import Counter
from types import SimpleNamespace

import pytest

from rayconcile.watch.passes import Passes
from rayconcile.watch.slices import SLICE, Slicer

STEPS_IN_A_SLICE = 10


class Work:
    """Steps that take time on the slicer's clock, each noted with the turn that took it."""

    def __init__(self, clock):
        self.done, self._turns, self._clock = [], Counter(), clock
        self.slicer = Slicer(lambda: len(self.done) * SLICE / STEPS_IN_A_SLICE)

    def step(self, name, *_):
        self.done.append(name)
        self._turns[self._clock()] += 1

    @property
    def longest_turn(self):
        return max(self._turns.values())


@pytest.fixture
def work(clock):
    return Work(clock)


@pytest.fixture
def members():
    return dict.fromkeys(range(500))


@pytest.fixture
def passes(work, members):
    return Passes(SimpleNamespace(active=True, members=members, wake=work.step), work.slicer)


def test_long_jobs_share_one_slice_of_each_turn_and_take_it_in_rotation(clock, work):
    async def job(name):
        async for _ in work.slicer.each(range(200)):
            work.step(name)

    for name in "abcde":
        clock.loop.create_task(job(name))
    clock.advance(1)
    assert len(work.done) == 1000
    assert work.longest_turn <= 2 * STEPS_IN_A_SLICE
    assert set(work.done[:100]) == set("abcde")


def test_a_job_that_is_cancelled_while_it_waits_holds_no_other_up(clock, work):
    async def job():
        async for item in work.slicer.each(range(200)):
            work.step(item)

    tasks = [clock.loop.create_task(job()) for _ in range(3)]
    clock.advance(0.0005)
    tasks[1].cancel()
    clock.advance(1)
    assert work.done.count(199) == 2


def test_a_small_pass_is_taken_at_once(work, passes):
    passes.wake([1, 2], "asked for")
    assert (work.done, passes.is_idle) == ([1, 2], True)


def test_a_large_pass_goes_in_slices_and_survives_changes_to_the_store(
    clock, work, passes, members
):
    passes.wake(members, "a new term")
    members.clear()
    clock.advance(1)
    assert (work.done, passes.is_idle) == (list(range(500)), True)
    assert work.longest_turn <= 2 * STEPS_IN_A_SLICE


def test_a_fresh_change_does_not_wait_behind_a_large_pass(clock, work, passes, members):
    passes.wake(members, "a new term")
    passes.wake(["fresh"], "changed")
    clock.advance(1)
    assert work.done.index("fresh") <= 2 * STEPS_IN_A_SLICE


def test_a_cancelled_pass_takes_no_further_step_and_the_next_is_whole(clock, work, passes, members):
    passes.wake(members, "a new term")
    passes.broadcast("a change")
    passes.cancel()
    before = len(work.done)
    clock.advance(60)
    assert len(work.done) == before < 500
    passes.wake(members, "a new term")
    clock.advance(1)
    assert work.done[before:] == list(members)


def test_a_burst_of_broadcasts_costs_one_pass(clock, work, passes, members):
    for _ in range(100):
        passes.broadcast("a change")
    clock.advance(60)
    assert work.done == list(members)
