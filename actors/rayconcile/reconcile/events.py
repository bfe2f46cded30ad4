"""Posts Events. A repeat has the same name, so any worker of any term adds to the same count."""

import hashlib
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from rayconcile.api.context.buffer import MOST_EVENTS, RecordedEvent, within_limit
from rayconcile.errors import ApiError
from rayconcile.kube.client import MERGE_PATCH
from rayconcile.kube.kinds import Endpoint, Kind, Object
from rayconcile.reconcile.expiring import Expiring
from rayconcile.reconcile.primary import timestamp
from rayconcile.reconcile.writer import Writer

EVENTS = Endpoint(Kind("", "v1", "Event"), "events", True, False)
NAMESPACE_CLOSED = "because it is being terminated"
"""How the server refuses anything new, Events too, in a namespace that is being deleted."""
_LONGEST_MESSAGE = 1000
_FIRST_GAP, _LONGEST_GAP = 0.25, 60.0

log = logging.getLogger("rayconcile")


@dataclass
class _Streak:
    gap: float
    quiet_until: float = 0.0
    unposted: int = 0


class FailureLimiter:
    """Spaces out the Events about one object's failures. The gap doubles, up to a minute."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._streaks = Expiring[_Streak](clock)

    def count(self, uid: str) -> int:
        """Note a failure, and say how many to post now."""
        streak, now = self._streaks.get(uid) or _Streak(_FIRST_GAP), self._streaks.clock()
        streak.unposted += 1
        if now < streak.quiet_until:
            return 0
        self._streaks.put(uid, _Streak(min(2 * streak.gap, _LONGEST_GAP), now + streak.gap))
        return streak.unposted


async def post_events(
    writer: Writer, obj: Object, events: list[RecordedEvent], scrub: Callable[[str], str]
) -> None:
    """Empties `events`. If it is cancelled, those that were not posted remain."""
    counts = within_limit(events)
    if dropped := len(events) - sum(counts.values()):
        log.warning(
            "a run posts at most %d distinct Events at once; %d were dropped", MOST_EVENTS, dropped
        )
    for event, count in counts.items():
        shown = RecordedEvent(scrub(event.reason), scrub(event.message), event.warning)
        # The rest would fail alike, each holding the object for as long.
        if not await post_event(writer, obj, shown, count):
            break
        events[:] = [one for one in events if one != event and one in counts]
    events.clear()


async def post_event(
    writer: Writer, obj: Object, event: RecordedEvent, count: int, series: str = ""
) -> bool:
    """An Event is a courtesy: one that cannot be posted fails no run, and returns false.

    Events of one `series` are counted together, and show the latest message.
    """
    meta = obj["metadata"]
    namespace, now = meta.get("namespace") or "default", timestamp()
    identity = f"{meta['uid']}{writer.field_manager}{series or event}"
    stem = re.sub(r"[^a-z0-9]*[^-.a-z0-9][^a-z0-9]*", "-", meta["name"][:200].lower()).strip("-.")
    name = f"{stem or 'object'}.{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    about = {field: meta[field] for field in ("name", "namespace", "uid") if field in meta}
    body = {
        "metadata": {"name": name},
        "involvedObject": {"apiVersion": obj["apiVersion"], "kind": obj["kind"], **about},
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message[:_LONGEST_MESSAGE],
        "source": {"component": writer.field_manager},
        "reportingComponent": writer.field_manager,
        "count": count,
        "firstTimestamp": now,
        "lastTimestamp": now,
    }
    try:
        try:
            await writer.write("POST", EVENTS.path(namespace), body)
        except ApiError as error:
            if error.status != 409:
                raise
            path = EVENTS.path(namespace, name)
            # A patch reads the count, since the usual role for Events has create and patch alone.
            latest = {"lastTimestamp": now, "message": body["message"]}
            earlier = await writer.write("PATCH", path, latest, MERGE_PATCH)
            count += earlier.get("count", 0)
            await writer.write("PATCH", path, {"count": count}, MERGE_PATCH)
    except ApiError as error:
        expected = error.status == 404 or NAMESPACE_CLOSED in error.message
        level = logging.DEBUG if expected else logging.WARNING
        log.log(level, "the Event %s was not posted: %s", event.reason, error)
        return False
    return True
