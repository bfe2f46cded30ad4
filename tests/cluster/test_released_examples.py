"""The examples of each release, with the tests that came with them, on today's code."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("release", ["766d672", "fa95723"])
def test_they_run_unchanged(release_source, release):
    examples = release_source(release).parent / "examples"
    for example in examples.iterdir():
        command = [sys.executable, "-m", "rayconcile", "validate", example]
        run = subprocess.run(command, capture_output=True, text=True)
        assert (run.returncode, run.stderr) == (0, "")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--import-mode=importlib",
        "-pno:cacheprovider",
    ]
    run = subprocess.run(
        [*command, "--rayconcile-runtime=local"], cwd=examples, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
