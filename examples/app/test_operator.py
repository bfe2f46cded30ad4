from pathlib import Path

from kubernetes.client import V1Deployment, V1Job, V1Secret

from rayconcile import Waiting
from rayconcile.testing import Recorder, import_operator

example = import_operator(Path(__file__).parent)


def shop(**spec):
    return example.App(metadata={"name": "shop"}, spec={"image": "shop:1", "replicas": 5, **spec})


def rolled_out(recorder, obj):
    for kind, name in ((V1Job, "shop-migrate"), (V1Deployment, "shop")):
        assert isinstance(recorder.run(example.app, obj), Waiting)
        recorder.make_ready(kind, name)
    assert recorder.run(example.app, obj) is None
    return recorder


def test_the_deployment_waits_for_the_migration():
    recorder = Recorder()
    waiting = recorder.run(example.app, shop())

    assert waiting.message == "Job shop-migrate is not ready: it is not complete"
    assert recorder.get(V1Deployment, "shop") is None
    assert recorder.conditions["Ready"]["status"] == "False"


def test_a_new_image_is_migrated_while_the_old_one_serves():
    recorder = rolled_out(Recorder(), shop())
    password = dict(recorder.get(V1Secret, "shop-password")["data"])

    recorder.run(example.app, shop(image="shop:2"))

    assert recorder.deleted == [("batch/v1/Job", "shop-migrate")]
    (serving,) = recorder.get(V1Deployment, "shop")["spec"]["template"]["spec"]["containers"]
    assert serving["image"] == "shop:1"
    rolled_out(recorder, shop(image="shop:2"))
    assert recorder.conditions["Ready"]["status"] == "True"
    assert recorder.get(V1Secret, "shop-password")["data"] == password


def test_turning_the_autoscaler_on_keeps_the_replicas():
    recorder = rolled_out(Recorder(), shop())
    recorder.run(example.app, shop(autoscale={"max_replicas": 10}))
    assert recorder.get(V1Deployment, "shop")["spec"]["replicas"] == 5


def test_the_autoscaler_goes_before_the_count_is_set_again():
    recorder = rolled_out(Recorder(), shop(autoscale={"max_replicas": 2}))
    recorder.run(example.app, shop())
    assert recorder.deleted == [("autoscaling/v2/HorizontalPodAutoscaler", "shop")]
    assert "replicas" not in recorder.get(V1Deployment, "shop")["spec"]
    recorder.run(example.app, shop())
    assert recorder.get(V1Deployment, "shop")["spec"]["replicas"] == 5


def test_the_ingress_goes_with_the_host():
    recorder = rolled_out(Recorder(), shop(host="shop.example.com"))
    assert recorder.status == {"url": "http://shop.example.com"}

    recorder.run(example.app, shop())
    assert recorder.deleted == [("networking.k8s.io/v1/Ingress", "shop")]
    assert recorder.status == {}


def test_a_cluster_without_prometheus_gets_no_monitor():
    assert rolled_out(Recorder(), shop()).get(example.MONITOR, "shop")
    recorder = rolled_out(Recorder(not_served=[example.MONITOR]), shop())
    assert "ServiceMonitor" not in [obj["kind"] for obj in recorder.applied]


def test_the_password_goes_last():
    recorder, deleted = rolled_out(Recorder(), shop()), []
    while recorder.run(example.teardown, shop(), event="deleted"):
        deleted += [name for _, name in recorder.deleted]
    assert deleted == ["shop", "shop-migrate", "shop-password"]
