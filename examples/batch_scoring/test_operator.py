from pathlib import Path

from rayconcile.testing import Recorder, import_operator

app = import_operator(Path(__file__).parent)


def batch(records):
    return app.ScoringBatch(metadata={"name": "b"}, spec={"dataset": "monday", "records": records})


def test_the_model_tells_fraud_from_honest_payments():
    weights, unseen = app.train(), app.payments("unseen", 0, 2000)
    assert sum((app.risk(weights, one) > 0.5) == fraud for one, fraud in unseen) > 0.96 * 2000


def test_a_batch_that_grows_scores_only_its_new_shards(monkeypatch):
    def score(weights, shard):
        asked.append(shard[1:3])
        return (shard[2] - shard[1]) // 10

    monkeypatch.setattr(app, "score", score)
    recorder, asked = Recorder(), []
    recorder.run(app.Scorer, batch(40_000))
    assert (len(asked), recorder.status["flagged"]) == (8, 4000)
    recorder.run(app.Scorer, batch(42_000))
    assert (asked[8:], recorder.status["flagged"]) == ([(40_000, 42_000)], 4200)
