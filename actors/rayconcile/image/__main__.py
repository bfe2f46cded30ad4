"""`python WHEEL/rayconcile/image FOLDER RUNTIME` installs the project in FOLDER for an image.

Users' Dockerfiles hold that command. It runs from inside Rayconcile's wheel before anything is
installed, so it imports only the standard library.
"""

import argparse
import compileall
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

_FOR_DEVELOPMENT = ("psutil", "py-rattler", "watchfiles")
_LEFT_OUT = {"ray": _FOR_DEVELOPMENT, "local": (*_FOR_DEVELOPMENT, "ray")}
_RARELY_IMPORTED = re.compile(r"/(kubernetes/(aio|client/api)|pygments|pip)/")
"""Their bytecode would be a fifth of the image."""


def drop_requirements(wheel: Path, names: tuple[str, ...]) -> None:
    """pip cannot skip a dependency. A project that asks for one of these itself still gets it."""
    with zipfile.ZipFile(wheel) as archive:
        files = [(entry, archive.read(entry)) for entry in archive.infolist()]
    unwanted = re.compile(rf"(?m)^Requires-Dist: ({'|'.join(names)})(?![-\w.]).*\n".encode())
    with zipfile.ZipFile(wheel, "w") as archive:
        for entry, content in files:
            is_metadata = entry.filename.endswith(".dist-info/METADATA")
            archive.writestr(entry, unwanted.sub(b"", content) if is_metadata else content)


def main() -> int:
    parser = argparse.ArgumentParser(prog="WHEEL/rayconcile/image")
    parser.add_argument("folder", type=Path)
    parser.add_argument("runtime", choices=list(_LEFT_OUT))
    arguments = parser.parse_args()
    drop_requirements(Path(__file__).parents[2], _LEFT_OUT[arguments.runtime])
    pip = [sys.executable, "-I", "-m", "pip", "install", "--no-cache-dir", "--no-compile"]
    if failure := subprocess.call([*pip, arguments.folder.resolve()]):
        return failure
    # A pod cannot write bytecode, and would compile every module at each start.
    compileall.compile_dir(sysconfig.get_path("purelib"), rx=_RARELY_IMPORTED, quiet=2)
    return 0


if __name__ == "__main__":
    sys.exit(main())
