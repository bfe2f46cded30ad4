"""Scores batches of payments for fraud, with Ray tasks that belong to the run.

The model is trained once in each pool actor, and stays warm between runs. Each shard's count is
kept in a checkpoint, so after a failover the next leader carries on, and a batch that grows scores
only its new shards. Deleting or changing a batch, or losing the Lease, cancels its tasks.
"""

import math
import random
from functools import partial

from pydantic import BaseModel, Field

from rayconcile import Context, Operator, Resource

operator = Operator("scoring")
operator.allow("v1/ConfigMap", "list", "create", "patch", "delete")

SHARD = 5000


class BatchSpec(BaseModel):
    dataset: str
    records: int = Field(ge=1, le=10**9)
    threshold: float = Field(0.5, gt=0, lt=1)


class BatchStatus(BaseModel):
    scored: int = 0
    flagged: int = 0


class ScoringBatch(
    Resource,
    group="demo.example.com",
    version="v1",
    columns={"Scored": ".status.scored", "Flagged": ".status.flagged"},
):
    spec: BatchSpec
    status: BatchStatus | None = None


def payments(dataset: str, start: int, stop: int) -> list[tuple[list[float], bool]]:
    """Made-up data: each payment's amount, distance and lateness, and whether it is fraud."""
    chance = random.Random(f"{dataset} {start}")
    frauds = [chance.random() < 0.1 for _ in range(start, stop)]
    return [([1.0, *(chance.gauss(2 * fraud, 1) for _ in range(3))], fraud) for fraud in frauds]


def risk(weights: list[float], features: list[float]) -> float:
    return 1 / (1 + math.exp(-sum(w * x for w, x in zip(weights, features, strict=True))))


def train() -> list[float]:
    """Logistic regression, by stochastic gradient descent."""
    weights = [0.0] * 4
    for features, fraud in payments("training", 0, 20_000):
        error = fraud - risk(weights, features)
        weights = [w + 0.02 * error * x for w, x in zip(weights, features, strict=True)]
    return weights


def score(weights: list[float], shard: tuple[str, int, int, float]) -> int:
    dataset, start, stop, threshold = shard
    return sum(risk(weights, one) > threshold for one, _ in payments(dataset, start, stop))


@operator.controller(ScoringBatch, name="scorer", executor="pool", cancel_on_change=True)
class Scorer:
    def __init__(self) -> None:
        self.weights = train()

    async def reconcile(self, batch: ScoringBatch, ctx: Context) -> None:
        spec = batch.spec
        shards = {
            start: (spec.dataset, start, min(spec.records, start + SHARD), spec.threshold)
            for start in range(0, spec.records, SHARD)
        }
        counts = ctx.map(partial(score, self.weights), shards, checkpoint="shards", retries=2)
        flagged = sum([count async for _, count in counts])
        ctx.set_status(scored=spec.records, flagged=flagged)
        ctx.set_condition("Complete", True, reason="Scoring")
