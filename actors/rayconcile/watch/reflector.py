"""Keeps a feed in step with the API server: list, watch, and relist when the watch is too old."""

import asyncio
import contextlib
import logging
import math
import random
from collections.abc import AsyncIterator, Callable

from rayconcile.clock import Clock, now
from rayconcile.errors import ApiError, RayconcileError
from rayconcile.kube.client import Client, pause_after
from rayconcile.kube.discovery import STALE
from rayconcile.kube.kinds import Endpoint, Object
from rayconcile.watch.feed import Feed

_AS_METADATA = "application/json;as={};g=meta.k8s.io;v=v1,application/json"
METADATA_LIST = {"Accept": _AS_METADATA.format("PartialObjectMetadataList")}
_METADATA_WATCH = {"Accept": _AS_METADATA.format("PartialObjectMetadata")}
_LONGEST_PAUSE = 3.0
_QUIET_RELISTS = 3
_LIST_POLL = 0.05

log = logging.getLogger("rayconcile")


class ScopeChangedError(Exception):
    """The kind was namespaced and is now cluster-scoped, or the reverse."""


class NotServedError(ScopeChangedError):
    """The cluster lacks an optional kind."""


def _is_cancelled() -> bool:
    """Apart, since a task that is a local of a frame in its own traceback is never freed."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class Reflector:
    """Never gives up. While it cannot watch, `problem` says why."""

    def __init__(
        self,
        client: Client,
        feed: Feed,
        watch_timeout: float,
        clock: Clock = now,
        namespace: str | None = None,
        on_state: Callable[["Reflector"], None] | None = None,
    ) -> None:
        """With a `namespace`, it fills that part of the feed alone."""
        self.feed, self.namespace = feed, namespace
        self.version = ""
        """The resource version up to which its part of the store is complete."""
        self.problem: str | None = None
        self.forbidden = False
        self.endpoint: Endpoint | None = None
        self.cut_off = False
        """Whether the problem is this replica's own, so that another might do better."""
        self.lists = 0
        self.dropped = False
        """Its part of the feed is no longer wanted, so a `fill` under way must end too."""
        self._client, self._watch_timeout, self._clock = client, watch_timeout, clock
        self._stall = math.ceil(watch_timeout) * 1.25 + 1
        self._heard_at = clock()
        self._on_state = on_state or (lambda reflector: feed.on_state())
        self._namespaced: bool | None = None
        self._version: str | None = None
        self._failures = 0
        self._broken_watches = 0
        """How many in a row have opened, and then failed before their first event."""
        self._bodies = False
        """Whether its latest list, begun or done, is stored whole."""
        self._has_bodies = False
        self._step: asyncio.Task[None] | None = None
        self._started = self._opened = False

    @property
    def age(self) -> float:
        """Seconds since the server was last heard."""
        return self._clock() - self._heard_at

    @property
    def is_ready(self) -> bool:
        return self._is_unused or (self._opened and not self.problem)

    @property
    def has_listed(self) -> bool:
        return self._is_unused or self.lists > 0

    @property
    def is_current(self) -> bool:
        """Whether the store has its objects, and has them whole if the feed wants that."""
        return self._is_unused or (self.lists > 0 and self._has_bodies >= self.feed.bodies)

    @property
    def _fetches_bodies(self) -> bool:
        return self._bodies or self.feed.is_child is not None

    @property
    def _is_unused(self) -> bool:
        """An author's watcher may fill the feed without ever running this."""
        return not self._started and self.namespace is None and self.feed.synced

    async def discover(self) -> Endpoint:
        self._started = True
        while self.endpoint is None:
            try:
                self.endpoint = await self._client.endpoint(self.feed.query.kind)
            except RayconcileError as error:
                await self._recover("list", error)
        self._report(None)
        return self.endpoint

    async def run(self, namespaced: bool | None = None) -> None:
        """Raises `ScopeChangedError` once the kind's scope is not what `namespaced` says."""
        self._started, self._namespaced, self._heard_at = True, namespaced, self._clock()
        self._check_silence()
        try:
            while True:
                await self._take_step("list" if self._version is None else "watch")
        finally:
            self._silence.cancel()

    async def _take_step(self, verb: str) -> None:
        self._step = asyncio.create_task(self._list() if verb == "list" else self._watch())
        try:
            await self._step
        except asyncio.CancelledError:
            if _is_cancelled():
                raise
        except ScopeChangedError:
            raise
        except RayconcileError as error:
            await self._recover(verb, error)
        except Exception as error:
            # The watch would replay what caused this for ever. A list goes past it.
            self._version = None
            await self._recover(verb, ApiError(500, type(error).__name__, "a bad answer"))
        finally:
            # An ended task holds its traceback, and through that this object: a cycle.
            self._step = None

    def _check_silence(self) -> None:
        left = 2 * self._stall - self.age
        if left < 0 and self.problem is None:
            kind = self.feed.query.kind
            self._report(f"the watch of {kind} is stuck: the server has gone silent")
        self._silence = asyncio.get_running_loop().call_later(max(left, 1), self._check_silence)

    def follow_feed(self) -> None:
        """List again if the feed now wants whole objects, and this fetched metadata alone."""
        if self._started and self._bodies != self.feed.bodies:
            self._bodies = self.feed.bodies
            self._list_again()

    def restart_list(self) -> bool:
        """A list under way has judged objects by an older `feed.admits`. Says if there is one."""
        if listing := self._version is None:
            self._list_again()
        return listing

    async def fill(self) -> None:
        """Add what `feed.admits` has come to take, while the watch goes on for all the rest."""
        lists, ended = self.lists, set[str]()
        if not self.restart_list():
            self.feed.ended.append(ended)
            try:
                async for obj in self._objects({}):
                    await self.feed.slicer.pause()
                    if self.dropped:
                        return
                    if self._version is None or self.lists != lists:
                        # A relist began after `admits` changed, and is newer than this list.
                        break
                    admitted = self.feed.admits is None or self.feed.admits(obj)
                    if admitted and obj["metadata"]["uid"] not in ended:
                        self.feed.put(obj)
                else:
                    return
            except Exception:
                # A relist reports what is wrong, and tries until it succeeds.
                self._list_again()
            finally:
                self.feed.ended = [uids for uids in self.feed.ended if uids is not ended]
        while self.lists == lists and not self.problem and not self.dropped:
            await asyncio.sleep(_LIST_POLL)

    def _list_again(self) -> None:
        self._version = None
        if self._step is not None:
            self._step.cancel()

    async def _objects(self, metadata: Object) -> AsyncIterator[Object]:
        """A whole list. `metadata` is given the list's own."""
        query = self.feed.query
        # Many namespaces' first lists share one discovery.
        fresh = bool(self.lists or self._failures or not self.namespace)
        endpoint = await self._client.endpoint(query.kind, fresh=fresh)
        if self._namespaced not in (None, endpoint.namespaced):
            raise ScopeChangedError
        self.endpoint = endpoint
        path = self.endpoint.path(self.namespace or query.namespace)
        headers = None if self._fetches_bodies else METADATA_LIST
        async for page in self._client.pages(path, query.params, headers):
            metadata |= page["metadata"]
            self._heard_at = self._clock()
            for obj in page.pop("items") or ():
                yield self._typed(obj)

    async def _list(self) -> None:
        self._bodies = bodies = self.feed.bodies
        metadata: Object = {}
        await self.feed.replace(self._objects(metadata), self.namespace)
        self._version = self.version = metadata["resourceVersion"]
        self._has_bodies, self._heard_at = bodies, self._clock()
        self.lists += 1
        self._on_state(self)

    async def _watch(self) -> None:
        assert self.endpoint is not None and self._version is not None
        query, opened = self.feed.query, self._clock()
        # The server ends a healthy watch before the stall deadline, however idle it is.
        lasts = math.ceil(self._watch_timeout * random.uniform(0.8, 1))
        params = {**query.params, "resourceVersion": self._version, "timeoutSeconds": str(lasts)}
        headers = None if self._fetches_bodies else _METADATA_WATCH
        path = self.endpoint.path(self.namespace or query.namespace)
        async with contextlib.AsyncExitStack() as cleanup:
            watch = self._client.watch(path, params, headers, self._stall)
            events = await cleanup.enter_async_context(watch)
            self._opened, self._heard_at = True, self._clock()
            self._broken_watches += 1
            if self._broken_watches <= _QUIET_RELISTS:
                self._report(None)
            # One that breaks each time must show that it now holds.
            proof = asyncio.get_running_loop().call_later(1, self._heard)
            cleanup.callback(proof.cancel)
            async for event in events:
                await self.feed.slicer.pause()
                obj = event["object"]
                if event["type"] == "DELETED":
                    self.feed.remove(self._typed(obj))
                elif event["type"] != "BOOKMARK":
                    self.feed.put(self._typed(obj))
                self._version = self.version = obj["metadata"]["resourceVersion"]
                self._heard()
        self._heard()
        # A server that ends each watch at once must not be asked in a tight loop.
        await asyncio.sleep(opened + 0.5 - self._clock())

    def _heard(self) -> None:
        self._heard_at, self._failures, self._broken_watches = self._clock(), 0, 0
        if self.problem is not None:
            self._report(None)

    def _typed(self, obj: Object) -> Object:
        """Items of a list, and metadata-only objects, do not name their kind."""
        kind = self.feed.query.kind
        obj["apiVersion"], obj["kind"] = kind.api_version, kind.name
        return obj

    async def _recover(self, verb: str, error: RayconcileError) -> None:
        status = error.status if isinstance(error, ApiError) else 0
        if self.feed.optional and status in (404, STALE):
            raise NotServedError
        too_new = "Too large resource version" in str(error)
        expired = status == 410 or too_new
        # A 404 empties nothing: objects outlive a version that is no longer served, and to report
        # them deleted would run their hooks. The next list that succeeds settles what has gone.
        if expired or status in (404, STALE) or self._broken_watches > _QUIET_RELISTS:
            self._version = None
        if not expired or self._failures >= _QUIET_RELISTS:
            self._report(self._explain(verb, status, error), status)
        await asyncio.sleep(pause_after(error, self._failures, _LONGEST_PAUSE))
        self._failures += 1

    def _explain(self, verb: str, status: int, error: RayconcileError) -> str:
        query = self.feed.query
        if status in (404, STALE):
            return f"waiting for {query.kind}: {error}"
        if status == 403 and self.endpoint is not None:
            namespace = self.endpoint.namespaced and (self.namespace or query.namespace)
            where = f"in namespace {namespace}" if namespace else "across the cluster"
            return f"not allowed to {verb} {self.endpoint.plural} {where}: {error}"
        return f"cannot {verb} {query.kind}: {error}"

    def _report(self, problem: str | None, status: int = 200) -> None:
        if problem is not None and problem != self.problem:
            log.warning("%s", problem)
        elif problem is None and self.problem is not None:
            log.info("watching %s again", self.feed.query.kind)
        self.problem, self.cut_off, self.forbidden = problem, status in (0, 401), status == 403
        self._on_state(self)
