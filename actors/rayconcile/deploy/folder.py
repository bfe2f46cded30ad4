"""Writes manifests to a folder, and replaces or removes only what it wrote there before."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rayconcile.errors import ConfigError

HEADER = "# Written by `rayconcile manifests`.\n"
_RECORD = ".rayconcile.json"


@dataclass(frozen=True)
class Files:
    """Texts, by their paths in the folder."""

    title: str
    generated: Mapping[str, str]
    starters: Mapping[str, str]
    """Written once, and from then on the user's."""


def write_parts(folder: Path, texts: Mapping[str, str]) -> Iterator[str]:
    """A file whose text is empty is removed. Yields a line for each change."""
    with _explaining(folder):
        for name in texts:
            path = folder / name
            if path.exists() and not _text_of(path).startswith(HEADER):
                raise ConfigError(f"{path} was not written by this command; move it away first")
        yield from _store(folder, {name: text and HEADER + text for name, text in texts.items()})


def write_package(folder: Path, files: Files) -> Iterator[str]:
    """People edit a chart's values, so each file must be as the record says that it was left."""
    with _explaining(folder):
        record = _read_record(folder / _RECORD, files.title)
        texts = dict.fromkeys(record, "") | dict(files.generated)
        for name, text in texts.items():
            path = folder / name
            if path.exists() and _digest(_text_of(path)) not in (record.get(name), _digest(text)):
                how = "was edited" if name in record else "was not written by this command"
                raise ConfigError(
                    f"{path} {how}, and would be lost; move it away first. "
                    "Keep changes in a values file or an overlay of your own"
                )
        texts |= {k: text for k, text in files.starters.items() if not (folder / k).exists()}
        yield from _store(folder, texts)
        digests = {name: _digest(text) for name, text in files.generated.items()}
        text = json.dumps({"holds": files.title, "files": digests}, indent=2)
        (folder / _RECORD).write_text(f"{text}\n", encoding="utf-8")


def _store(folder: Path, texts: Mapping[str, str]) -> Iterator[str]:
    for name, text in texts.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if text:
            path.write_text(text, encoding="utf-8")
            yield f"Wrote {path}"
        elif path.exists():
            path.unlink()
            yield f"Removed {path}"


def _read_record(path: Path, title: str) -> dict[str, str]:
    if not path.exists():
        return {}
    try:
        whole = json.loads(path.read_bytes())
        holds, record = whole["holds"], dict(whole["files"])
    except (ValueError, TypeError, KeyError) as error:
        raise ConfigError(f"{path} is damaged ({error}); restore it, or use a new folder") from None
    if holds != title:
        raise ConfigError(f"{path.parent} holds {holds}; write {title} to another folder")
    inside = path.parent.resolve()
    return {k: v for k, v in record.items() if (inside / k).resolve().is_relative_to(inside)}


def _text_of(path: Path) -> str:
    """As text, since Git may change the ends of lines."""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@contextlib.contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}") from None
