"""`rayconcile validate` and the check that `rayconcile run` starts with, on an author's files."""

import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from rayconcile.cli.main import main

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").glob("*/operator.py"))
HEAD = """\
import functools, threading
from rayconcile import Operator
from rayconcile.components import InMemoryQueue, QueueConsumer
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def invoke(code, *arguments):
        (tmp_path / "operator.py").write_text(HEAD + textwrap.dedent(code))
        return CliRunner().invoke(main, [*arguments, "operator.py"], catch_exceptions=False)

    return invoke


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.parent.name)
def test_each_example_is_valid(example, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = CliRunner().invoke(main, ["validate", str(example)])
    assert result.exit_code == 0, result.output
    assert " is valid\n" in result.output


BROKEN = """
operator = Operator("broken", queue_strategy="custom")
operator.register(InMemoryQueue)

@operator.register
class Forgetful(QueueConsumer):
    def on_leadership_gained(self): ...

@operator.controller("v1/Secret")
def secrets(obj): ...
"""


def test_wiring_behaviour_and_cluster_are_reported_at_once(command):
    result = command(BROKEN, "validate", "--cluster")
    assert result.exit_code == 1
    assert "operator.py:12: the handler of controller secrets takes (obj)" in result.output
    assert "the consumer Forgetful does not resume intake" in result.output
    assert "the cluster is not ready for it:\n  - " in result.output


def test_run_refuses_gaps_before_it_looks_for_a_cluster(command):
    result = command(BROKEN, "run")
    assert result.exit_code == 1
    assert result.output.startswith("Error: the operator's registrations have gaps:\n  - ")


def test_with_validation_off_gaps_are_only_warnings(command):
    result = command('operator = Operator("lax", validate_registrations=False)', "validate")
    assert result.exit_code == 0
    assert "Warning: the operator lax has no controllers" in result.output


def test_the_variables_that_make_it_go_as_source_are_named(command, tmp_path):
    (tmp_path / "captured_state.py").write_text("import threading\nGUARD = threading.Lock()\n")
    result = command(
        """
        import captured_state
        operator = Operator("captures")
        LOCK, UNUSED = threading.Lock(), threading.Lock()
        control = functools.partial(operator.controller, "v1/Secret")

        @control()
        def direct(obj, ctx):
            return [LOCK for _ in obj]

        def assist(depth):
            return assist(depth - 1) if depth else LOCK

        @control()
        def indirect(obj, ctx):
            assist(1)

        def make(session):
            return lambda obj, ctx: session

        control(name="closed")(make({"lock": threading.Lock()}))

        @control()
        def defaulted(obj, ctx, log=threading.Lock()): ...

        @control()
        class Model:
            guard = threading.Lock()
            def reconcile(self, obj, ctx): ...

        @control()
        def imported(obj, ctx):
            captured_state.GUARD

        @control()
        def innocent(obj, ctx):
            ctx.log.info(operator.name, obj.UNUSED)

        @innocent.finalizer
        def cleanup(obj, ctx):
            LOCK
        """,
        "validate",
    )
    del sys.modules["captured_state"]
    found = [
        line.split(": ", 1)[1].split(" (")[0].split(" uses ")
        for line in result.output.splitlines()
        if line.startswith("  - ")
    ]
    assert found == [
        ["the handler of controller direct", "the global `LOCK`"],
        ["the handler of controller indirect", "the global `LOCK`, through assist"],
        ["the handler of controller closed", "the closure variable `session`"],
        ["the handler of controller defaulted", "the default of `log`"],
        ["the handler of controller Model", "the class attribute `Model.guard`"],
        ["the handler of controller imported", "the global `GUARD` of the module captured_state"],
        ["the finalizer cleanup of controller innocent", "the global `LOCK`"],
    ]
    assert "cannot pickle '_thread.lock' object" in result.output
    assert result.exit_code == 0
    assert "goes to Ray workers as source" in result.output


@pytest.mark.parametrize(
    ("thing", "way"),
    [
        ("{'plain': re.compile('data')}", "by pickle"),
        ("contextlib.contextmanager(lambda: (yield))", "by pickle"),
        ("functools.lru_cache(thing)", "as source"),
        ("functools.singledispatch(thing)", "as source"),
        ("prometheus_client.Counter('c', 'C.', registry=None)", "as source"),
        ("Collector()", "as source"),
    ],
)
def test_what_would_not_arrive_whole_goes_as_source(command, thing, way):
    result = command(
        f"""
        import contextlib, re, prometheus_client
        operator = Operator("ways")

        class Collector:
            def __init__(self):
                prometheus_client.REGISTRY.register(self)
            def collect(self):
                return []

        def thing(value): ...
        thing = {thing}
        operator.controller("v1/Secret", name="user")(lambda obj, ctx: thing)
        """,
        "validate",
    )
    assert f"goes to Ray workers {way}" in result.output


def test_files_that_stay_behind_are_named(command, tmp_path, monkeypatch):
    code = """
        operator, LOCK = Operator("files"), threading.Lock()
        operator.controller("v1/Secret", name="user")(lambda obj, ctx: LOCK)
        """
    (tmp_path / "client.key").write_text("secret")
    assert "client.key: it is named like a credential" in command(code, "validate").output
    (tmp_path / "weights.bin").write_bytes(bytes(17 * 2**20))
    assert "only the modules imported from it are sent" in command(code, "validate").output
    monkeypatch.setenv("RAYCONCILE_RUNTIME", "local")
    assert "Ray" not in command(code, "validate").output


CONTROLLER, VALIDATOR = "controller('v1/Secret')", "validator('v1/Secret')"


@pytest.mark.parametrize("name", ["validate", "manifests"])
@pytest.mark.parametrize(
    ("settings", "role", "warns"),
    [
        ("namespaces=['a', 'b']", CONTROLLER, True),
        ("namespaces=['a', 'b'], leader_election='none'", VALIDATOR, True),
        ("namespaces=['a', 'b'], leader_election='none'", CONTROLLER, False),
        ("namespaces=['a', 'b'], lease_namespace='a'", CONTROLLER, False),
        ("namespaces=['a']", CONTROLLER, False),
        ("namespace_selector='team'", CONTROLLER, False),
    ],
)
def test_it_is_a_warning_that_all_namespaces_depend_on_the_first(
    command, name, settings, role, warns
):
    code = f"operator = Operator('op', {settings})\n@operator.{role}\ndef one(obj, ctx): ...\n"
    result = command(code, name)
    assert result.exit_code == 0, result.output
    assert ("set lease_namespace" in result.stderr) == warns
    assert ("If a is deleted" in result.stderr) == warns
