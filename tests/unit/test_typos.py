"""Mistakes that an author hears of before running on a cluster, and right code that passes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from click.testing import CliRunner
from pydantic import BaseModel

from rayconcile import ApiError, Resource
from rayconcile.cli.main import main
from rayconcile.testing import Recorder

ROOT = Path(__file__).parents[2]
HEAD = """
from dataclasses import dataclass
from typing import Any, Literal
from kubernetes.client import V1DeploymentSpec, V1LabelSelector, V1Pod, V1PodTemplateSpec, V1Secret
from pydantic import BaseModel
from rayconcile import BlockingContext, Context, Operator, Requeue, Resource, Waiting, Watch

class Spec(BaseModel):
    secret: str = ""
    paused: bool = False
class Status(BaseModel):
    phase: Literal["Ready", "Waiting"] = "Waiting"
    ready_replicas: int = 0
class App(Resource, group="demo.example.com", version="v1"):
    spec: Spec
    status: Status | None = None
@dataclass
class State:
    http: str

operator = Operator("t")
"""
MISTAKES = """
Operator("t", runtme="local")  # wrong
operator.controller(App, watches=[Watch(V1Pod, referenced_by=lambda a: a.spec.secretz)])  # wrong
operator.controller(
    App, watches=[Watch("v1/Secret", referenced_by=lambda app: app.spec.secretz)]  # wrong
)
operator.controller(App, gate=lambda app: app.spec.pausd)  # wrong
operator.controller(App, resources=lambda app: {"cpu": app.spec.cpus})  # wrong
operator.index(App, "by-secret", lambda app: app.spec.secretz)  # wrong
Watch(V1Secret, map=lambda secret: [secret.typ])  # wrong

@operator.controller(App)
async def awaited(obj: App, ctx: Context[State]) -> None:
    ctx.set_status(Status(phase="Redy"))  # wrong
    ctx.set_status(Status(ready_replicas="three"))  # wrong
    V1DeploymentSpec(replica=1, selector=V1LabelSelector(), template=V1PodTemplateSpec())  # wrong
    print((await ctx.get(App, "x")).spec)  # wrong
    print((await ctx.cache.list(V1Pod))[0].spek)  # wrong
    print(ctx.state.htp)  # wrong
    ctx.get(App, "x")  # wrong

@operator.controller(App)
def plain(obj: App, ctx: BlockingContext[State]) -> None:
    print(ctx.get(App, "x").spec)  # wrong
    print(ctx.list(App)[0].spec.secretz)  # wrong
    print(ctx.state.htp)  # wrong

async def takes_text(obj: str, ctx: Context) -> None: ...
async def as_in_kopf(obj: App, ctx: Context) -> dict[str, int]: return {}
operator.controller(App)(takes_text)  # wrong
operator.controller(App)(as_in_kopf)  # wrong
"""
RIGHT = """
App(metadata={"name": "x"}, spec={"secret": "a"})

@operator.controller(App, gate=lambda app: not app.spec.paused, watches=[Watch(V1Secret)])
async def typed(obj: App, ctx: Context[State]) -> Requeue | None:
    ctx.set_status(Status(phase="Ready"), ready_replicas=len(ctx.state.http))
    log: str = await ctx.get(V1Pod, "web-0", subresource="log")
    print(log, (await ctx.get("v1/Secret", "db"))["data"])
    await bare(obj, ctx)
    raise Waiting("for ever")

@typed.finalizer
async def bare(obj: App, ctx: Context) -> None:
    print(ctx.state["anything"])

NODES = Watch("v1/Node", map=lambda node: [node["spec"]["podCIDR"]])
operator.index("v1/Pod", "node", lambda pod: pod["spec"]["nodeName"])

@operator.controller("v1/Pod", gate=lambda pod: pod["spec"], watches=[NODES])
def untyped(obj: dict[str, Any], ctx: BlockingContext) -> None:
    print(ctx.list("v1/Pod", "*", label_selector="a=b")[0]["spec"])

@operator.controller(App)
class Reconciler:
    async def reconcile(self, obj: App, ctx: Context) -> None: ...
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory, release_source):
    """The programs above, and the examples of today and of each release."""
    folder = tmp_path_factory.mktemp("typed")
    (folder / "mistakes.py").write_text(HEAD + MISTAKES)
    (folder / "right.py").write_text(HEAD + RIGHT)
    roots = {"now": ROOT} | {one: release_source(one).parent for one in ("766d672", "fa95723")}
    for name, root in roots.items():
        for file in root.glob("examples/*/operator.py"):
            (folder / f"{file.parent.name}_{name}.py").write_text(file.read_text())
    return folder


def by_mypy(folder):
    command = [sys.executable, "-m", "mypy", "--strict", "--allow-any-generics", "--output=json"]
    command += ["--disable-error-code=import-untyped", "."]
    lines = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.splitlines()
    found = (one for one in map(json.loads, filter(None, lines)) if one["severity"] == "error")
    return {(one["file"], one["line"]): one["message"] for one in found}


def by_pyright(folder):
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    # Otherwise it asks a package index for its latest version.
    variables = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    report = json.loads(
        subprocess.run(command, cwd=folder, env=variables, capture_output=True).stdout
    )
    return {
        (Path(one["file"]).name, one["range"]["start"]["line"] + 1): one["message"]
        for one in report["generalDiagnostics"]
        if one["severity"] == "error"
    }


@pytest.mark.parametrize("checker", [by_mypy, by_pyright])
def test_a_type_checker_finds_each_mistake_and_nothing_else(programs, checker):
    lines = enumerate((programs / "mistakes.py").read_text().splitlines(), 1)
    wrong = {("mistakes.py", number): line for number, line in lines if line.endswith("# wrong")}
    found = checker(programs)
    assert [line for place, line in wrong.items() if place not in found] == []
    assert {place: text for place, text in found.items() if place not in wrong} == {}


@pytest.mark.parametrize(
    ("code", "valid", "said"),
    [
        (
            '@operator.controller(App, owns=["apps/v1/Deploymnet"])\nasync def app(obj, ctx): ...',
            False,
            "apps/v1/Deploymnet .* did you mean Deployment",
        ),
        (
            '@operator.controller(App, owns=["apps/v1/Novelty"])\nasync def app(obj, ctx): ...',
            True,
            "Warning: apps/v1/Novelty .* check it with --cluster",
        ),
        (
            "@operator.controller(App)\nasync def app(obj: str, ctx): ...",
            True,
            r"Warning: .*\.py:\d+: .* annotates its object as str, but is given the model App",
        ),
        (
            '@operator.controller("v1/Pod")\nasync def app(obj: "V1Pod", ctx): ...',
            True,
            "Warning: .* annotates its object as V1Pod, but is given a dict",
        ),
        (
            "@operator.controller(App)\ndef app(obj: App, ctx: Context[State]): ...",
            True,
            "Warning: .* is a plain def.* BlockingContext",
        ),
        (
            "@operator.controller(App)\ndef app(obj: Resource, ctx: BlockingContext): ...",
            True,
            r"\At is valid",
        ),
    ],
)
def test_validate_finds_it(tmp_path, code, valid, said):
    (tmp_path / "operator.py").write_text(HEAD + code)
    result = CliRunner().invoke(main, ["validate", str(tmp_path / "operator.py")])
    assert (result.exit_code == 0) == valid, result.output
    assert re.search(said, result.output), result.output


class Status(BaseModel):
    phase: Literal["Ready", "Waiting"] = "Waiting"
    ready_replicas: int = 0


class App(Resource, group="demo.example.com", version="v1"):
    status: Status | None = None


DEPLOYMENT = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}}
CONTAINER = {"template": {"spec": {"containers": [{"name": "web", "imag": "web:1"}]}}}


@pytest.mark.parametrize(
    ("act", "said"),
    [
        (lambda ctx: ctx.set_status(phse="Ready"), "no field status.phse; its status has phase"),
        (lambda ctx: ctx.set_status(phase="Redy", ready_replicas="three"), "phase.*readyReplicas"),
        (lambda ctx: ctx.apply(DEPLOYMENT | {"spec": {"replica": 1}}), "spec.replica; .*replicas"),
        (
            lambda ctx: ctx.create(DEPLOYMENT | {"spec": CONTAINER}),
            r"containers\[0\].imag; .*image",
        ),
    ],
)
def test_the_recorder_finds_it(act, said):
    def handler(obj, ctx):
        act(ctx)

    with pytest.raises(ApiError, match=said):
        Recorder().run(handler, App(metadata={"name": "web-01"}))


def test_an_operator_that_names_no_built_in_model_does_not_import_them():
    code = (
        "import sys; from rayconcile.cli.main import main\n"
        "try: main(['manifests', 'examples/website'])\n"
        "finally: import rayconcile.backends.roles; assert 'kubernetes.client' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True)
