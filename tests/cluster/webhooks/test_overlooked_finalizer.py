"""The API server looks for finalizers before it calls a delete's webhooks, and not again."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rayconcile.testing import wait_for

OPERATOR, MAP = Path(__file__).parents[2] / "operators/held_deletes.py", "v1/ConfigMap"


def test_a_finalizer_runs_though_a_delete_under_way_overlooks_it(run_operator, kube, tmp_path):
    def webhook_is_called():
        kube.request("DELETE", kube.endpoint(MAP).path(kube.namespace, "web-01"), dry_run)
        return (tmp_path / "deleting").exists()

    dry_run = {"dryRun": ["All"]}
    kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "web-01"}})
    run_operator(OPERATOR, runtime="local", env={"FOLDER": str(tmp_path)})
    (tmp_path / "reconciled").touch()
    wait_for(webhook_is_called)
    for name in ("reconciled", "deleting"):
        (tmp_path / name).unlink()

    with ThreadPoolExecutor() as threads:
        deleted = threads.submit(kube.delete, MAP, "web-01")
        wait_for((tmp_path / "deleting").exists)
        kube.patch(MAP, "web-01", {"data": {"wanted": "yes"}})
        assert deleted.result()
    assert (tmp_path / "reconciled").exists()
    assert kube.get(MAP, "web-01") is None
    wait_for(lambda: (tmp_path / "finalized").exists() and (tmp_path / "finalized").read_text(), 20)
