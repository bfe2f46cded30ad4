"""Which namespaces an operator serves, when that is several but not all."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Iterable

from rayconcile.api.settings import Settings
from rayconcile.clock import Clock
from rayconcile.errors import RayconcileError
from rayconcile.kube.client import Client
from rayconcile.kube.kinds import Kind
from rayconcile.watch.feed import Feed, Query
from rayconcile.watch.reflector import Reflector
from rayconcile.watch.slices import Slicer

_LOOK_AGAIN = 5.0
log = logging.getLogger("rayconcile")


class Namespaces:
    """A fixed list, or those that match a selector at each moment."""

    def __init__(self, client: Client, settings: Settings, slicer: Slicer, clock: Clock) -> None:
        self._listeners: list[Callable[[Iterable[str]], None]] = []
        self._client, self._listed = client, dict.fromkeys(settings.named_namespaces)
        self._missing: list[str] = []
        self.reflector: Reflector | None = None
        if settings.namespace_selector is not None:
            query = Query(Kind("", "v1", "Namespace"), None, settings.namespace_selector)
            feed = Feed(query, slicer, bodies=False)
            feed.listeners.append(lambda change: self._announce([change.last.key.name]))
            feed.on_state = lambda: self._announce(())
            self.reflector = Reflector(client, feed, settings.watch_timeout, clock)

    def __contains__(self, name: str) -> bool:
        if self.reflector is None:
            return name in self._listed
        return self.reflector.feed.store.get("", name) is not None

    async def changes(self) -> AsyncGenerator[list[str], None]:
        """All names once they are known, and then each time those that may have come or gone."""
        feed, news = self.reflector.feed if self.reflector else None, asyncio.Event()
        changed = dict.fromkeys([one.key.name for one in feed.store] if feed else self._listed)

        def hear(names: Iterable[str]) -> None:
            changed.update(dict.fromkeys(names))
            news.set()

        self._listeners.append(hear)
        try:
            while True:
                news.clear()
                if feed is None or feed.synced:
                    names = list(changed)
                    changed.clear()
                    yield names
                await news.wait()
        finally:
            self._listeners.remove(hear)

    @property
    def problems(self) -> list[str]:
        problems = [f"namespace {name} does not exist" for name in self._missing]
        own = None if self.reflector is None else self.reflector.problem
        return [*problems, own] if own else problems

    async def run(self) -> None:
        if self.reflector is not None:
            return await self.reflector.run()
        # A list in a namespace that is missing is empty, and is no error.
        self._missing = [name for name in self._listed if await self._is_missing(name)]
        for problem in self.problems:
            log.warning("%s; it will be served once it does", problem)
        while self._missing:
            await asyncio.sleep(_LOOK_AGAIN)
            self._missing = [name for name in self._missing if await self._is_missing(name)]

    async def _is_missing(self, name: str) -> bool:
        with contextlib.suppress(RayconcileError):
            return await self._client.find(f"/api/v1/namespaces/{name}") is None
        return False

    def _announce(self, names: Iterable[str]) -> None:
        for listener in self._listeners:
            listener(names)
