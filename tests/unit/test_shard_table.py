"""The hash and the table, which are stored format, and the rules of balance."""

import random
from collections import Counter

import pytest

from rayconcile import ConfigError, Operator
from rayconcile.leader.member_lease import STATE, as_text, member_in
from rayconcile.leader.shard_table import Entry, Layout, Member, Table

LAYOUT = "16 by object (sha256)"


@pytest.mark.parametrize(
    ("text", "digest"),
    [("", 0xE3B0C44298FC1C14), ("abc", 0xBA7816BF8F01CFEA)],
)
def test_the_hash_is_the_start_of_sha256_cut_into_equal_ranges(text, digest):
    assert Layout(2**64, "namespace").shard_of(text, "ignored") == digest
    assert Layout(256, "namespace").shard_of(text, "ignored") == digest >> 56
    assert Layout(3, "namespace").shard_of(text, "") == digest * 3 // 2**64


def test_an_object_is_hashed_by_its_namespace_a_slash_and_its_name():
    whole = Layout(2**64, "namespace")
    for namespace, name in (("team-a", "db"), ("", "node-1")):
        found = Layout(2**64, "object").shard_of(namespace, name)
        assert found == whole.shard_of(f"{namespace}/{name}", "")


@pytest.mark.parametrize("by", ["object", "namespace"])
@pytest.mark.parametrize("pattern", ["build-{}", "{}-build", "s{:06}", "web-{}-0", "{:x}"])
def test_numbered_names_spread_evenly(pattern, by):
    def shards(count, numbers):
        names = map(pattern.format, numbers)
        places = (("default", name) if by == "object" else (name, "db") for name in names)
        return [Layout(count, by).shard_of(*place) for place in places]

    table, _ = settle(Table(LAYOUT, 0), 16, list("abc"))
    owners = Counter(table.entries[shard].owner for shard in shards(16, range(10, 100)))
    assert len(owners) == 3 and max(owners.values()) <= 45
    for count in (2, 7, 16, 256):
        sizes = Counter(shards(count, range(400 * count)))
        assert len(sizes) == count and all(320 <= size <= 480 for size in sizes.values())


def test_the_table_and_a_member_are_stored_as_documented():
    assert str(Layout(16, "object")) == LAYOUT
    table = Table(LAYOUT, 9, {0: Entry(4, "a"), 12: Entry(9, "b")}, frozenset({0}))
    assert table.annotations() == {
        "rayconcile.io/shards": "16 by object (sha256)",
        "rayconcile.io/table": "9",
        "rayconcile.io/draining": "0",
        "rayconcile.io/shard-0": "4/a",
        "rayconcile.io/shard-12": "9/b",
    }
    assert Table.stored_in({"metadata": {"annotations": table.annotations()}}) == table
    member = Member(LAYOUT, False, 9, frozenset({2, 1}), frozenset({(0, 4)}))
    text = (
        '{"layout":"16 by object (sha256)","leaving":false,"highest":9,"held":[1,2],'
        '"released":[[0,4]]}'
    )
    assert as_text(member) == text
    assert member_in({"metadata": {"annotations": {STATE: text}}}) == member


def settle(table, count, names):
    """Play members that give up what is draining. Returns the table, and how many shards moved."""
    before = table.entries
    while True:
        released = frozenset((shard, table.entries[shard].term) for shard in table.draining)
        members = {name: Member(table.layout, released=released) for name in names}
        gone = {entry.owner for entry in table.entries.values()} - set(names)
        if (after := table.balanced(count, members, gone)) is None:
            return table, sum(before.get(shard) != one for shard, one in table.entries.items())
        for shard, entry in after.entries.items():
            old = table.entries.get(shard)
            assert old in (None, entry) or entry.term > old.term
        table = after


@pytest.mark.parametrize("seed", range(20))
def test_shares_differ_by_at_most_one_and_a_join_or_leave_moves_the_fewest(seed):
    chance = random.Random(seed)
    count, names = chance.randint(2, 256), ["first"]
    table, _ = settle(Table(LAYOUT, 0), count, names)
    for step in range(30):
        if len(names) > 1 and chance.random() < 0.4:
            fewest = len(table.of(names.pop(chance.randrange(len(names)))))
        else:
            names.append(f"member-{step}")
            fewest = count // len(names)
        table, moved = settle(table, count, names)
        shares = Counter(entry.owner for entry in table.entries.values())
        assert (len(table.entries), moved) == (count, fewest)
        assert max(shares.values()) - min(shares[name] for name in names) <= 1


def test_a_draining_shard_stays_with_its_owner_until_that_term_is_released():
    table = Table(LAYOUT, 5, {0: Entry(3, "a"), 1: Entry(3, "a")}, frozenset({1}))

    def after(*released):
        members = {"a": Member(LAYOUT, released=frozenset(released)), "b": Member(LAYOUT)}
        return table.balanced(2, members, ())

    assert after() is after((1, 2)) is None
    assert after((1, 3)).entries[1] == Entry(6, "b")


def test_a_new_table_waits_for_old_owners_and_starts_above_their_terms():
    members = {"old": Member(LAYOUT, True, highest=40, held=frozenset({0})), "new": Member(LAYOUT)}
    assert Table(LAYOUT, 1).balanced(2, members, ()).entries == {1: Entry(41, "new")}


@pytest.mark.parametrize("other", ["16 by object", "4 by object (sha256)"])
def test_no_shard_is_given_out_while_a_member_works_in_another_layout(other):
    members = {"old": Member(other, held=frozenset({0})), "new": Member(LAYOUT)}
    assert Table(LAYOUT, 1).balanced(16, members, ()) is None
    members["old"] = Member(other)
    assert len(Table(LAYOUT, 1).balanced(16, members, ()).of("new")) == 16


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"shards": 0}, "greater than or equal to 1"),
        ({"shards": 257}, "less than or equal to 256"),
        ({"shards": 2, "leader_election": "none"}, "set leader_election='single'"),
    ],
)
def test_bad_shards_are_refused_with_the_cause(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        Operator("sharded", **settings)
