"""How runs of plain handlers are started, on a model of one interpreter lock."""

import random
from dataclasses import dataclass

import pytest

from rayconcile.execute.pacing import MOST_COMPUTING, Pacer

TURN = 0.005


@dataclass(eq=False)
class Thread:
    """It waits, and then computes. It is its own meter."""

    wait: float = 0
    cpu: float = 0
    polls: float = 0
    """While it waits, it uses 2 ms of CPU every so many seconds."""
    controller: str = "a"
    seconds: float = 0
    began: bool = True
    in_handler: bool = True


class Interpreter:
    def __init__(self, seed=0, cores=1, share=1.0):
        """`cores` is how many threads can compute at once, and `share` how much they get."""
        self.now, self.most_computing, self.running = 0.0, 0, []
        self._pacer = Pacer(lambda: self.now)
        self._chance, self._cores, self._share = random.Random(seed), cores, share

    def run(self, threads, until=None):
        """Until all have ended, or for `until` seconds. Returns how long it took."""
        began, queue = self.now, list(threads)
        while self.now - began < until if until else queue or set(threads) & set(self.running):
            assert self.now - began < 1000
            while queue and self._pacer.room(queue[0].controller) > 0:
                self.running.append(thread := queue.pop(0))
                self._pacer.add(thread, thread.controller, thread)
            self._turn()
        return self.now - began

    def _turn(self):
        self.now += TURN
        computing = [one for one in self.running if one.wait <= 0 and one.seconds < one.cpu]
        self.most_computing = max(self.most_computing, len(computing))
        if self._chance.random() < self._share:
            for one in self._chance.sample(computing, min(self._cores, len(computing))):
                one.seconds += TURN
        for one in list(self.running):
            if one.polls and self._chance.random() < TURN / one.polls:
                one.seconds += 0.002
            one.wait -= TURN
            if one.wait <= 0 and one.seconds >= one.cpu:
                self.running.remove(one)
                self._pacer.remove(one)


def threads(count, **facts):
    return [Thread(**facts) for _ in range(count)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("share", [1, 0.5])
def test_few_compute_at_once_and_the_cpu_stays_busy(seed, share):
    interpreter = Interpreter(seed, share=share)
    assert interpreter.run(threads(100, cpu=0.3)) < 33 / share
    assert interpreter.most_computing <= 3 * MOST_COMPUTING


def test_those_that_wait_overlap():
    assert Interpreter().run(threads(128, wait=1)) < 2.5
    assert Interpreter().run(threads(128, wait=60)) < 70


@pytest.mark.parametrize(("count", "every"), [(15, 0.1), (75, 0.5)])
def test_those_that_poll_overlap_while_they_use_under_a_third_of_a_core(count, every):
    interpreter = Interpreter()
    for thread in threads(count, wait=3600, polls=every):
        interpreter.run([thread], until=2)
    assert len(interpreter.running) == count


def test_those_that_wait_and_then_compute_are_spread_out():
    interpreter = Interpreter()
    assert interpreter.run(threads(100, wait=1, cpu=0.3)) < 40
    assert interpreter.most_computing <= 24


def test_light_runs_do_not_open_the_way_for_a_crowd_of_heavy_ones():
    interpreter = Interpreter()
    assert interpreter.run(threads(1000)) < 1
    interpreter.run(threads(100, cpu=0.3))
    assert interpreter.most_computing <= 32


def test_a_few_long_computations_hold_up_no_other_run():
    interpreter = Interpreter()
    interpreter.run(threads(2 * MOST_COMPUTING, cpu=3600), until=30)
    assert len(interpreter.running) == 2 * MOST_COMPUTING
    assert interpreter.run(threads(100, wait=1)) < 10


def test_long_computations_do_not_pile_up_or_starve_another_controller():
    interpreter = Interpreter()
    interpreter.run(threads(100, cpu=3600), until=120)
    assert interpreter.most_computing <= 4 * MOST_COMPUTING
    assert interpreter.run(threads(10, controller="b")) < 1


@pytest.mark.parametrize("cpu", [0.3, 3])
def test_native_code_gets_every_core(cpu):
    assert Interpreter(cores=16).run(threads(160, cpu=cpu)) < 13 * cpu


def test_runs_that_stall_before_their_handler_hold_others_up_only_briefly():
    interpreter = Interpreter()
    interpreter.run(threads(1))
    interpreter.run(threads(16, wait=3600, began=False, in_handler=False), until=0.1)
    assert interpreter.run(threads(10)) < 2


def test_runs_do_not_gather_behind_a_lifespan_that_is_slow_to_start():
    interpreter = Interpreter()
    interpreter.run(threads(100, wait=3600, began=False, in_handler=False), until=60)
    assert len(interpreter.running) <= MOST_COMPUTING
