"""Runs the handlers in a `Recorder`, on the objects of some files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rayconcile.api.context import EventType
from rayconcile.api.controller import Controller
from rayconcile.api.health import health
from rayconcile.api.plan import ControllerSpec, Plan
from rayconcile.api.results import Requeue, Waiting, awaited_by
from rayconcile.children.copies import Place
from rayconcile.errors import ConfigError
from rayconcile.kube import codec
from rayconcile.kube.kinds import Kind, Object
from rayconcile.kube.ownership import OWNER_LABEL
from rayconcile.kube.selectors import matches_fields
from rayconcile.model.diff import differences
from rayconcile.observe.logs import Subject, authors_traceback, described, subject
from rayconcile.preview.files import without_servers_own
from rayconcile.preview.planned import copy_of
from rayconcile.reconcile.lifespan import Lifespan
from rayconcile.testing.recorder import Recorder
from rayconcile.watch.gatekeeper import Gatekeeper
from rayconcile.watch.store import key_of

_MOST_ROUNDS = 25


@dataclass
class Rendering:
    objects: list[Object] = field(default_factory=list)
    """What the handlers made or changed. Of a given object, only what they changed."""
    notes: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


async def render(plan: Plan, given: Sequence[Object], assume_ready: bool) -> Rendering:
    lifespan = Lifespan(plan.lifespans)
    try:
        recorder = Recorder(namespace=plan.settings.namespace or "default", dry_run=True)
        recorder.state = await lifespan.state()
        return await _Renderer(plan, recorder, assume_ready).run(given)
    finally:
        await lifespan.close()


class _Renderer:
    def __init__(self, plan: Plan, recorder: Recorder, assume_ready: bool) -> None:
        self._plan, self._recorder, self._assume_ready = plan, recorder, assume_ready
        self._controllers = [Controller(spec.handler, spec, plan.name) for spec in plan.controllers]
        self._result, self._ran = Rendering(), set[Place]()
        self._made_ready = 0

    async def run(self, given: Sequence[Object]) -> Rendering:
        recorder, result = self._recorder, self._result
        # A model says whether its kind has namespaces.
        for model in self._plan.models:
            recorder.get(model, "any")
        for obj in given:
            recorder.add(obj)
        before = {Place.of(obj): copy_of(obj) for obj in recorder.objects}
        if not any(place.kind in self._plan.kinds for place in before):
            kinds = " or ".join(map(str, self._plan.kinds)) or "a kind that has a controller"
            raise ConfigError(
                f"the files hold nothing that {self._plan.name} reconciles; add a {kinds}"
            )
        for round in range(_MOST_ROUNDS):
            watched = (self._watched(), self._made_ready)
            await self._round(round)
            if (self._watched(), self._made_ready) == watched:
                break
        else:
            result.notes["The operator"] = f"still made changes after {_MOST_ROUNDS} rounds"
        after = {Place.of(obj): obj for obj in recorder.objects}
        for place in before:
            if place not in after:
                result.notes[str(place)] = "is deleted"
            elif place.kind in self._plan.kinds and place not in self._ran:
                result.notes[str(place)] = (
                    "did not run: a selector or gate leaves it out, or it is being deleted"
                )
        shown = (
            self._shown(obj, before.get(place), place in self._ran) for place, obj in after.items()
        )
        result.objects = list(filter(None, shown))
        return result

    def _watched(self) -> list[bytes]:
        """What would wake an object if it changed. A run's own status does not."""
        kinds, states = set(self._plan.watched_kinds), []
        for obj in (obj for obj in self._recorder.objects if Kind.of(obj) in kinds):
            is_child = "ownerReferences" in obj["metadata"]
            states.append(codec.dumps(obj if is_child else obj | {"status": None}))
        return states

    async def _round(self, round: int) -> None:
        for spec, controller in zip(self._plan.controllers, self._controllers, strict=True):
            for obj in list(self._selected(spec)):
                place = Place.of(obj)
                whose = f"{place} (controller {spec.name})"
                for said in (self._result.notes, self._result.failures):
                    said.pop(whose, None)
                token = subject.set(Subject(spec.name, str(key_of(obj)), 0))
                try:
                    await self._reconcile(controller, obj, whose, "modified" if round else "added")
                except Exception as error:
                    trace = authors_traceback(error)
                    self._result.failures[whose] = trace if "\n" in trace else described(error)
                finally:
                    subject.reset(token)
                self._ran.add(place)

    def _selected(self, spec: ControllerSpec) -> Iterator[Object]:
        for obj in self._recorder.objects:
            if Kind.of(obj) != spec.kind or "deletionTimestamp" in obj["metadata"]:
                continue
            labelled = spec.label_selector is None or spec.label_selector.matches(obj)
            selected = labelled and matches_fields(obj, spec.field_selector or "")
            if selected and Gatekeeper(spec).passes(obj, None):
                yield obj

    async def _reconcile(
        self, controller: Controller[..., object], obj: Object, whose: str, event: EventType
    ) -> None:
        recorder = self._recorder
        result = await recorder.run_async(controller, obj, event=event, term=0)
        if isinstance(result, Waiting):
            self._result.notes[whose] = f"waits: {result.message}"
        elif isinstance(result, Requeue):
            self._result.notes[whose] = f"asks to run again after {result.after:g}s"
        awaited = awaited_by(result) if isinstance(result, Waiting) else None
        for one in (*recorder.applied, *recorder.created, *filter(None, [awaited])):
            place = Place.of(one) if self._assume_ready and one["metadata"].get("name") else None
            stored = place and recorder.get(place.kind, place.name, place.namespace)
            if place and stored and not health(stored):
                recorder.make_ready(place.kind, place.name, place.namespace)
                self._made_ready += 1

    def _shown(self, obj: Object, given: Object | None, ran: bool) -> Object | None:
        """Less what the recorder made up: UIDs, times, and the status of a child."""
        status, obj = obj.get("status"), without_servers_own(copy_of(obj))
        obj.pop("status", None)
        meta = obj["metadata"]
        if given is not None and not differences(given | {"status": None}, obj):
            named = {name: meta[name] for name in ("name", "namespace") if name in meta}
            obj = {"apiVersion": obj["apiVersion"], "kind": obj["kind"], "metadata": named}
            if not (ran and status):
                return None
        meta.pop("ownerReferences", None)
        (meta.get("labels") or {}).pop(OWNER_LABEL, None)
        if ran and status:
            obj["status"] = status = copy_of(status)
            for condition in status.get("conditions") or ():
                condition.pop("lastTransitionTime", None)
        return obj
