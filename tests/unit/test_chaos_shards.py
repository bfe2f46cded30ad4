"""With shards, the chaos checker compares terms within a shard, and judges each move."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from rayconcile.chaos.history import Injection, Run, Tenure, Work, Write
from rayconcile.chaos.shard_log import ShardLog
from rayconcile.chaos.verdict import early_moves, falling_terms, outliving, stale_writes
from rayconcile.cli.main import main
from rayconcile.leader.member_lease import STATE, as_text
from rayconcile.leader.shard_table import Entry, Member, Table

WEBSITE = Path(__file__).parents[2] / "examples/website"


def write(at, term=None, shard=None):
    return Write(term, "patch", "things/a", at, at, 200, at, shard=shard)


def run(term, start, end, entitled):
    facts = {"ended_entitled": entitled, "shard": 3}
    return Run("r", term, "c", "reconcile", "a", "a", 1, term, start, end, **facts)


@pytest.mark.parametrize(("shard", "count"), [(0, 1), (1, 0)])
def test_a_lower_term_breaks_a_rule_only_in_the_same_shard(shard, count):
    assert len(list(stale_writes([write(1, 5, 0), write(2, 4, shard)]))) == count
    tenures = [Tenure(5, "a", 0, 1, 0), Tenure(4, "b", 1, 2, shard)]
    assert len(list(falling_terms(tenures))) == count
    work = Work("task", "a", 4, 1, 2, 0, 60, shard=shard)
    assert len(list(outliving([work], tenures, [], allowance=1))) == count


def test_a_move_is_early_if_the_old_run_may_still_act_or_nothing_has_crashed():
    restart = Injection("rolling-restart", 0, 9, True, "")
    (found,) = early_moves([run(1, 1, 3, entitled=True), run(2, 2, 4, entitled=True)])
    assert found.detail.startswith("in shard 3, a began to run")
    lapsed = [run(1, 1, 3, entitled=False), run(2, 2, 4, entitled=True)]
    assert not list(early_moves(lapsed))
    assert list(early_moves(lapsed, [restart]))
    # The next fault may freeze a run that began as the restart ended.
    assert not list(early_moves(lapsed, [Injection("rolling-restart", 0, 1.5, True, "")]))
    assert not list(early_moves([run(1, 1, 2, True), run(2, 3, 4, True)], [restart]))


def test_a_shard_is_unowned_from_its_drain_until_the_next_member_holds_it():
    log = ShardLog()

    def table(at, entry, draining=()):
        notes = Table("2 by object", at, {0: entry, 1: Entry(1, "a")}, frozenset(draining))
        log.note_table(write(at), {"metadata": {"annotations": notes.annotations()}})

    def member(at, name, *held):
        notes = {STATE: as_text(Member(held=frozenset(held)))}
        metadata = {"name": f"operator.{name}", "annotations": notes}
        log.note_member(write(at), {"metadata": metadata, "spec": {"holderIdentity": name}})

    table(1, Entry(1, "a"))
    member(2, "a", 0, 1)
    # The audit log has requests in the order in which they were answered.
    table(13, Entry(13, "b"))
    table(10, Entry(1, "a"), draining=[0])
    member(12, "a", 1)
    assert not log.is_all_held(2)
    assert log.longest_unowned(2, 5, 20) == 10
    member(15, "b", 0)
    assert log.is_all_held(2)
    assert log.longest_unowned(2, 5, 20) == 5
    assert log.tenures() == [
        *(Tenure(1, "a", 1, 13, 0), Tenure(1, "a", 1, 13, 1), Tenure(13, "b", 13, 13, 0))
    ]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--only=kill-member"], "kill-member needs shards"),
        (["--shards=2", "--replicas=3"], "raise --shards or lower --replicas"),
        (["--shards=257"], "256"),
    ],
)
def test_chaos_refuses_shards_that_do_not_fit(flags, said):
    target = [str(WEBSITE / "operator.py"), "--objects", str(WEBSITE / "samples.yaml")]
    result = CliRunner().invoke(main, ["chaos", *target, *flags])
    assert result.exit_code == 1
    assert said in result.output
