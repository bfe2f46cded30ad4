"""Which versions of Ray are supported, and what keeps a new one cheap to support."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

from rayconcile.backends.ray import versions
from rayconcile.errors import RayconcileError

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "actors/rayconcile"
INTERNALS = SOURCE / "backends/ray/internals.py"
PUBLIC_MODULES = {
    "ray",
    "ray.actor",
    "ray.cloudpickle",
    "ray.exceptions",
    "ray.job_submission",
    "ray.remote_function",
    "ray.util.placement_group",
}
OLDEST, NEWEST = versions.OLDEST_RAY[1], versions.NEWEST_RAY[1]


def test_pip_and_submit_accept_the_same_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"ray[default]>=2.{OLDEST},<2.{NEWEST + 1}" in project["dependencies"]
    assert project["requires-python"] == ">={}.{}".format(*versions.OLDEST_PYTHON)
    assert f"Ray 2.{OLDEST} to 2.{NEWEST}" in (ROOT / "docs/limits.md").read_text()
    assert len(range(OLDEST, NEWEST + 1)) >= 4


@pytest.mark.parametrize(
    ("ray", "python"),
    [(f"2.{OLDEST}.0", "3.11.0"), (f"2.{NEWEST}.12+vendor", "3.14.1"), (f"2.{NEWEST}.0", None)],
)
def test_a_supported_cluster_is_accepted(ray, python):
    versions.require_supported("http://head", ray, python)


@pytest.mark.parametrize(
    ("ray", "python", "named"),
    [
        (f"2.{OLDEST - 1}.9", "3.12.1", f"Ray 2.{OLDEST - 1}.9"),
        (f"2.{NEWEST + 1}.0", None, f"Ray 2.{NEWEST + 1}.0"),
        ("3.0.0.dev0", "3.12.1", "Ray 3.0.0.dev0"),
        ("nightly", "3.12.1", "Ray nightly"),
        (f"2.{NEWEST}.0", "3.10.19", "Python 3.10.19"),
        ("2.6.3", "3.9.2", "Ray 2.6.3 and Python 3.9.2"),
    ],
)
def test_an_unsupported_cluster_is_refused_by_name(ray, python, named):
    with pytest.raises(RayconcileError) as refusal:
        versions.require_supported("http://head", ray, python)
    assert f"http://head runs {named}, but" in str(refusal.value)
    assert f"Ray 2.{OLDEST} to 2.{NEWEST} on Python 3.11 or newer" in str(refusal.value)


def is_private(name):
    return name.startswith("__ray") or (name.startswith("_") and not name.endswith("__"))


def private_uses(source, handles_rays_objects=True):
    """Types are not known here, so a private name that the module does not define is Ray's."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if ast.unparse(node.value) == "self"} & {
        node.attr for node in attributes if isinstance(node.ctx, ast.Store)
    }
    own |= {node.target.id for node in nodes if isinstance(getattr(node, "target", 0), ast.Name)}
    modules, names = [], [node.attr for node in attributes if ast.unparse(node) != "os._exit"]
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append(node.module or "")
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.keyword):
            names.append(node.arg or "")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            modules += re.findall(r"\bray\.(?:_|core\b|dashboard\b|scripts\b)\w*", node.value)
            names += re.findall(r"^_\w\w+$", node.value)
    found = {name for name in modules if name.split(".")[0] == "ray"} - PUBLIC_MODULES
    return found | (set(filter(is_private, names)) - own if handles_rays_objects else set())


def test_only_one_module_uses_what_is_private_to_ray():
    uses = {
        str(file.relative_to(SOURCE)): found
        for file in SOURCE.rglob("*.py")
        if file != INTERNALS
        and (found := private_uses(file.read_text(), file.parent == INTERNALS.parent))
    }
    assert uses == {}


@pytest.mark.parametrize(
    "source",
    [
        "from ray._private.state import state",
        "from ray import _raylet",
        "import ray.core.generated",
        "ray._private.worker",
        "def named(self): return self._function_name",
        "actor.__ray_metadata__",
        "ray.init(_temp_dir=folder)",
        "ray.init(**{'_temp_dir': folder})",
        "SCRIPT = 'from ray._common import utils'",
    ],
)
def test_a_private_use_is_found(source):
    assert private_uses(source)
