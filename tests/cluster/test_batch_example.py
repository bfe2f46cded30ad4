"""The batch example under `rayconcile chaos`, with its tracking and without."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/batch_scoring/operator.py"
RULE = "No Ray work that a run started outlives its term"
UNTRACKED = """

async def untracked(function, items, **options):
    import ray

    task = ray.remote(lambda value: function(value))
    for key, reference in [(key, task.remote(value)) for key, value in items.items()]:
        yield key, await reference
"""

pytestmark = pytest.mark.timeout(400)


def steal_the_lease(operator, folder):
    command = [sys.executable, "-m", "rayconcile", "chaos", operator, "--only=steal-lease"]
    files = ["--objects", EXAMPLE.with_name("samples.yaml"), "--report", folder / "chaos.html"]
    done = subprocess.run([*command, *files], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    for logs in re.findall(r"^Logs: (.+)$", done.stdout, re.MULTILINE):
        shutil.rmtree(logs)
    return done


def test_chaos_passes_it(tmp_path):
    done = steal_the_lease(EXAMPLE, tmp_path)
    assert "its held Ray tasks ended" in done.stdout
    assert done.returncode == 0


def test_chaos_fails_it_with_its_tracking_taken_out(tmp_path):
    untracked = tmp_path / "untracked.py"
    untracked.write_text(EXAMPLE.read_text().replace("ctx.map(", "untracked(") + UNTRACKED)
    done = steal_the_lease(untracked, tmp_path)
    assert re.findall(r"^FAIL (.+)$", done.stdout, re.MULTILINE) == [RULE]
    assert done.returncode == 1
