import random
import tracemalloc

import pytest
from ray.exceptions import RayTaskError, WorkerCrashedError

from rayconcile import TerminalError
from rayconcile.controller.fights import Fights
from rayconcile.controller.history import History, PastRun
from rayconcile.model.diff import differences
from rayconcile.observe.changes import Change, Write
from rayconcile.observe.logs import authors_traceback, described
from rayconcile.watch.causes import OtherObject, add_cause, in_words

WEB = "Deployment shop/web-01"


def update(value="3"):
    return Write(Change("updated", WEB, ["spec.replicas"], ["autoscaler"]), "7", value.encode())


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_repeats_are_slowed_more_and_more_and_then_forgotten():
    fights, delays = Fights(clock := Clock()), []
    for _ in range(12):
        fights.note("uid", [update()])
        delays.append(fights.delay("uid", WEB))
        clock.now += delays[-1] + 0.1
    assert delays == [0, 0, 0, 1, 2, 4, 8, 16, 32, 60, 60, 60]
    assert (fights.delay("uid", "Secret shop/db"), list(fights.fighting())) == (0, ["uid"])
    assert "autoscaler keeps changing spec.replicas of Deployment" in str(fights.of("uid")[0])
    clock.now += 61
    assert (fights.delay("uid", WEB), list(fights.fighting())) == (0, [])


@pytest.mark.parametrize(("values", "gap"), [("121212", 0), ("111111", 61)])
def test_a_spec_that_changes_and_a_rare_repair_are_no_fight(values, gap):
    fights = Fights(clock := Clock())
    for value in values:
        clock.now += gap
        fights.note("uid", [update(value)])
        assert fights.of("uid") == []


def test_the_same_update_of_a_child_that_is_made_again_is_no_fight():
    fights = Fights(Clock())
    for _ in range(9):
        fights.note("uid", [Write(Change("created", WEB), "6")])
        fights.note("uid", [update()])
    assert fights.of("uid") == []


def test_quiet_runs_never_push_out_one_that_changed_something():
    history = History(2**20)
    history.add("web-01", PastRun(0, 0, ("rotated",), "done", "", (update(),), ()))
    for index in range(1, 20_000):
        history.add(f"web-{index % 5000:02}", PastRun(index, 0, ("resync",), "done", "", (), ()))
    assert history.of("web-01")[-1].causes == ("rotated",)


@pytest.mark.parametrize("seed", range(3))
def test_history_stays_within_its_memory(seed):
    rng = random.Random(seed)
    tracemalloc.start()
    history = History(2**19)
    for index in range(3000):
        fields = [rng.randbytes(rng.randrange(100)).hex() for _ in range(rng.randrange(10))]
        writes = [
            Write(Change("updated", f"Job {n}", list(fields)), str(n))
            for n in range(rng.randrange(4))
        ]
        run = PastRun(float(index), 0.1, (f"cause {index}",), "done", "", tuple(writes), ())
        history.add(f"uid-{rng.randrange(2000)}", run)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2**19


def test_an_echo_is_a_cause_only_when_it_is_alone():
    causes = {}
    add_cause(causes, OtherObject("update", WEB, "7"))
    assert in_words(causes, {"7"}) == (f"its own update of {WEB}",)
    add_cause(causes, OtherObject("update", "Secret shop/db", "8"))
    add_cause(causes, "changed")
    assert in_words(causes, {"7"}) == ("update of Secret shop/db", "changed")
    add_cause(causes, OtherObject("update", WEB, "9"))
    assert len(in_words(causes, {"7"})) == 3


@pytest.mark.parametrize(
    ("before", "after", "paths"),
    [
        ({"a": 1}, {"a": True}, ["a"]),
        ({"a": {"b.c": 1}}, {}, ['a["b.c"]']),
        ({"l": [{"name": "x", "v": 1}]}, {"l": [{"name": "y"}, {"name": "x"}]}, ["l[x].v", "l[y]"]),
        (
            {"l": [{"name": "x"}, {"name": "y"}]},
            {"l": [{"name": "y"}, {"name": "x"}]},
            ["l[0].name", "l[1].name"],
        ),
        ({"l": [1]}, {"l": [1, 2]}, ["l"]),
        ({}, {"emptyDir": {}}, ["emptyDir"]),
    ],
)
def test_the_paths_of_a_difference(before, after, paths):
    found = differences({"metadata": {"generation": 1}, **before}, {"metadata": {}, **after})
    assert [one.path for one in found] == paths


def wrapped(cause):
    trace = '\x1b[36mray::score()\x1b[39m (pid=1)\n  File "a.py", line 1\nBoom'
    return RayTaskError("operator.score", trace, cause).as_instanceof_cause()


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (wrapped(ValueError("no data")), "ValueError: no data (in the Ray task score)"),
        (wrapped(TerminalError("bad spec")), "bad spec (in the Ray task score)"),
        (WorkerCrashedError(), "WorkerCrashedError: The worker died unexpectedly"),
    ],
)
def test_rays_errors_are_one_plain_line(error, line):
    assert described(error).startswith(line) and "\\n" not in described(error)
    assert "\x1b" not in authors_traceback(error)
