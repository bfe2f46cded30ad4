"""Log lines stay bounded text, keep their fields, and hide Secrets but not the author's words."""

import base64
import json
import logging

import pytest
from rich.console import Console

from rayconcile.observe.logs import LogStyle, Subject, subject
from rayconcile.observe.report import object_report
from rayconcile.observe.snapshot import MapSnapshot, ObjectSnapshot, RunSnapshot, WorkSnapshot
from rayconcile.testing import Recorder

HOSTILE = "bad\n12:00:00 ERROR   forged\r\x1b[2J\x85\u2028\u202e\ud800"


@pytest.fixture
def logged(capsys, monkeypatch):
    """`logged(function of a logger, as_json=, **a Secret's values)` gives the lines it printed."""
    monkeypatch.setattr(logging.root, "handlers", [])
    for logger in (logging.root, logging.getLogger("rayconcile")):
        monkeypatch.setattr(logger, "level", logger.level)

    def run(act, as_json=False, **values):
        LogStyle("info", as_json, colour=False).install()
        about = Subject("main", "default/o", 3)
        data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
        about.note({"kind": "Secret", "data": data})

        def handler(obj, ctx):
            subject.set(about)
            act(ctx.log)

        Recorder().run(handler, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "o"}})
        return capsys.readouterr().err.splitlines()

    return run


@pytest.mark.parametrize(
    ("key", "value", "line", "expected"),
    [
        ("role", "reader", "made role reader", "made role reader"),
        ("port", "5432", "port 5432 is open", "port 5432 is open"),
        ("role", "reader", "data cmVhZGVy", "data [secret]"),
        ("password", "letmein", "with letmein.", "with [secret]."),
        ("password", "test", "testing test", "testing [secret]"),
        ("anything", "hunter2", "db://u:hunter2@h", "db://u:[secret]@h"),
        ("note", "correct horse battery", "'correct horse batt...'", "'[secret]...'"),
        ("pem", 'a"1\nb2', json.dumps('a"1\nb2'), '"[secret]"'),
    ],
)
def test_secrets_are_hidden_and_ordinary_words_are_not(logged, key, value, line, expected):
    [printed] = logged(lambda log: log.info("%s", line), **{key: value})
    assert printed.endswith(f"] {expected}")


def test_each_of_many_similar_secrets_is_hidden_whole(logged):
    values = {f"k{n}": f"one-long-shared-beginning-{n}-end" for n in range(5000)}
    [line] = logged(lambda log: log.info("%s and %s.", values["k7"], values["k4999"]), **values)
    assert line.endswith("] [secret] and [secret].")


@pytest.mark.parametrize("as_json", [False, True])
def test_an_exception_cannot_forge_a_line_or_flood_the_log(logged, as_json):
    def act(log):
        try:
            raise OSError(HOSTILE + "x" * 5_000_000)
        except OSError as error:
            log.exception("failed: %s", error)

    first, *rest = lines = logged(act, as_json)
    assert all(line.isprintable() or as_json for line in lines) and sum(map(len, lines)) < 12_000
    assert all(line.startswith("  | ") for line in rest) and "more characters]" in first
    if as_json:
        assert not rest and "raise OSError" in json.loads(first)["traceback"]


def test_extra_becomes_fields_whatever_it_holds(logged):
    loop = []
    loop.append(loop)
    extra = {"k": 1, "deep": {"a": ["hunter2", 1e999]}, "level": "mine", "set": {1}, "loop": loop}
    [line] = logged(lambda log: log.info("x", extra=extra), True, password="hunter2")
    fields = json.loads(line)
    assert (fields["k"], fields["deep"], fields["set"]) == (1, {"a": ["[secret]", "inf"]}, "{1}")
    assert (fields["level"], fields["extra_level"], fields["controller"]) == (
        "info",
        "mine",
        "handler",
    )
    assert logged(lambda log: log.info("x", extra={"k": 1}))[0].endswith("x k=1")


def test_the_status_command_prints_no_control_character(capsys):
    fields = dict.fromkeys(ObjectSnapshot.__annotations__, HOSTILE)
    run = RunSnapshot(1, 1, [HOSTILE], HOSTILE, HOSTILE, [])
    fields |= {"failures": 1, "next_run_in": 1, "fights": [HOSTILE], "runs": [run]}
    fields["work"] = WorkSnapshot([MapSnapshot(HOSTILE, 1, 1, 1, 1)], [HOSTILE])
    Console().print(object_report([ObjectSnapshot(**fields)]))
    assert all(line.isprintable() for line in capsys.readouterr().out.split("\n"))
