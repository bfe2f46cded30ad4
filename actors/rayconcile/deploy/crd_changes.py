"""What a generated CRD changes of an installed one, apart from the schemas of its versions."""

from collections.abc import Iterator

from rayconcile.kube.kinds import Object

_TEXT = {"type": "string"}
_CONDITION = {"type", "status", "reason", "message", "lastTransitionTime", "observedGeneration"}


def schemas_of(crd: Object) -> dict[str, Object]:
    """By the name of each served version."""
    served = (version for version in crd["spec"]["versions"] if version["served"])
    return {version["name"]: version["schema"]["openAPIV3Schema"] for version in served}


def is_generated(crd: Object) -> bool:
    """Whether Rayconcile wrote it. Any other CRD is not meant to be replaced by a model's."""
    return any(map(_looks_generated, schemas_of(crd).values()))


def obstacles(installed: Object, generated: Object) -> Iterator[str]:
    """Why the generated CRD cannot take the place of the installed one."""
    old, new = installed["spec"], generated["spec"]
    for what, before, after in (
        ("scope", old["scope"], new["scope"]),
        ("kind", old["names"]["kind"], new["names"]["kind"]),
        ("plural", old["names"]["plural"], new["names"]["plural"]),
    ):
        if before != after:
            yield (
                f"its {what} changes from {before} to {after}, which the server does not allow; "
                f"keep {before}, or move the objects to a new kind"
            )
    if dropped := _stored_versions(installed) - {version["name"] for version in new["versions"]}:
        yield (
            f"it may have objects stored in {', '.join(sorted(dropped))}, so the server would "
            "refuse the generated CRD; keep that version until `rayconcile migrate` has run"
        )


def withdrawn(installed: Object, generated: Object) -> Iterator[str]:
    """What clients can no longer ask for. No stored object is affected."""
    old, new = installed["spec"], generated["spec"]
    for name in old["names"].get("shortNames", ()):
        if name not in new["names"].get("shortNames", ()):
            yield f"the short name {name} is removed"
    versions = {version["name"]: version for version in new["versions"]}
    for before in (version for version in old["versions"] if version["served"]):
        name = before["name"]
        if (after := versions.get(name)) is None:
            # The removal of a stored version is an obstacle.
            yield from () if name in _stored_versions(installed) else [f"{name} is removed"]
        elif not after["served"]:
            yield f"{name} is no longer served"
        else:
            for subresource, paths in before.get("subresources", {}).items():
                if (kept := after.get("subresources", {}).get(subresource)) is None:
                    yield f"{name} loses its {subresource} subresource"
                elif not paths.items() <= kept.items():
                    yield f"the {subresource} subresource of {name} uses other fields"


def _stored_versions(crd: Object) -> set[str]:
    return set(crd.get("status", {}).get("storedVersions") or ())


def _looks_generated(schema: Object) -> bool:
    """Ours has a bare `kind`, and every field of a condition, some of them bare too.

    Other generators describe or limit these, and people who write a CRD leave `kind` out.
    """
    fields = schema.get("properties", {})
    conditions = fields.get("status", {}).get("properties", {}).get("conditions", {})
    item = conditions.get("items", {})
    known = item.get("properties", {})
    bare = [known.get(name) == _TEXT for name in ("type", "reason", "message")]
    if not (known.keys() >= _CONDITION and any(bare)):
        return False
    if "x-kubernetes-group-version-kind" not in schema:
        return bool(fields.get("kind") == _TEXT)
    # A published schema has the server's own `kind`, so the conditions alone must tell.
    keyed = conditions.get("x-kubernetes-list-map-keys") == ["type"]
    return all(bare) and keyed and item.get("required") == ["type", "status"]
