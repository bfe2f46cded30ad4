"""Several handlers that never end, which few seeds bring together."""

import pytest

from rayconcile.execute.state import Job

from .ledger import UNBALANCED, UNCONVERGED
from .replica import Replica
from .workload import Runners
from .world import World, simulated_surroundings

SHARDED, UNSHARDED = 2, 0


def join(world):
    world.replicas["B"] = Replica(world, "B")


def violations(seed, inline, monkeypatch, hangs, then=None):
    monkeypatch.setattr(Runners, "_hangs", lambda _, one: one.worker.replica == "A" and hangs(one))
    world = World(seed, inline=inline, gadget_options={})
    with simulated_surroundings(world.timeline, seed) as undo:
        undo.callback(setattr, world, "is_over", True)
        world.start("A")
        world.timeline.advance(5)
        if then is not None:
            then(world)
        world.settle(30)
    return world.ledger.violations


@pytest.fixture(params=[True, False], ids=["abandoned", "waited for"])
def abandoning(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(Job, "abandon", lambda *_: None)
    return request.param


@pytest.mark.parametrize("inline", [True, False], ids=["inline", "in a worker"])
def test_shards_move_only_if_their_hung_runs_are_abandoned(inline, abandoning, monkeypatch):
    """The runs of the shards that stay are never cancelled, and keep their worker alive."""
    broken = violations(SHARDED, inline, monkeypatch, lambda run: run.controller != "stock", join)
    assert not broken if abandoning else UNBALANCED in broken


@pytest.mark.parametrize("inline", [True, False], ids=["inline", "in a worker"])
def test_a_healthy_object_gets_a_slot_only_if_hung_runs_are_abandoned(
    inline, abandoning, monkeypatch
):
    """Two runs time out in the two slots of `stock`. Those of `build` keep the worker alive."""

    def hangs(run):
        return run.controller == "build" or (run.controller == "stock" and run.name != "3-widget")

    def change_the_healthy_one(world):
        world.server.edit("widgets", "3-widget", "spec", {"value": 1})

    broken = violations(UNSHARDED, inline, monkeypatch, hangs, change_the_healthy_one)
    assert not broken if abandoning else UNCONVERGED in broken
