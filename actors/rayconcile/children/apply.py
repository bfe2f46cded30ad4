"""What an apply must send, given the manifest and the object as it is."""

from collections.abc import Container
from dataclasses import dataclass, field

from rayconcile.children.claims import APPLIED, SHARED, claim, claims_on, keep_claims
from rayconcile.children.managers import Managers, sections_of
from rayconcile.children.unchanged import already_applied, fingerprint
from rayconcile.kube.kinds import Object
from rayconcile.kube.ownership import adopt, controller_of, without_controller


@dataclass(frozen=True)
class Apply:
    manifest: Object
    owner: Object
    """The object of the run."""
    owned: bool
    field_manager: str | None
    after_patch: bool
    """Whether this run has patched the object, which the apply must not undo."""


@dataclass(frozen=True)
class Decision:
    body: Object
    manager: str
    send: bool = True
    edits: Object = field(default_factory=dict)
    """A merge patch of the metadata, to send first."""
    fingerprint: bytes | None = None
    """The one by which the apply is known to change nothing."""


def decide(
    apply: Apply, live: Object | None, managers: Managers, settled: Container[bytes]
) -> Decision:
    """For an object that the owner controls or may adopt. `settled` has earlier fingerprints."""
    manifest, owner = apply.manifest, apply.owner["metadata"]["uid"]
    body = {**manifest, "metadata": dict(manifest["metadata"])}
    manager = managers.stored_as(apply.field_manager)
    if apply.owned:
        adopt(body, apply.owner)
        if managers.prunes(body):
            claim(body, APPLIED, managers)
    elif live is not None and _may_be_pruned(live, owner):
        claim(body, APPLIED if controller_of(live)[0] == owner else SHARED, managers)
    if live is None or body["metadata"].get("uid") not in (None, live["metadata"].get("uid")):
        return Decision(body, manager)
    keep_claims(body, live, manager, managers)
    same, digest = already_applied(body, live, manager), None
    if not same and settled:
        same = (digest := fingerprint(body, live, manager)) in settled
    edits = without_controller(live) if apply.owned and controller_of(live)[0] != owner else {}
    sections = {} if apply.after_patch else sections_of(manifest)
    if entries := managers.handed_over(live, apply.field_manager, sections, apply.owned, not same):
        edits["managedFields"] = entries
    return Decision(body, manager, bool(edits) or not same, edits, digest)


def _may_be_pruned(live: Object, owner: str) -> bool:
    """An apply with `owned=False` wants the object too. One of the run's own object does not."""
    is_child = controller_of(live)[0] is not None and bool(claims_on(live))
    return is_child and live["metadata"].get("uid") != owner
