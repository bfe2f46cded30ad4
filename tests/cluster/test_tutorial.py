"""The tutorial's own files, edits and commands, taken from the page, print what the page shows."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rayconcile.testing import wait_for
from rayconcile.testing.process import Process, free_port
from rayconcile.testing.ray_cluster import inherited_environment

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
BLOCK = re.compile(r"(?:as `([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.M | re.S)


class Reader:
    """Does as the page says, in two terminals."""

    def __init__(self, home, cleanup):
        self.folder, self._home, self._cleanup = home / "passwords", home, cleanup
        self.folder.mkdir()
        self.env = {k: v for k, v in inherited_environment().items() if "PYTEST" not in k} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
            "KUBECONFIG": os.devnull,
            "KUBECACHEDIR": str(home / "kubectl"),
            "RAYCONCILE_HTTP_PORT": str(free_port()),
        }
        self.operator, self.pasted = None, ""

    def edit(self, diffs):
        """They are saved together."""
        file = self.folder / "main.py"
        text = file.read_text()
        for diff in diffs:
            lines = diff.splitlines(keepends=True)
            old, new = ("".join(one[1:] for one in lines if one[0] != sign) for sign in "+-")
            assert text.count(old) == 1, diff
            text = text.replace(old, new)
        before = self.operator.output().count("leading, in term")
        file.write_text(text)
        self.operator.wait_until(
            lambda: self.operator.output().count("leading, in term") > before, 180
        )

    def enter(self, command, shown):
        if "--sandbox" in command:
            words = ["bash", "-c", f"exec {command}"]
            self.operator = Process(command, words, self._home / "log", self.env, self.folder)
            self._cleanup.callback(self.operator.kill)
            self.operator.wait_until(lambda: shows(self.operator.output(), shown), 180)
            self.pasted = re.search(r"^export .*", self.operator.output(), re.M)[0]
            return
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", f"{self.pasted}\n{command}"],
            cwd=self.folder,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        logs = self.operator.output() if self.operator else ""
        assert not done.returncode and shows(done.stdout, shown), (
            f"$ {command}\n{done.stdout}{logs}"
        )


def shows(output, lines):
    patterns = (".*".join(map(re.escape, line.split("..."))) for line in lines)
    return all(re.search(rf"^{pattern}(?!\w)", output, re.M) for pattern in patterns)


@pytest.mark.timeout(600)
def test_the_tutorial_leads_from_an_empty_folder_to_a_sandbox_a_pod_and_ray(tmp_path):
    with contextlib.ExitStack() as cleanup:
        reader = Reader(tmp_path, cleanup)
        for language, blocks in itertools.groupby(BLOCK.findall(PAGE), lambda block: block[1]):
            if language == "diff":
                reader.edit([text for _, _, text in blocks])
            elif language == "console":
                for part in re.split(r"^\$ ", "".join(b[2] for b in blocks), flags=re.M)[1:]:
                    command, *shown = part.splitlines()
                    reader.enter(command, shown)
            # Those need the network, or Docker.
            elif language != "sh":
                for name, _, text in blocks:
                    (reader.folder / name).write_text(text)

        reader.operator.popen.send_signal(signal.SIGINT)
        assert reader.operator.popen.wait(60) == 0, reader.operator.output()
        wait_for(lambda: not reader.operator.pids())
        assert "Traceback" not in reader.operator.output()
