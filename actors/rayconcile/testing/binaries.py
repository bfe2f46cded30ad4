"""Finds the control plane's programs, and fetches them from conda-forge on first use."""

import asyncio
import fcntl
import os
import platform
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rayconcile.errors import RayconcileError

KUBERNETES_VERSION = "1.34.3"
ETCD_VERSION = "3.4.16"

# The packages hold these too, at some 80 MB each.
_UNUSED = ("kube-proxy", "kube-scheduler", "kubeadm", "kubelet")


def find(name: str) -> Path:
    """The path of `etcd`, `kube-apiserver`, `kube-controller-manager` or `kubectl`."""
    if assets := os.environ.get("KUBEBUILDER_ASSETS"):
        path = Path(assets, name).absolute()
        if path.is_file():
            return path
        # envtest's folders have no controller manager, so that one alone may be fetched.
        if name != "kube-controller-manager":
            raise RayconcileError(
                f"KUBEBUILDER_ASSETS is {assets}, which holds no {name}; "
                "put it there, or unset the variable to have it downloaded"
            )
    return installed() / "bin" / name


def cache_folder() -> Path:
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or default).expanduser() / "rayconcile"


def installed(kubernetes: str = KUBERNETES_VERSION) -> Path:
    """The folder whose `bin` holds that version of the control plane."""
    name = f"kubernetes-{kubernetes}-etcd-{ETCD_VERSION}"
    packages = [f"kubernetes-{part}=={kubernetes}" for part in ("server", "client")]
    try:
        return fetched(f"Kubernetes {kubernetes}", name, [*packages, f"etcd=={ETCD_VERSION}"])
    except Exception as error:
        raise RayconcileError(
            f"cannot fetch the local control plane from conda-forge into {cache_folder()}: "
            f"{error}\nCheck the network, or set KUBEBUILDER_ASSETS to a folder that holds etcd, "
            "kube-apiserver and kubectl."
        ) from error


def fetched(title: str, name: str, packages: Sequence[str]) -> Path:
    """A folder of the cache with these conda-forge packages, which are fetched only once."""
    cache = cache_folder()
    prefix = cache / f"{name}-{platform.machine()}"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"Fetching {title} into {cache}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            # The caller's thread may already run an event loop.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, _fetch(packages, prefix, cache / "downloads")).result()
            complete.touch()
    return prefix


async def _fetch(packages: Sequence[str], prefix: Path, downloads: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=downloads / "index", show_progress=True),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=True)
    shutil.rmtree(downloads, ignore_errors=True)
    for name in _UNUSED:
        (prefix / "bin" / name).unlink(missing_ok=True)
