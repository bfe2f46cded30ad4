"""Keeps the sample objects changing, and collects the garbage that this leaves."""

import contextlib
import random
import threading
from collections.abc import Iterator, Sequence

from rayconcile.chaos.audit import AuditReader
from rayconcile.chaos.recording import version_of
from rayconcile.chaos.samples import Sample
from rayconcile.errors import ApiError
from rayconcile.kube.kinds import Kind, Object
from rayconcile.testing.kube import Kube

_PACE = 0.15
_DELETE_SHARE = 0.2


class Churn:
    def __init__(
        self,
        kube: Kube,
        samples: Sequence[Sample],
        kinds: Sequence[Kind],
        audit: AuditReader,
        seed: int,
    ) -> None:
        self.primaries = [sample for sample in samples if sample.is_of(kinds)]
        self.floors: dict[str, int] = {}
        """By UID, the version of the last change that must cause a run."""
        self.forced: set[str] = set()
        """The UIDs whose finalizers were taken off by force."""
        self.running = False
        self.failure: Exception | None = None
        self._kube, self._samples, self._audit = kube, samples, audit
        self._changing = [s for s in samples if s.is_of(kinds) or len(s.versions) > 1]
        self._random = random.Random(f"churn {seed}")
        self._turns = dict.fromkeys(samples, 0)
        self._applied: dict[str, Object] = {}
        self._deleting = True
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="churn", daemon=True)

    def start(self) -> None:
        self.restore()
        self.running = True
        self._thread.start()

    def pause(self) -> None:
        with self._lock:
            self.running = False

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    @contextlib.contextmanager
    def without_deletions(self) -> Iterator[None]:
        """Unless deleting is the only way to change anything."""
        self._deleting = all(len(sample.versions) == 1 for sample in self.primaries)
        try:
            yield
        finally:
            self._deleting = True

    def live(self, sample: Sample) -> Object | None:
        return self._kube.get(sample.kind, sample.name, sample.namespace)

    def restore(self) -> None:
        """Create each sample that is absent."""
        with self._lock:
            for sample in self._samples:
                if self.live(sample) is None:
                    self._advance(sample)

    def delete(self, sample: Sample) -> None:
        """With a precondition, or the server may overlook a finalizer that is being attached."""
        namespace = sample.namespace or self._kube.namespace
        path = self._kube.endpoint(sample.kind).path(namespace, sample.name)
        while live := self.live(sample):
            unchanged = {"resourceVersion": live["metadata"]["resourceVersion"]}
            options = {"propagationPolicy": "Background", "preconditions": unchanged}
            try:
                self._kube.request("DELETE", path, options)
            except ApiError as error:
                if error.status not in (404, 409):
                    raise
            else:
                return

    def replace(self, sample: Sample) -> str:
        """Delete it, finalizers or not, and make a namesake. Returns the new UID."""
        with self._lock:
            self.delete(sample)
            if old := self.live(sample):
                self.forced.add(old["metadata"]["uid"])
                patch = {"metadata": {"finalizers": None}}
                self._kube.patch(sample.kind, sample.name, patch, sample.namespace)
            return self._advance(sample)

    def step(self) -> None:
        with self._lock:
            sample = self._random.choice(self._changing)
            live = self.live(sample)
            to_delete = self._random.random() < _DELETE_SHARE or len(sample.versions) == 1
            if live and "deletionTimestamp" in live["metadata"]:
                return
            if live and to_delete and self._deleting and sample in self.primaries:
                self.delete(sample)
            else:
                self._advance(sample)

    def _run(self) -> None:
        try:
            while not self._closed.wait(_PACE):
                # The API server may be down, or a change may be to an immutable field.
                with contextlib.suppress(ApiError), self._lock:
                    if self.running:
                        self.step()
                with contextlib.suppress(ApiError):
                    self._collect_garbage()
        except Exception as error:
            self.failure = error

    def _advance(self, sample: Sample) -> str:
        version = sample.versions[self._turns[sample] % len(sample.versions)]
        self._turns[sample] += 1
        meta = self._kube.apply(version)["metadata"]
        uid: str = meta["uid"]
        causing_no_run = ("apiVersion", "metadata", "status")
        content = {key: value for key, value in version.items() if key not in causing_no_run}
        if self._applied.get(uid) != content:
            self._applied[uid], self.floors[uid] = content, version_of(meta)
        return uid

    def _collect_garbage(self) -> None:
        """Kubernetes' own collector takes up to 30 s to notice a new kind."""
        for kind in list(self._audit.refresh().owned_kinds):
            # Children first: an owner that is absent from a later list is gone for good.
            children = self._kube.list(kind, all_namespaces=True)
            uids: dict[str, set[str]] = {}
            for meta in (child["metadata"] for child in children):
                owners = [
                    (f"{owner['apiVersion']}/{owner['kind']}", owner["uid"])
                    for owner in meta.get("ownerReferences", ())
                ]
                for owner in {owner for owner, _ in owners} - uids.keys():
                    found = self._kube.list(owner, all_namespaces=True)
                    uids[owner] = {one["metadata"]["uid"] for one in found}
                orphaned = owners and not any(uid in uids[owner] for owner, uid in owners)
                if orphaned and "deletionTimestamp" not in meta:
                    path = self._kube.endpoint(kind).path(meta.get("namespace"), meta["name"])
                    options = {"preconditions": {"uid": meta["uid"]}}
                    self._kube.request(
                        "DELETE", path, options | {"propagationPolicy": "Background"}
                    )
