"""Tracking under a `Recorder`: real Ray work if the test has some, or futures in its place."""

import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from rayconcile.api.tracking import RayWork


class RecordedWork:
    def __init__(self, tracked: list[Any]) -> None:
        self._tracked = tracked
        self._seen: set[int] = set()

    def adopt(self, work: object) -> bool:
        if not isinstance(work, Future) and not ((ray := _ray()) and ray.adopt(work)):
            return False
        if id(work) not in self._seen:
            self._seen.add(id(work))
            self._tracked.append(work)
        return True

    def is_reference(self, value: object) -> bool:
        return isinstance(value, Future) or bool((ray := _ray()) and ray.is_reference(value))

    def result(self, reference: Any) -> Future[Any]:
        ray = _ray()
        return reference if ray is None or isinstance(reference, Future) else ray.result(reference)

    def submitter(self, function: Any) -> None:
        """A map runs in threads."""

    def nodes(self) -> Sequence[Mapping[str, float]]:
        return ()

    def end(self, work: Sequence[Any], grace: Callable[[], float]) -> Future[None]:
        for one in work:
            if isinstance(one, Future):
                one.cancel()
        if (real := [one for one in work if not isinstance(one, Future)]) and (ray := _ray()):
            return ray.end(real, grace)
        ended = Future[None]()
        ended.set_result(None)
        return ended


def _ray() -> RayWork | None:
    """Importing Ray takes a second, and a test that has not done so has no Ray work."""
    if "ray" not in sys.modules:
        return None
    from rayconcile.backends.ray.work import TrackedWork

    return TrackedWork()
