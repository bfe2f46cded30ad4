"""Runs the operator's own consumer on a client that writes nothing, until it has no more to do."""

import asyncio
import contextlib
import copy
import logging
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
from rayconcile.kube.kinds import Kind, Object
from rayconcile.leader.grant import Grant, Term
from rayconcile.leader.issuer import LeaderState
from rayconcile.preview.dry_client import DryRunClient
from rayconcile.preview.given import apply_given
from rayconcile.reconcile.run import Outcome
from rayconcile.watch.store import key_of

MOST_RUNS = 10
"""Of one object under one controller. Its own writes wake it, as they would in a cluster."""
_LEASES = "/apis/coordination.k8s.io/v1/leases"
_POLL = 0.02
_GRANT = Grant(Term(0, "plan"), 86_400)
log = logging.getLogger("rayconcile")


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
        self._given: Sequence[Object] = ()

    async def call(self, method: str, *arguments: Any) -> LeaderState:
        await asyncio.sleep(self._following * self.consumer.timing.hold)
        self._following = True
        return LeaderState(0, _GRANT, 0)

    async def run(
        self, names: Sequence[str], objects: Sequence[Object], progress: Callable[[int, int], None]
    ) -> None:
        """With no `names` and no `objects`, every object runs, as for a new leader."""
        consumer = self.consumer
        self._given, consumer.runs_all = objects, not (names or objects)
        running = asyncio.create_task(consumer.run())
        try:
            await self._until(running, lambda: all(one.feed.synced for one in consumer.informers))
            await consumer.follow(self)
            await self._until(running, lambda: consumer.term is not None)
            named = [self._find(name) for name in names]
            nearby = self.plan.settings.namespace or self.client.credentials.namespace
            for obj in sorted(objects, key=lambda obj: obj["kind"] != "Namespace"):
                await apply_given(self.client, obj, nearby)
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

    def unselected(self) -> list[tuple[str, str]]:
        """The kind and name of each given object that has a controller's kind, and did not run."""
        controllers = self.consumer.controllers
        ran = {(controllers[name].spec.kind, str(key)) for name, key in self.executor.outcomes}
        ran |= {(one.spec.kind, str(key)) for one, key in self.asked}
        given = ((Kind.of(obj), str(key_of(obj))) for obj in self._given)
        kinds = {(kind.group, kind.name): kind for kind in self.plan.kinds}
        own = ((kinds.get((kind.group, kind.name)), name) for kind, name in given)
        return [(str(kind), name) for kind, name in own if kind and (kind, name) not in ran]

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


async def with_own_lease(plan: Plan, client: DryRunClient) -> Plan:
    """Finalizers belong to the installation, which is known by the namespace of its Lease.

    The checkpoints of objects with no namespace are there too, but a plan is right without them.
    """
    settings, home = plan.settings, plan.lease_namespace(client.credentials.namespace)
    by_namespace = settings.namespace_selector is not None
    matters = any(one.finalizers and (one.has_selector or by_namespace) for one in plan.controllers)
    if settings.lease_namespace or settings.leader_election != "single":
        return plan
    advice = "set RAYCONCILE_LEASE_NAMESPACE to the namespace of the installation to plan for"
    try:
        leases = await client.read(_LEASES, {"fieldSelector": f"metadata.name={plan.name}"})
    except ApiError as error:
        level = logging.WARNING if matters else logging.DEBUG
        log.log(level, "the Lease is taken to be in %s, since %s; %s", home, error.message, advice)
        return plan
    homes = sorted(one["metadata"]["namespace"] for one in leases["items"] or ())
    if not homes or home in homes or (homes[1:] and not matters):
        return plan
    if homes[1:]:
        raise ConfigError(f"{plan.name} is installed in {' and '.join(homes)}; {advice}")
    return replace(plan, settings=settings.model_copy(update={"lease_namespace": homes[0]}))
