"""Pickles the author's code as references into source that each process imports for itself.

The process that reads such a pickle fetches the source first if it must, so this serves the plan
and the author's own Ray tasks and actors alike.
"""

import functools
import importlib
import io
import pickle
import sys
import threading
import zlib
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from ray import cloudpickle

from rayconcile.backends.ray import internals, job_store
from rayconcile.backends.ray.addresses import Address, Addresses
from rayconcile.backends.ray.readings import keep_reporting
from rayconcile.backends.ray.source import Installed, SourceCode
from rayconcile.errors import RayconcileError

_Pickler: Any = cloudpickle.Pickler
_opened: set[bytes] = set()
_opening = threading.RLock()


class References:
    def __init__(self, key: bytes, installed: Installed) -> None:
        self._key, self._installed = key, installed
        self._owns = functools.cache(self._is_authored)
        self._addresses = functools.cache(lambda name: Addresses(self._owns, [sys.modules[name]]))

    def dumps(self, value: object, modules: Iterable[ModuleType]) -> bytes:
        """Whatever `modules` made at their top level is referred to, be it code or not."""
        addresses, references = Addresses(self._owns, modules), self

        class Pickler(_Pickler):  # type: ignore[misc]
            def reducer_override(self, obj: Any) -> Any:
                if (address := addresses.of(obj)) is not None:
                    return _find, (references._key, address)
                return references._reduce_code(self, obj) or super().reducer_override(obj)

        Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def adopt(self) -> None:
        """Say that this process has the modules, and make Ray refer to them from now on.

        Ray would copy a remote function with the globals that it uses, and has no setting for that.
        """
        _opened.add(self._key)
        internals.before_each_pickle(self._reduce_code)

    def _reduce_code(self, pickler: Any, obj: Any) -> tuple[Any, ...] | None:
        """Data is left to be copied, since it may have changed since the import."""
        if isinstance(obj, ModuleType):
            return (_module, (self._key, obj.__name__)) if self._owns(obj.__name__) else None
        home = getattr(obj, "__module__", None) if callable(obj) else None
        named = isinstance(home, str) and self._owns(home) and hasattr(obj, "__qualname__")
        if named and (address := self._addresses(home).of(obj)) is not None:
            return _find, (self._key, address)
        if isinstance(obj, FunctionType) and self._owns(obj.__globals__.get("__name__")):
            # Made during a call. Its closure is copied, and its globals are the module's own.
            code, cells, rest = internals.reduce_without_globals(pickler, obj)
            module = sys.modules[obj.__globals__["__name__"]]
            return _function, (module, code, cells), *rest
        return None

    def _is_authored(self, name: str | None) -> bool:
        module = sys.modules.get(name or "")
        ours = (name or "").partition(".")[0] in ("rayconcile", "__main__")
        return isinstance(module, ModuleType) and not ours and self._installed.owns(module)


def publish(code: SourceCode) -> References:
    """Call it in the driver, which has imported the code already."""
    key = job_store.job_key("source")
    job_store.put(key, zlib.compress(pickle.dumps(code), 1), timeout=None)
    return References(key, Installed(code))


def _module(key: bytes, name: str) -> ModuleType:
    with _opening:
        if key not in _opened:
            if (packed := job_store.get(key)) is None:
                raise RayconcileError("the replica whose code this is has ended; start it again")
            code: SourceCode = pickle.loads(zlib.decompress(packed))
            References(key, code.install(job_store.node_folder())).adopt()
            keep_reporting()
    return importlib.import_module(name)


def _find(key: bytes, address: Address) -> Any:
    return address.find(_module(key, address.module))


def _function(module: ModuleType, code: CodeType, cells: tuple[CellType, ...] | None) -> Any:
    return FunctionType(code, vars(module), closure=cells)
