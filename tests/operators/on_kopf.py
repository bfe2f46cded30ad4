"""A kopf operator as people write one: its child has a label, and no ownerReference."""

import kopf
from kubernetes import client, config

OWNERS = ("writes.example.com", "v1", "owners")
config.load_kube_config()


@kopf.on.create(*OWNERS)
def made(name, namespace, **_):
    meta = {"name": name, "labels": {"site": name}}
    body = {"metadata": meta, "data": {"colour": "red", "retired": "yes"}}
    client.CoreV1Api().create_namespaced_config_map(namespace, body)
    return {"child": name}


@kopf.on.delete(*OWNERS)
def gone(name, namespace, **_):
    client.CoreV1Api().delete_namespaced_config_map(name, namespace)
