"""Answers `ctx.cache` from a kind's watches."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rayconcile.errors import ConfigError, RayconcileError
from rayconcile.kube import codec
from rayconcile.kube.kinds import Kind, Object
from rayconcile.kube.selectors import LabelSelector
from rayconcile.watch.feed import Query
from rayconcile.watch.informer import Informer
from rayconcile.watch.store import Record, is_covered, is_older
from rayconcile.watch.written import Written

_BY_NAME = re.compile(r"metadata\.name==?([^,]+)")


@dataclass(frozen=True)
class CacheRead:
    kind: Kind
    namespace: str | None
    """`None` is every namespace that is watched."""
    name: str | None = None
    label_selector: str | None = None
    index: tuple[str, str] | None = None
    written: tuple[Written, ...] = ()
    """The reader's own writes, which the answer must show."""


class PartialCacheError(RayconcileError):
    """The reader must ask the server, as when this replica holds only some shards' objects."""


async def read_cache(read: CacheRead, informers: Sequence[Informer]) -> list[bytes]:
    """A watch that fetched metadata alone starts to fetch bodies at its first read."""
    covering = [informer for informer in informers if _covers(informer, read)]
    if not covering:
        _check_selected(informers, read)
        what = f"{read.kind} {read.name or ''}".rstrip()
        where = f" in namespace {read.namespace}" if read.namespace else ""
        raise ConfigError(
            f"no watch covers {what}{where}, so it is not in ctx.cache; "
            "declare one with watches= or owns=, or read it live with ctx.get or ctx.list"
        )
    covering = [one for one in covering if not _has_whole(one, covering)]
    if any(informer.feed.admits for informer in covering):
        place = (read.namespace or "", read.name or "")
        if not any(informer.feed.store.get(*place) for informer in covering):
            raise PartialCacheError(str(read.kind))
    # A run's own watches are synced. Another controller's may never be.
    covering = [informer for informer in covering if informer.feed.synced] or covering
    for informer in covering:
        informer.fetch_bodies()
        await informer.wait_listed(read.namespace)
    # First: a write that a watch shows only while this read pauses may be missing from its records.
    unshown = _unshown(covering, read)
    newest: dict[tuple[str, str], Record] = {}
    for informer in covering:
        async for record in informer.feed.slicer.each(await _matches(informer, read)):
            seen = newest.get(record.key[:2])
            if seen is None or is_older(seen.version, record.version):
                newest[record.key[:2]] = record
    # Watches overlap and lag apart. One that is behind still holds what has since changed or gone.
    for informer in covering if len(covering) > 1 else ():
        async for record in informer.feed.slicer.each(newest.values()):
            if _knows_better(informer, record):
                del newest[record.key[:2]]
                later = informer.feed.store.find(record.key)
                if later is not None and _is_asked(informer, later.unpack(), read):
                    newest[record.key[:2]] = later
    # A namespace that left during the read took its objects out of the store.
    _check_selected(covering, read)
    _overlay(newest, unshown, covering, read)
    if read.name and not newest and any(informer.feed.admits for informer in covering):
        raise PartialCacheError(str(read.kind))
    return [newest[place].body for place in sorted(newest)]


def _has_whole(part: Informer, informers: Sequence[Informer]) -> bool:
    """Whether `part` is cut by shard, and another watch holds all that it would hold uncut."""
    query = part.feed.query
    wider = (query, Query(query.kind, query.namespace), Query(query.kind))
    return part.feed.admits is not None and any(
        one.feed.admits is None and one.feed.synced and one.feed.query in wider for one in informers
    )


def is_shown(written: Written, informers: Iterable[Informer]) -> bool:
    """Whether every watch of its kind has got as far as this write. A deletion has no version."""
    watches = (one for one in informers if one.feed.query.kind == written.kind)
    return written.kind is not None and all(_has_reached(one, written) for one in watches)


def _check_selected(informers: Iterable[Informer], read: CacheRead) -> None:
    watches = (one for one in informers if one.feed.query.kind == read.kind)
    if any(one.is_unselected(read.namespace) for one in watches):
        raise ConfigError(
            f"namespace {read.namespace} does not match namespace_selector, so no watch covers its "
            f"{read.kind} for ctx.cache; read it live with ctx.get or ctx.list"
        )


async def _matches(informer: Informer, read: CacheRead) -> list[Record]:
    selector = LabelSelector.parse(read.label_selector or "")
    namespace = _namespace(informer, read)
    return [
        record
        async for record in informer.feed.slicer.each(await _candidates(informer, read, selector))
        if namespace in (None, record.key.namespace)
        and (not selector.requirements or selector.matches(record.unpack()))
    ]


async def _candidates(
    informer: Informer, read: CacheRead, selector: LabelSelector
) -> Iterable[Record]:
    store, namespace, indexes = informer.feed.store, _namespace(informer, read), informer.indexes
    if read.name is not None:
        if namespace is None:
            return store.named(read.name)
        return filter(None, [store.get(namespace, read.name)])
    if read.index is not None:
        return indexes.declared[read.index[0]].find(read.index[1])
    options = [
        [f"{one.key}={value}" for value in one.values]
        for one in selector.requirements
        if one.operator == "in"
    ]
    nearby = store if namespace is None else store.within(namespace)
    if options:
        index = await indexes.labels()
        rarest = min(options, key=lambda labels: sum(map(index.count, labels)))
        if sum(map(index.count, rarest)) <= len(nearby):
            return [record for label in rarest for record in index.find(label)]
    return nearby


def _unshown(covering: Sequence[Informer], read: CacheRead) -> list[tuple[Written, Object]]:
    """The reader's own writes that no watch has shown yet, each with its object."""
    unshown = []
    for written in read.written:
        if written.kind is None or is_shown(written, covering):
            continue
        obj = codec.loads(written.body)
        if not any(_has_passed(one, written, obj) for one in covering):
            unshown.append((written, obj))
    return unshown


def _overlay(
    found: dict[tuple[str, str], Record],
    unshown: Iterable[tuple[Written, Object]],
    covering: Sequence[Informer],
    read: CacheRead,
) -> None:
    for written, obj in unshown:
        place = written.key[:2]
        if place in found and is_older(written.version, found[place].version):
            continue
        found.pop(place, None)
        if any(_would_hold(one, obj) and _is_asked(one, obj, read) for one in covering):
            found[place] = Record(obj, managers=True)
    if gone := {written.key.uid for written in read.written if written.kind is None}:
        for place in [place for place, record in found.items() if record.key.uid in gone]:
            del found[place]


def _is_asked(informer: Informer, obj: Object, read: CacheRead) -> bool:
    meta = obj["metadata"]
    if read.index is not None:
        name, value = read.index
        if value not in informer.indexes.declared[name].values_of(obj):
            return False
    return (
        _namespace(informer, read) in (None, meta.get("namespace") or "")
        and read.name in (None, meta["name"])
        and LabelSelector.parse(read.label_selector or "").matches(obj)
    )


def _has_reached(informer: Informer, change: Written | Record) -> bool:
    stored = informer.feed.store.find(change.key)
    if stored is not None and is_covered(change.version, stored.version):
        return True
    watches = informer.serving(change.key.namespace)
    return all(is_covered(change.version, watch.version) for watch in watches)


def _has_passed(informer: Informer, change: Written | Record, obj: Object) -> bool:
    """Whether the watch has shown this state of the object, and so holds it or something later."""
    return _has_reached(informer, change) and _would_hold(informer, obj)


def _knows_better(informer: Informer, record: Record) -> bool:
    stored = informer.feed.store.find(record.key)
    if stored is not None:
        return is_older(record.version, stored.version)
    selects_fields = informer.feed.query.field_selector and _watched_name(informer) is None
    return not selects_fields and _has_passed(informer, record, record.unpack())


def _would_hold(informer: Informer, obj: Object) -> bool:
    query, meta = informer.feed.query, obj["metadata"]
    namespace = meta.get("namespace")
    if namespace and (query.namespace not in (None, namespace) or not informer.serving(namespace)):
        return False
    if _watched_name(informer) is None and query.field_selector:
        # Only the server can judge other fields.
        return informer.feed.store.get(namespace or "", meta["name"]) is not None
    named = _watched_name(informer) in (None, meta["name"])
    return named and LabelSelector.parse(query.label_selector or "").matches(obj)


def _watched_name(informer: Informer) -> str | None:
    match = _BY_NAME.fullmatch(informer.feed.query.field_selector or "")
    return match[1] if match else None


def _namespace(informer: Informer, read: CacheRead) -> str | None:
    return read.namespace if informer.is_namespaced else ""


def _covers(informer: Informer, read: CacheRead) -> bool:
    query, namespace = informer.feed.query, _namespace(informer, read)
    if query.kind != read.kind:
        return False
    if namespace and (query.namespace not in (None, namespace) or not informer.serving(namespace)):
        return False
    return read.name is None or _watched_name(informer) in (None, read.name)
