"""The rules of tracking, with futures in place of Ray's references, and chaos's rule for it."""

import contextlib
import threading
from concurrent.futures import Future

import pytest

from rayconcile import Waiting
from rayconcile.api.tracking import Tracker
from rayconcile.backends.ray.task_names import attributed
from rayconcile.chaos.history import Freeze, Tenure, Work
from rayconcile.chaos.verdict import outliving
from rayconcile.errors import ConfigError, RayconcileError, RunCancelled
from rayconcile.testing import Recorder
from rayconcile.testing.recorded_work import RecordedWork

CONFIG_MAP = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "one"}}


def done(value):
    future = Future()
    future.set_result(value)
    return future


def test_results_keep_their_order_and_one_reference_gives_one_result():
    async def handler(obj, ctx):
        slow, quick = Future(), done("quick")
        ordered = ctx.results([slow, quick])
        async for first in ctx.as_completed([slow, quick]):
            slow.set_result(f"after {first}")
            break
        ctx.set_status(all=await ordered, one=await ctx.results(quick), none=await ctx.results([]))

    recorder = Recorder()
    recorder.run(handler, CONFIG_MAP)
    assert recorder.status == {"all": ["after quick", "quick"], "one": "quick", "none": []}


def test_a_failure_is_raised_at_once_and_the_rest_ends_with_the_run():
    pending, failed = Future(), Future()
    failed.set_exception(ValueError("no"))
    with pytest.raises(ValueError, match="no"):
        Recorder().run(lambda obj, ctx: ctx.results([pending, failed]), CONFIG_MAP)
    assert pending.cancelled()


def test_waiting_comes_out_of_rays_wrapper():
    from ray.exceptions import RayTaskError

    failed = Future()
    failed.set_exception(RayTaskError("step", "", Waiting("for data")).as_instanceof_cause())

    def handler(obj, ctx):
        with contextlib.suppress(Exception):
            ctx.results(failed)

    assert Recorder().run(handler, CONFIG_MAP).message == "for data"


def test_a_stop_interrupts_a_wait_for_work_that_goes_on_and_ends_what_is_tracked_later():
    tracker, running, late = Tracker(RecordedWork([])), Future(), Future()
    running.set_running_or_notify_cancel()
    arrivals = tracker.blocking_arrivals(tracker.references([done(1), running]))
    assert next(arrivals) == (0, 1)
    threading.Timer(0.01, tracker.stop, ["deleted"]).start()
    with pytest.raises(RunCancelled, match="deleted"):
        next(arrivals)
    with pytest.raises(RunCancelled, match="deleted"):
        tracker.track(late)
    assert late.cancelled()


def test_mistakes_are_named():
    async def forgets(obj, ctx):
        ctx.results([done(1)])

    beside = Future()
    with pytest.raises(TypeError, match="cannot track a str"):
        Recorder().run(lambda obj, ctx: ctx.track(["task", beside]), CONFIG_MAP)
    assert beside.cancelled()
    with pytest.raises(RayconcileError, match=r"await ctx\.results"):
        Recorder().run(forgets, CONFIG_MAP)
    with pytest.raises(ConfigError, match="runtime='ray'"):
        Tracker(None).track([])


def test_a_tasks_lines_name_its_object_and_json_stays_json():
    lines = ["half way", '{"message":"done"}']
    assert attributed("score [scorer shop/monday]", lines) == [
        "[scorer shop/monday] half way",
        '{"controller":"scorer","object":"shop/monday","message":"done"}',
    ]
    assert attributed("scorer", lines) == lines


@pytest.mark.parametrize(
    ("term", "last_seen", "frozen", "late"),
    [
        (1, 12, (), False),
        (1, 14, (), True),
        (2, 99, (), False),
        (1, 22, (7,), False),
        (1, 24, (7,), True),
        (1, 22, (9,), True),
    ],
)
def test_work_is_late_once_its_run_has_had_time_to_cancel_it(term, last_seen, frozen, late):
    tenures = [Tenure(1, "a", 0, 8), Tenure(2, "b", 10, 100)]
    work = Work("score", "monday", term, owner=7, pid=8, start=5, last_seen=last_seen)
    freezes = [Freeze(frozenset(frozen), 8, 20)]
    assert bool(list(outliving([work], tenures, freezes, allowance=3))) == late
