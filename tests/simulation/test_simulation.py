"""The guarantees hold under many faults, each protection is needed, and a seed replays."""

import dataclasses
import itertools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from rayconcile.controller.controller import Controller
from rayconcile.errors import RunCancelled
from rayconcile.execute.pool import WorkerPool
from rayconcile.leader import membership
from rayconcile.leader.elector import Elector
from rayconcile.leader.issuer import GrantIssuer
from rayconcile.leader.shard_table import Table
from rayconcile.reconcile.ticket import Ticket

from .faults import FAULTS, SHARD_FAULTS
from .ledger import ABANDONED_WRITE, OLD_RESULT, OLD_WRITE, RAN_TWICE, TWO_PLACES
from .world import Scenario, simulate

MOST_SEEDS = 200


def test_no_rule_is_broken_in_ten_thousand_faults():
    faults, counts = Counter(), Counter()
    for seed in range(MOST_SEEDS):
        result = simulate(seed)
        assert not result.violations, result.explain()
        faults += result.faults
        counts += result.counts
        if faults.total() >= 10_000:
            break
    print(dict(faults.most_common()), dict(counts), sep="\n")
    assert faults.total() >= 10_000
    assert faults.keys() >= FAULTS.keys() | SHARD_FAULTS.keys()
    assert counts["leaders lost in mid-move"]
    assert counts["writes tried by abandoned runs"]
    assert sum(faults[name] for name in FAULTS) >= 1500
    # Replicas that never got to work would break no rule.
    assert counts["terms"] >= 100
    assert counts["writes"] >= 2000


def check_without_the_grant(ticket):
    if ticket.stopped is not None:
        raise RunCancelled(ticket.stopped)


def term_without_its_token(elector, lease, real=Elector._term):
    """The policy judges no such write. With no policy at all, nobody would lead."""
    return dataclasses.replace(real(elector, lease), headers={})


def balanced_unacknowledged(table, count, members, gone, real=Table.balanced):
    moving = frozenset((shard, table.entries[shard].term) for shard in table.draining)
    members = {
        name: dataclasses.replace(one, held=one.held - table.draining, released=moving)
        for name, one in members.items()
    }
    return real(table, count, members, gone)


def abandon_and_excuse(ticket):
    ticket.stopped = None


SHARDED = {"sharded": True}
FROZEN_UNFENCED = {"fenced": False, "frequent_fault": "replica frozen"}
PROTECTIONS = {
    "the grant check": (Ticket, "check", check_without_the_grant, OLD_WRITE, FROZEN_UNFENCED),
    "the wait for a lost worker": (WorkerPool, "_hold", lambda *_: 0, RAN_TWICE, {}),
    "the term check": (Controller, "_is_current", lambda *_: True, OLD_RESULT, {"careless": True}),
    "the fence": (
        Elector,
        "_term",
        term_without_its_token,
        OLD_WRITE,
        {"fenced": True, "sharded": False},
    ),
    "the wait for an unanswered write": (Ticket, "unanswered", lambda _: 0, RAN_TWICE, {}),
    "the acknowledgement": (Table, "balanced", balanced_unacknowledged, TWO_PLACES, SHARDED),
    "the wait for a draining shard's runs": (
        GrantIssuer,
        "busy_shards",
        lambda issuer: frozenset(issuer.shards),
        TWO_PLACES,
        SHARDED,
    ),
    "the seizure's wait": (membership, "lease_seconds", lambda _: 1, TWO_PLACES, SHARDED),
    "refusing an abandoned run's writes": (
        Ticket,
        "abandon",
        abandon_and_excuse,
        ABANDONED_WRITE,
        {"hangs": True, "inline": True},
    ),
}
"""What to replace and with what, the rule that must then break, and the seeds worth trying."""


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_a_rule_is_broken_without(protection, monkeypatch):
    owner, name, without, rule, needs = PROTECTIONS[protection]
    suited = (seed for seed in itertools.count() if _is_like(Scenario.of(seed), needs))
    seeds = itertools.islice(suited, MOST_SEEDS)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, without)
        seed = next((seed for seed in seeds if rule in simulate(seed).violations), None)
    assert seed is not None, f"the simulation does not miss {protection}"
    print(f"seed {seed}")
    assert not (result := simulate(seed)).violations, result.explain()


def _is_like(scenario, needs):
    return all(getattr(scenario, name) == value for name, value in needs.items())


def test_a_seed_replays_exactly_in_this_process_and_in_others():
    trace = simulate(2).trace
    assert simulate(3).trace != trace == simulate(2).trace
    for hash_seed in ("1", "2"):
        replay = subprocess.run(
            [sys.executable, "-m", "tests.simulation", "2"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
        )
        assert replay.stdout.startswith("\n".join(trace)), replay.stderr
