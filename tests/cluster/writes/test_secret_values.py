"""No value of a Secret appears in an error, whatever its type and however the server quotes it."""

import base64
import logging
import traceback

import pytest

from rayconcile import Operator, RayconcileError
from rayconcile.observe.logs import LogStyle
from rayconcile.testing import wait_for

HEAD = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}}
STORED = "stored-9f3Kq"
VALUES = {
    "12345678": 12345678,
    "731": 731,
    "2345678": 1.2345678e30,
    "true": True,
    "92233720368547758": 2**63 + 1,
    "inner-x7": {"k": ["inner-x7"]},
    "item-x7": ["item-x7", 4],
    "bytes-x7": b"bytes-x7",
    "plain x7": "plain x7",
}


def requests(section, value):
    """Each way to send it: as a key's value, and in place of the whole section."""
    for content in ({"pin": value}, value):
        yield lambda ctx, content=content: ctx.apply(HEAD | {section: content}, owned=False)
        yield lambda ctx, content=content: ctx.create(
            HEAD | {"metadata": {"generateName": "s"}, section: content}
        )
        yield lambda ctx, content=content: ctx.patch("v1/Secret", "s", {section: content})
        for path, part in ((f"/{section}", content), ("", HEAD | {section: content})):
            steps = [{"op": "add", "path": path, "value": part}]
            yield lambda ctx, steps=steps: ctx.patch("v1/Secret", "s", steps)
    steps = [{"op": "test", "path": f"/{section}/pin", "value": value}]
    yield lambda ctx: ctx.patch("v1/Secret", "s", steps)


def texts(error):
    """Also of the errors that it was raised from, which a traceback may leave out."""
    while error is not None:
        yield from (repr(error), *traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("section", ["data", "stringData"])
def test_no_exception_quotes_a_value_that_was_sent_or_stored(world, section):
    encoded = base64.b64encode(STORED.encode()).decode()
    world.add(HEAD | {"data": {"other": encoded}})

    async def act(ctx):
        errors = []
        for telltale, value in VALUES.items():
            for request in requests(section, value):
                try:
                    await request(ctx)
                except Exception as error:
                    errors += [(telltale, text) for text in texts(error)]
        return errors

    errors = world.run(act)
    assert errors
    leaks = {text for sent, text in errors if any(one in text for one in (sent, STORED, encoded))}
    assert not leaks, "\n".join(sorted(leaks))


def test_a_policy_that_quotes_the_values_in_its_refusal_does_not_show_them(server, kube, namespace):
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": namespace}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": namespace}}
    quote = "'too weak: ' + string(object.data.a) + ', ' + string(object.data.b)"
    policy = {
        "matchConstraints": {
            "resourceRules": [rule | {"operations": ["CREATE"]}],
            "namespaceSelector": here,
        },
        "validations": [{"expression": "false", "messageExpression": quote}],
    }
    binding = {"policyName": namespace, "validationActions": ["Deny"]}
    kube.create(head | {"kind": "ValidatingAdmissionPolicy", "spec": policy})
    kube.create(head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding})
    secret = HEAD | {"metadata": {"generateName": "s"}, "stringData": {"a": "7", "b": "x7-Fq@h"}}

    def refusal():
        try:
            server.run(lambda ctx: ctx.create(secret))
        except RayconcileError as error:
            return str(error)

    assert "too weak: [secret], [secret]" in wait_for(refusal)


def test_a_number_reaches_neither_the_log_nor_the_status_nor_an_event(
    in_process, kube, capsys, monkeypatch
):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    LogStyle("info", as_json=False, colour=False).install()
    operator, data = Operator("pins"), {"pin": 12345678, "password": {"word": "letmein"}}

    @operator.controller("v1/ConfigMap")
    async def pins(obj, ctx):
        try:
            await ctx.apply(HEAD | {"data": data})
        finally:
            ctx.log.info("sent %s", data)

    owner = kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}})
    replica = in_process(operator)
    event = wait_for(lambda: kube.events(owner))[0]["message"]
    status = wait_for(lambda: replica.controller("pins").failing)[0].error
    for text in (event, status, capsys.readouterr().err):
        assert ".data.p" in text and "12345678" not in text and "letmein" not in text
