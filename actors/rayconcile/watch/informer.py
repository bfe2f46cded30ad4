"""One feed, and the watches that fill it: a single one, or one for each namespace."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable

from rayconcile.clock import Clock
from rayconcile.errors import RayconcileError
from rayconcile.kube.client import Client
from rayconcile.watch.feed import Feed
from rayconcile.watch.index import Indexes
from rayconcile.watch.namespaces import Namespaces
from rayconcile.watch.reflector import NotServedError, Reflector, ScopeChangedError

_LONGEST_WAIT = 60.0
"""For a watch that may never start, as when an author's watcher stands in its place."""
_DISCOVERY_POLL = 3.0
log = logging.getLogger("rayconcile")


class Informer:
    """A namespace that cannot be watched is reported, and holds up no other.

    Each watch reports its own changes of state, so no event and no run visits every namespace.
    """

    def __init__(
        self,
        client: Client,
        feed: Feed,
        namespaces: Namespaces | None,
        watch_timeout: float,
        on_state: Callable[[], None],
        clock: Clock,
    ) -> None:
        self.feed, self.indexes = feed, Indexes(feed)
        self.unserved = False
        self.on_served: list[Callable[[str], None]] = []
        """Each is told in words when an optional kind comes or goes."""
        self._client = client
        self._reflector = functools.partial(
            Reflector, client, feed, watch_timeout, clock, on_state=self._note
        )
        self._whole = self._reflector(None)
        self._namespaces = namespaces if feed.query.namespace is None else None
        self._parts: dict[str, Reflector] | None = None
        self._listing: dict[Reflector, asyncio.Event] = {}
        """The watches that a read must wait for. Each event is set when that wait is over."""
        self._broken: dict[Reflector, str] = {}
        self._on_state, feed.on_state = on_state, self._feed_changed

    @property
    def reflectors(self) -> list[Reflector]:
        return [self._whole] if self._parts is None else list(self._parts.values())

    @property
    def is_namespaced(self) -> bool:
        return self._whole.endpoint is None or self._whole.endpoint.namespaced

    @property
    def problem(self) -> str | None:
        others = self._namespaces.problems if self._namespaces and self.is_namespaced else []
        if not (count := len(self._broken) + len(others)):
            return None
        first = next(iter(self._broken.values() or others))
        return first if count == 1 else f"{first} (and {count - 1} more)"

    @property
    def cut_off(self) -> bool:
        return any(one.cut_off for one in (*self._broken, *self._selector()))

    @property
    def is_ready(self) -> bool:
        """A namespace that was just selected, and is still being listed, is no fault."""
        if self._parts is None:
            sound = self._whole.is_ready
        else:
            served = not self._parts or len(self._broken) < len(self._parts)
            sound = served and all(one.forbidden for one in self._broken)
        return self.feed.synced and sound and all(one.is_ready for one in self._selector())

    def serving(self, namespace: str | None) -> list[Reflector]:
        """The watches that hold that namespace's objects, or with `None`, anyone's."""
        if self._parts is None or not namespace:
            return self.reflectors
        return [self._parts[namespace]] if namespace in self._parts else []

    def is_unselected(self, namespace: str | None) -> bool:
        """Whether `namespace_selector` is why no watch holds that namespace's objects."""
        return bool(namespace and self._selector() and not self.serving(namespace))

    def fetch_bodies(self) -> None:
        """Stop fetching metadata alone."""
        if not self.feed.bodies:
            self.feed.bodies = True
            for reflector in self.reflectors:
                reflector.follow_feed()
                self._note(reflector)

    async def wait_listed(self, namespace: str | None) -> None:
        """Until the store has that namespace, or with `None`, all that are selected by now."""
        if self._parts is None and not self._whole.is_current:
            self._note(self._whole)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_WAIT):
                    await self._until_listed(self._whole)
        whole = self._parts is None
        if not whole:
            for reflector in self.serving(namespace) if namespace else list(self._listing):
                await self._until_listed(reflector)
        for one in self.serving(namespace) if namespace or whole else self._broken:
            # A list of every namespace goes without those that are forbidden.
            excused = one.forbidden and not (namespace or whole)
            if not one.is_current and not excused:
                problem = one.problem or "its list has yet to arrive"
                raise RayconcileError(f"ctx.cache cannot read {self.feed.query.kind}: {problem}")

    async def evict(self) -> None:
        for reflector in self.reflectors:
            reflector.restart_list()
        await self.feed.evict()

    async def fill(self) -> None:
        if not self.unserved:
            await asyncio.gather(*(reflector.fill() for reflector in self.reflectors))

    async def run(self) -> None:
        while True:
            try:
                await self._watch()
            except* NotServedError:
                self.unserved = True
                await self._start_over()
                await self._until_served()
            except* ScopeChangedError:
                await self._start_over()

    async def _watch(self) -> None:
        if self._namespaces is None:
            await self._whole.run()
        elif (await self._whole.discover()).namespaced:
            await self._follow(self._namespaces)
        else:
            await self._whole.run(namespaced=False)

    async def _start_over(self) -> None:
        """Only a new CRD can have another scope, and the old one took its objects along."""
        for reflector in self.reflectors:
            self._forget(reflector)
        self._whole, self._parts = self._reflector(None), None
        await self.feed.replace(())

    async def _until_served(self) -> None:
        kind = self.feed.query.kind
        log.info("the cluster does not serve the optional kind %s", kind)
        self._set_unserved(True)
        while True:
            await asyncio.sleep(_DISCOVERY_POLL)
            with contextlib.suppress(RayconcileError):
                await self._client.endpoint(kind, fresh=True)
                break
        log.info("the cluster now serves %s", kind)
        self.feed.synced = False
        self._set_unserved(False)

    def _set_unserved(self, unserved: bool) -> None:
        self.unserved = unserved
        for listener in self.on_served:
            listener(f"{self.feed.query.kind} is {'no longer' if unserved else 'now'} served")
        self._note(self._whole)

    async def _follow(self, namespaces: Namespaces) -> None:
        """Keep one watch for each namespace."""
        tasks: dict[str, asyncio.Task[None]] = {}
        async with (
            asyncio.TaskGroup() as group,
            contextlib.aclosing(namespaces.changes()) as changes,
        ):
            async for names in changes:
                if self._parts is None:
                    self._parts = {}
                    self._forget(self._whole)
                for name in names:
                    if name in namespaces and name not in tasks:
                        self._parts[name] = self._reflector(name)
                        self._listing[self._parts[name]] = asyncio.Event()
                        tasks[name] = group.create_task(self._parts[name].run(namespaced=True))
                for name in names:
                    if name not in namespaces and name in tasks:
                        tasks[name].cancel()
                        await asyncio.wait([tasks.pop(name)])
                        self._forget(self._parts.pop(name))
                        await self.feed.replace((), name)
                self._announce()

    async def _until_listed(self, reflector: Reflector) -> None:
        if (listed := self._listing.get(reflector)) is not None:
            await listed.wait()

    def _selector(self) -> list[Reflector]:
        selector = self._namespaces and self.is_namespaced and self._namespaces.reflector
        return [selector] if selector else []

    def _feed_changed(self) -> None:
        """An author's watcher tells the feed alone that it has listed."""
        if self._parts is None:
            self._note(self._whole)

    def _note(self, reflector: Reflector) -> None:
        if reflector.problem is None:
            self._broken.pop(reflector, None)
        else:
            self._broken[reflector] = reflector.problem
        if not (reflector.problem or reflector.is_current):
            self._listing.setdefault(reflector, asyncio.Event())
        elif reflector in self._listing:
            self._listing.pop(reflector).set()
        self._announce()

    def _forget(self, reflector: Reflector) -> None:
        reflector.dropped = True
        self._broken.pop(reflector, None)
        if reflector in self._listing:
            self._listing.pop(reflector).set()

    def _announce(self) -> None:
        self.feed.synced |= self._parts is not None and not self._listing
        self._on_state()
