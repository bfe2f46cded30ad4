"""The demo, installed from a wheel and run outside the checkout."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def test_the_installed_demo_fails_over_stays_up_for_kubectl_and_leaves_nothing(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    (wheel,) = tmp_path.glob("*.whl")
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )
    # The dependencies are borrowed. The checkout is not: a .pth file there goes unread.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run(python, "-P", "-c", "import rayconcile; print(rayconcile.__file__)")

    own = tmp_path / "the-users-own-kubeconfig"
    own.write_text("not to be read")
    with subprocess.Popen(
        [tmp_path / "venv/bin/rayconcile", "demo", "--keep"],
        cwd=tmp_path,
        env={**os.environ, "KUBECONFIG": str(own)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as demo:
        try:
            shown = "".join(iter(lambda: _line(demo), "Press Ctrl-C to stop.\n"))
            kubeconfig, kubectl = re.search(r"KUBECONFIG=(\S+)\s+(\S+) get", shown).groups()
            listed = run(
                kubectl,
                "get",
                "deployments",
                "-o",
                "name",
                env={"KUBECONFIG": kubeconfig, "HOME": tmp_path},
            )
            started = psutil.Process(demo.pid).children(recursive=True)
        finally:
            demo.send_signal(signal.SIGTERM)
            demo.communicate()

    assert demo.returncode == 0
    sites = sorted(["blog", "docs", "shop", *(f"site-{number}" for number in range(1, 10))])
    assert listed.split() == [f"deployment.apps/{name}" for name in sites]
    assert re.findall(r"leads in term (\d)", shown) == ["1", "2"]
    assert "The API server answers 403 Forbidden" in shown
    shares = [names.split(", ") for names in re.findall(r"has shards .+ \((.*)\)", shown)]
    assert len(shares) == 3 + 2
    for step in (shares[:3], shares[3:]):
        assert sorted(name for share in step for name in share) == sites
        assert min(map(len, step)) >= 2
    assert re.search(r"shop +4 +shop, 4 replicas", shown)
    _, alive = psutil.wait_procs(started, timeout=10)
    assert [one for one in alive if one.status() != psutil.STATUS_ZOMBIE] == []
    assert not Path(kubeconfig).exists()


def _line(demo):
    line = demo.stdout.readline()
    print(line, end="")
    assert line, "the demo ended early"
    return line
