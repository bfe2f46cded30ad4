"""Virtual time, and the pieces that a pool or a lane is given."""

import asyncio
import itertools

import pytest

from rayconcile.api.plan import ControllerSpec
from rayconcile.api.settings import Settings
from rayconcile.execute.nodes import Node, Nodes
from rayconcile.execute.state import Job
from rayconcile.kube.kinds import Kind
from rayconcile.leader.grant import Authority, Grant, Term, Timing
from rayconcile.model.quantities import shape_of
from rayconcile.reconcile.run import Run

from ...simulation.loop import Process, Timeline


class Clock:
    """It moves only when told to. Its loop counts as running throughout the test."""

    def __init__(self):
        self.timeline = Timeline()
        self.loop = Process(self.timeline, "test")
        asyncio._set_running_loop(self.loop)

    def __call__(self):
        return self.loop.time()

    def advance(self, seconds=0.002):
        """By default, just long enough for what is ready to run."""
        self.timeline.advance(seconds)
        asyncio._set_running_loop(self.loop)


@pytest.fixture
def clock():
    yield (clock := Clock())
    clock.timeline.close()
    assert clock.timeline.errors == []


@pytest.fixture
def timing():
    return Timing.of(Settings())


@pytest.fixture
def term():
    return Term(1, "first")


@pytest.fixture
def authority(clock, term):
    authority = Authority(clock)
    authority.accept(Grant(term, 100_000), clock())
    return authority


@pytest.fixture
def nodes(clock):
    nodes = Nodes("one", clock)
    nodes.update([Node("one", "one", 0, {"CPU": 4, "GPU": 1})])
    return nodes


@pytest.fixture
def specs_of():
    def make(**controllers):
        kind = Kind("", "v1", "Pod")
        return [ControllerSpec(name, kind, print, **given) for name, given in controllers.items()]

    return make


@pytest.fixture
def new_job(clock, term):
    ids = itertools.count(1)

    def make(controller="a", crashes=0, **resources):
        run = Run(next(ids), "reconcile", b"{}", "added", 1, False)
        shape = shape_of(resources) if resources else ()
        return Job(controller, run, term, shape, crashes, clock())

    return make
