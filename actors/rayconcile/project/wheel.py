"""This copy of Rayconcile as a wheel, whether it came from a wheel, a git URL or a checkout.

No index has Rayconcile, and neither an image build nor a colleague can reach a path on this
machine. So each project keeps a wheel of its own.
"""

import base64
import hashlib
import importlib.metadata
import io
import json
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

_PACKAGE = Path(__file__).parents[1]
_WHEEL = b"Wheel-Version: 1.0\nGenerator: rayconcile\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def own_wheel() -> tuple[str, bytes]:
    """Its file's name, and its content."""
    installed = importlib.metadata.distribution("rayconcile")
    stem = f"rayconcile-{installed.version}"
    # An editable install has most of its files in the checkout, and lists only the others.
    places = {path.as_posix(): Path(path.locate()) for path in installed.files or ()}
    places |= {path.relative_to(_PACKAGE.parent).as_posix(): path for path in _PACKAGE.rglob("*")}
    files = {
        name: path.read_bytes()
        for name, path in sorted(places.items())
        if name.startswith("rayconcile/") and "__pycache__" not in name and path.is_file()
    }
    for name in ("METADATA", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL
    record = f"{stem}.dist-info/RECORD"
    lines = (f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items())
    files[record] = f"{''.join(lines)}{record},,\n".encode()
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", content.getvalue()


def origin() -> str | None:
    """What pip was given to install this copy, if it left a note."""
    if not (text := importlib.metadata.distribution("rayconcile").read_text("direct_url.json")):
        return None
    note = json.loads(text)
    url: str = note["url"]
    if "vcs_info" in note:
        return f"{note['vcs_info']['vcs']}+{url}@{note['vcs_info']['commit_id']}"
    return unquote(urlsplit(url).path) if url.startswith("file:") else url


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
