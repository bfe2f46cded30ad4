import json
import os
import subprocess
import sys

import pytest


@pytest.fixture
def plan(control_plane, namespace):
    """Runs `rayconcile plan`, and asserts from the audit log that it only made dry runs."""

    everything = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}
    user = control_plane.service_account("planner", namespace, [everything])

    def plan(target, *arguments, as_json=True, code=0, scoped=True, **variables):
        since = len(control_plane.audit())
        command = [sys.executable, "-m", "rayconcile", "plan", target, *arguments]
        command += ["--json"] * as_json + ["--namespace", namespace] * scoped
        variables |= {"KUBECONFIG": str(user)}
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        account = f"system:serviceaccount:{namespace}:planner"
        plan.requests = control_plane.audit(since=since, user=account)
        writes = [one for one in plan.requests if one["verb"] not in ("get", "list")]
        assert (code or plan.requests) and all("dryRun=All" in one["requestURI"] for one in writes)
        assert not [one for one in writes if one["objectRef"]["resource"] in ("leases", "events")]
        plan.errors = done.stderr
        return json.loads(done.stdout)["objects"] if as_json and done.stdout else done.stdout

    return plan
