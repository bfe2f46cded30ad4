"""Runs the operator's own consumer on a client that writes nothing, until it has no more to do."""

import asyncio
import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rayconcile.api.components import Key
from rayconcile.api.plan import Plan
from rayconcile.api.tracking import RayWork
from rayconcile.controller.consumer import Consumer
from rayconcile.controller.controller import TIMERS, Controller
from rayconcile.errors import ApiError, ConfigError, RayconcileError
from rayconcile.execute.inline import InlineExecutor
from rayconcile.execute.runners import Runners
from rayconcile.execute.state import Job
from rayconcile.kube import codec
from rayconcile.kube.client import JSON, JSON_PATCH
from rayconcile.kube.kinds import Kind, Object
from rayconcile.kube.secrets import as_stored, values_in
from rayconcile.leader.grant import Grant, Term
from rayconcile.leader.issuer import LeaderState
from rayconcile.observe.redaction import without_echoes
from rayconcile.preview.dry_client import DryRunClient
from rayconcile.preview.files import without_servers_own
from rayconcile.reconcile.run import Outcome
from rayconcile.watch.store import key_of

MOST_RUNS = 10
"""Of one object under one controller. Its own writes wake it, as they would in a cluster."""
_POLL = 0.02
_GRANT = Grant(Term(0, "plan"), 86_400)


def for_planning(plan: Plan) -> Plan:
    """Less all that would take a lock, listen outside, or keep a timer."""
    election = "none" if plan.settings.leader_election == "none" else "single"
    alone = {"runtime": "local", "shards": 1, "queue_strategy": "in_memory", "api_rate_limit": None}
    lasting = {"leader_election": election, "watch_timeout": _GRANT.seconds}
    specs = [copy.copy(spec) for spec in plan.controllers]
    for spec in specs:
        spec.sources, spec.resync, spec.resources, spec.executor = [], None, None, "task"
        spec.cancel_on_change = False
    settings = plan.settings.model_copy(update=alone | lasting)
    return replace(plan, settings=settings, controllers=specs, registrations=[])


class _Executor(InlineExecutor):
    """Keeps each outcome, and starts no run that only a timer asks for."""

    def __init__(self, consumer: Consumer, runners: Runners) -> None:
        super().__init__(consumer, runners, "plan")
        self.outcomes: defaultdict[tuple[str, Key], list[Outcome]] = defaultdict(list)
        self.unsettled: set[tuple[str, Key]] = set()

    def submit(self, job: Job) -> None:
        whose = (job.controller, key_of(codec.loads(job.run.body)))
        if TIMERS.issuperset(job.causes):
            return job.finish(Outcome(job.run.id, "done"))
        if len(self.outcomes.get(whose, ())) >= MOST_RUNS:
            self.unsettled.add(whose)
            return job.finish(Outcome(job.run.id, "done"))
        job.outcome.add_done_callback(lambda done: self.outcomes[whose].append(done.result()))
        super().submit(job)


class Session:
    """It is its consumer's leader too, and holds no Lease."""

    def __init__(self, plan: Plan, client: DryRunClient, ray_work: RayWork | None) -> None:
        self.plan, self.client = for_planning(plan), client
        self.consumer = consumer = Consumer(self.plan, 0, 0, client, "plan")
        runners = Runners(self.plan, client, asyncio.get_running_loop(), ray_work)
        runners.ask = lambda method, *arguments: getattr(consumer, method)(*arguments)
        self.executor = _Executor(consumer, runners)
        consumer.wire(self.executor)
        self.asked: list[tuple[Controller, Key]] = []
        self._following = False

    async def call(self, method: str, *arguments: Any) -> LeaderState:
        await asyncio.sleep(self._following * self.consumer.timing.hold)
        self._following = True
        return LeaderState(0, _GRANT, 0)

    async def run(
        self, names: Sequence[str], objects: Sequence[Object], progress: Callable[[int, int], None]
    ) -> None:
        """With no `names` and no `objects`, every object runs, as for a new leader."""
        consumer = self.consumer
        consumer.runs_all = not (names or objects)
        running = asyncio.create_task(consumer.run())
        try:
            await self._until(running, lambda: all(one.feed.synced for one in consumer.informers))
            await consumer.follow(self)
            await self._until(running, lambda: consumer.term is not None)
            named = [self._find(name) for name in names]
            for obj in sorted(objects, key=lambda obj: obj["kind"] != "Namespace"):
                await self._put(obj)
            await self._until(running, lambda: self.client.planned.is_delivered)
            self._ask([*(one for found in named for one in found), *self._members_among(objects)])

            def is_done() -> bool:
                done = len(self.executor.outcomes)
                progress(done, max(done, len(self.asked)))
                return self._is_idle()

            # Twice, since a run's end wakes the next only some turns later.
            for _ in range(2):
                await asyncio.sleep(_POLL)
                await self._until(running, is_done)
        finally:
            await consumer.drain(0)
            await consumer.close_lifespans()
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running

    async def _until(self, running: asyncio.Task[None], condition: Callable[[], bool]) -> None:
        while True:
            if running.done():
                running.result()
            problems = [one.problem for one in self.consumer.informers]
            for one in self.consumer.controllers.values():
                problems += (f"the API server does not serve {kind}" for kind in one.lacking())
            if problem := next(filter(None, problems), None):
                raise RayconcileError(f"cannot plan: {problem.removeprefix('waiting for ')}")
            if condition():
                return
            await asyncio.sleep(_POLL)

    def _is_idle(self) -> bool:
        consumer, controllers = self.consumer, self.consumer.controllers.values()
        if any(one.jobs or not one.passes.is_idle for one in controllers):
            return False
        if not (self.client.planned.is_delivered and all(one.done() for one in consumer.sweeps)):
            return False
        subscriptions = [one.subscription for one in controllers]
        members = (
            m for one in subscriptions for m in (*one.members.values(), *one.departed.values())
        )
        return not any(member.progress.causes for member in members)

    def _members(self) -> list[tuple[Controller, Key]]:
        controllers = self.consumer.controllers.values()
        return [
            (one, member.key) for one in controllers for member in one.subscription.members.values()
        ]

    def _find(self, text: str) -> list[tuple[Controller, Key]]:
        found = [(one, key) for one, key in self._members() if text in (key.name, str(key))]
        if not found:
            raise ConfigError(
                f"no controller of {self.plan.name} selects an object named {text}; give NAME or "
                "NAMESPACE/NAME, or -f for an object that is not applied yet"
            )
        return found

    def _members_among(self, objects: Sequence[Object]) -> list[tuple[Controller, Key]]:
        given = {(obj["kind"], *key_of(obj)[:2]) for obj in objects}
        return [
            (one, key) for one, key in self._members() if (one.spec.kind.name, *key[:2]) in given
        ]

    def _ask(self, wanted: list[tuple[Controller, Key]]) -> None:
        self.asked = self._members() if self.consumer.runs_all else list(dict.fromkeys(wanted))
        for controller, key in wanted:
            if (
                key not in controller.jobs
                and (controller.spec.name, key) not in self.executor.outcomes
            ):
                controller.subscription.wake(key.uid, "asked for")

    async def _put(self, obj: Object) -> None:
        """Its sections replace the stored ones, but for labels and annotations, which are added."""
        client, meta = self.client, obj["metadata"]
        try:
            endpoint = await client.endpoint(Kind.of(obj))
            nearby = self.plan.settings.namespace or client.credentials.namespace
            if (namespace := meta.pop("namespace", None) or nearby) and endpoint.namespaced:
                meta["namespace"] = namespace
            path, obj = endpoint.path(namespace, meta["name"]), as_stored(without_servers_own(obj))
            if (live := await client.find(path)) is None:
                await client.put("POST", endpoint.path(namespace), obj, JSON)
                return
            parts = {f"/{name}": obj[name] for name in obj.keys() - {"metadata", "status"}}
            for name in (name for name in ("labels", "annotations") if meta.get(name)):
                parts[f"/metadata/{name}"] = (live["metadata"].get(name) or {}) | meta[name]
            patch = [{"op": "add", "path": at, "value": value} for at, value in parts.items()]
            await client.put("PATCH", path, patch, JSON_PATCH)
        except ApiError as error:
            cause = str(error)
            if obj["kind"] == "Secret":
                cause = without_echoes(cause, values_in(obj), [meta["name"]])
            raise ConfigError(f"{obj['kind']} {meta['name']} cannot be applied: {cause}") from None
