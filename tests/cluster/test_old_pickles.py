"""What a release pickled still loads, though modules have moved and classes have grown."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
from datetime import timedelta
from typing import Annotated

from pydantic import BaseModel
import rayconcile
from rayconcile import Operator, Resource, Watch

operator = Operator("sites", lease_duration=20)
# The first release has no rules.
Rule = getattr(rayconcile, "Rule", str)

class Spec(BaseModel):
    cache_for: Annotated[timedelta, Rule("self != '0s'")]
    pg_hba: str = ""

class Site(Resource, group="pickles.example.com", version="v1", short_names=["st"]):
    spec: Spec

watches = [Watch("v1/Secret", namespace="shared", name="key")]

@operator.controller(Site, owns=["v1/ConfigMap"], label_selector="a=b", watches=watches)
async def site(obj, ctx):
    await ctx.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": obj.name}})

@site.finalizer
async def clean(obj, ctx):
    pass
"""
WIRE = {
    "apiVersion": "pickles.example.com/v1",
    "kind": "Site",
    "metadata": {
        "name": "one",
        "ownerReferences": [{"apiVersion": "v1", "kind": "Secret", "name": "s", "uid": "1"}],
    },
    "spec": {"cacheFor": "PT1H30M", "pg_hba": "all", "unknown": 1},
}
DUMP = f"""
import pathlib, rayconcile.api.resource
from ray.cloudpickle import dumps
assert rayconcile.api.resource.Resource.__module__ == "rayconcile.api.resource"
pathlib.Path("saved").write_bytes(dumps((Site.from_wire({WIRE}), operator)))
"""
LOAD = f"""
import json, pathlib, pickle
obj, operator = pickle.loads(pathlib.Path("saved").read_bytes())

from rayconcile.api.operator import plan_of
from rayconcile.deploy.crd import crds_of
from rayconcile.validate.registration import registration_gaps

plan = plan_of(operator)
assert plan.controllers[0].view({WIRE}) == obj
assert plan.settings.lease_duration == 20 and not registration_gaps(plan)
assert plan.settings.named_namespaces == () and not plan.has_webhooks
assert plan.controllers[0].watches[0].referenced_by is None
print(json.dumps([obj.to_wire(), crds_of(plan)]))
"""


@pytest.mark.parametrize("start", ["from sites import *", PROGRAM], ids=["by name", "by value"])
@pytest.mark.parametrize("release", ["766d672", "fa95723"])
def test_an_object_and_an_operator_of_a_release_load(release_source, tmp_path, release, start):
    def run(program, **variables):
        command = [sys.executable, "-c", program]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "sites.py").write_text(PROGRAM)
    run(start + DUMP, PYTHONPATH=str(release_source(release)))
    wire, crds = json.loads(run(LOAD))
    # The first release did not remember how a duration or a key was spelt.
    respelt = WIRE | {"spec": {"cacheFor": "1h30m", "pgHba": "all", "unknown": 1}}
    assert wire == (respelt if release == "766d672" else WIRE)
    assert crds[0]["spec"]["names"]["shortNames"] == ["st"]
    assert ("self != '0s'" in str(crds)) == (release != "766d672" or start != PROGRAM)
