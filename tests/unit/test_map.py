"""The rules of `ctx.map`, in a Recorder, where its calls run in threads."""

import asyncio
import dataclasses
import functools
import threading

import pytest
import ray
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, Secret, SecretBytes, SecretStr

from rayconcile import ConfigError, MapError, Operator, RayconcileError, Waiting
from rayconcile.api.maps import batches, checkpoint
from rayconcile.cli.main import main
from rayconcile.testing import Recorder

OWNER = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "web-01"}}


class Sweep:
    def __init__(self, function=lambda value: value * 2):
        self.recorder, self.called, self._function = Recorder(), [], function

    def call(self, value):
        self.called.append(value)
        return self._function(value)

    def run(self, items, plain=False, **options):
        options.setdefault("checkpoint", "trials")
        self.called, self.pairs = [], []

        async def awaited(obj, ctx):
            async for pair in ctx.map(self.call, items, **options):
                self.pairs.append(pair)

        def blocking(obj, ctx):
            self.pairs.extend(ctx.map(self.call, items, **options))

        operator = Operator("sweeps")
        handler = blocking if plain else awaited
        owns = {"owns": ["v1/ConfigMap"], "prune": True}
        self.recorder.run(operator.controller("v1/Secret", name="main", **owns)(handler), OWNER)
        assert len(self.pairs) == len(dict(self.pairs))
        return dict(self.pairs)

    @property
    def parts(self):
        stored = self.recorder._store.objects.values()
        return [obj for obj in stored if batches.is_checkpoint(obj)]


@settings(max_examples=40)
@given(
    st.lists(st.dictionaries(st.integers(0, 30), st.integers(0, 2), max_size=30), max_size=4),
    st.booleans(),
)
def test_each_run_gets_every_result_and_computes_nothing_that_the_last_one_did(runs, plain):
    sweep, last = Sweep(lambda value: value[1] * 2), {}
    for versions in runs:
        items = {key: (key, version) for key, version in versions.items()}
        assert sweep.run(items, plain) == {key: 2 * version for key, version in versions.items()}
        assert not set(sweep.called) & set(last.values())
        assert len(sweep.called) == len(set(sweep.called))
        wanted = {batches.entry_id(*item) for item in items.items()}
        for key, text in (item for part in sweep.parts for item in part["data"].items()):
            assert wanted & batches.unpack(key, text).keys()
        last = items


def test_two_more_entries_are_two_calls_and_a_settled_run_writes_nothing():
    sweep, items = Sweep(), {f"web-{n:02}": n for n in range(50)}
    sweep.run(items)
    assert sweep.run(items | {"a": 70, "b": 71})["b"] == 142 and sorted(sweep.called) == [70, 71]
    sweep.run(items | {"a": 70, "b": 71})
    recorder = sweep.recorder
    assert not (sweep.called or recorder.created or recorder.patched or recorder.deleted)


def test_a_failing_entry_is_retried_alone_and_named_once_the_others_have_finished():
    sweep = Sweep(lambda value: 6 // value)
    with pytest.raises(
        MapError, match="1 of 3 entries of trials failed: 'b' with ZeroDiv"
    ) as error:
        sweep.run({"a": 1, "b": 0, "c": 2}, retries=2)
    assert sorted(sweep.called) == [0, 0, 0, 1, 2] and dict(sweep.pairs) == {"a": 6, "c": 3}
    assert isinstance(error.value.failures["b"], ZeroDivisionError)
    assert sweep.run({"a": 1, "b": 3, "c": 2})["b"] == 2 and sweep.called == [3]


@pytest.mark.parametrize(
    ("result", "cause"),
    [({1}, "is not JSON"), (float("nan"), "is not JSON"), ("x" * 2**17, "131,074 bytes of JSON")],
)
def test_a_result_that_cannot_be_stored_names_its_key(result, cause):
    sweep = Sweep(lambda value: result if value else (1, "é"))
    with pytest.raises(MapError, match=f"'bad' with ValueError: its result .*{cause}"):
        sweep.run({"good": 0, "bad": 1}, retries=3)
    assert sweep.pairs == [("good", [1, "é"])] and len(sweep.called) == 2
    assert sweep.run({"bad": 1}, checkpoint=None)["bad"] is result


def test_large_results_are_split_and_too_many_are_refused(monkeypatch):
    sweep, items = Sweep(lambda value: "x" * 100_000), {n: n for n in range(30)}
    sweep.run(items)
    sizes = [sum(map(len, part["data"].values())) for part in sweep.parts]
    assert sum(sizes) > 3_000_000 and max(sizes) <= 256 * 2**10
    monkeypatch.setattr(checkpoint, "LARGEST_CHECKPOINT", 3 * 2**20)
    with pytest.raises(RayconcileError, match="would pass 3 MiB"):
        sweep.run(items | {n: n for n in range(30, 40)})


@pytest.mark.parametrize("others", [0, 1])
def test_a_damaged_batch_is_reported_and_computed_again_once(others):
    sweep = Sweep()
    sweep.run({"a": 1})
    [(key, text)] = sweep.parts[0]["data"].items()
    items = {"a": 1} | {"b": 5} if others else {"a": 1}
    sweep.run(items)
    sweep.parts[0]["data"][key] = text.replace(":2}", ":3}")
    assert sweep.run(items)["a"] == 2 and sweep.called == [1]
    assert [event.reason for event in sweep.recorder.events] == ["CheckpointDamaged"]
    assert sweep.run(items)["a"] == 2 and not sweep.called and not sweep.recorder.events


def test_the_stored_form_stays_readable():
    key, text = batches.pack({batches.entry_id("web-01", {"b": 1, "a": [2.5]}): "0.25"})
    assert (key, text) == ("b5a62bfbd73094621cac5157", '{"5c5bbc594110c82a04df82e3":0.25}')


@pytest.mark.parametrize("leaving", [None, Waiting("for a rest"), KeyError("oops")])
def test_a_handler_that_leaves_the_loop_keeps_what_was_computed(leaving):
    async def handler(obj, ctx):
        async for _ in ctx.map(called.append, {1: 1}, checkpoint="trials"):
            if leaving:
                raise leaving
            break

    recorder, called = Recorder(), []
    for _ in range(2):
        try:
            recorder.run(handler, OWNER)
        except KeyError as error:
            assert error is leaving
    assert called == [1]


def test_few_entries_start_ahead_of_a_slow_handler():
    def call(value):
        with lock:
            started.append(value)

    async def handler(obj, ctx):
        async for _ in ctx.map(call, dict.fromkeys(range(10**5)), max_in_flight=3):
            await asyncio.sleep(0.1)
            break

    started, lock = [], threading.Lock()
    Recorder().run(handler, OWNER)
    assert 3 <= len(started) <= 7


def test_a_ray_function_runs_as_a_plain_one_with_its_decorators_and_arguments():
    @ray.remote(num_gpus=1)
    @functools.wraps(pow)
    def train(*numbers):
        return 100 * sum(numbers)

    def handler(obj, ctx):
        found.extend(ctx.map(train, {"a": 1}))
        found.extend(ctx.map(functools.partial(train, 2), {"b": 1}))

    found = []
    Recorder().run(handler, OWNER)
    assert found == [("a", 100), ("b", 300)] and not ray.is_initialized()


class Login(BaseModel):
    text: SecretStr = SecretStr("")
    key: SecretBytes = SecretBytes(b"")
    pin: Secret[int] = Secret[int](0)
    hint: str = Field("", exclude=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *([Login(**{field: text}) for text in "12"] for field in Login.model_fields),
        [dataclasses.make_dataclass(name, ["rate"])(0.1) for name in ("Adam", "Sgd")],
    ],
)
def test_a_change_that_json_does_not_show_is_computed_again(old, new):
    sweep = Sweep(lambda _: 1)
    for value, calls in ((old, 1), (old, 0), (new, 1)):
        sweep.run({"web-01": {"within": [value]}})
        assert len(sweep.called) == calls


def test_a_finalizer_and_a_deleted_hook_do_not_get_the_reconcilers_results():
    def doing(work):
        def handler(obj, ctx):
            found.extend(ctx.map(lambda _: work, {"web-01": 1}, checkpoint="hosts"))

        return handler

    main = Operator("hosts").controller("v1/Secret", name="main")(doing("install"))
    hooks = (
        main.finalizer(name="example.com/hosts")(doing("uninstall")),
        main.deleted(doing("forget")),
    )
    recorder, found = Recorder(), []
    for handler in (main, *hooks):
        recorder.run(handler, OWNER)
    assert [work for _, work in found] == ["install", "uninstall", "forget"]


@ray.remote
def score(value):
    return value


async def coroutine(value):
    return value


@pytest.mark.parametrize(
    ("use", "error", "cause"),
    [
        (lambda ctx: list(ctx.map(str, [1])), TypeError, "takes a dict, not a list"),
        (lambda ctx: list(ctx.map({1: 1}, str)), TypeError, "takes a dict"),
        (lambda ctx: list(ctx.map(coroutine, {})), TypeError, "not an async def"),
        (lambda ctx: list(ctx.map(score.remote, {})), TypeError, "leave out"),
        (lambda ctx: list(ctx.map(functools.partial(score.remote), {})), TypeError, "leave out"),
        (lambda ctx: list(ctx.map(score.options(), {})), ConfigError, "needs runtime='ray'"),
        (lambda ctx: list(ctx.map(str, {}, max_in_flight=0)), ConfigError, "max_in_flight is 0"),
        (lambda ctx: list(ctx.map(str, {}, checkpoint="a b")), ConfigError, "at most 63"),
        (lambda ctx: list(ctx.map(str, {}, checkpoint=True)), ConfigError, "at most 63"),
        (lambda ctx: list(ctx.map(str, {"a": ctx}, checkpoint="a")), ConfigError, "entry 'a'"),
        (lambda ctx: [ctx.map(str, {}, checkpoint="a") for _ in "ab"], ConfigError, "already"),
        (lambda ctx: ctx.map(str, {1: 1}) and None, RayconcileError, "did nothing"),
    ],
)
def test_mistakes_are_named(use, error, cause):
    with pytest.raises(error, match=cause):
        Recorder().run(lambda obj, ctx: use(ctx), OWNER)


def test_validate_gives_the_line_that_permits_a_checkpoint(tmp_path):
    source = (
        "from rayconcile import Operator\n"
        "operator = Operator('sweeps', runtime='local')\n"
        "@operator.controller('v1/Secret')\n"
        "def sweep(obj, ctx):\n"
        "    list(ctx.map(str, {}, checkpoint='trials'))\n"
    )
    (lacking := tmp_path / "lacking.py").write_text(source)
    result = CliRunner().invoke(main, ["validate", str(lacking)])
    assert result.exit_code == 1 and "lacking.py:5" in result.output
    (mended := tmp_path / "mended.py").write_text(source + result.output.partition("; add ")[2])
    assert CliRunner().invoke(main, ["validate", str(mended)]).exit_code == 0
