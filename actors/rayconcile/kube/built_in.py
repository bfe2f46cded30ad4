"""The kinds that Kubernetes itself serves, and their classes in the `kubernetes` package."""

import re
from functools import lru_cache
from typing import Any

from rayconcile.kube.kinds import Endpoint, Kind

# A leading slash marks a cluster-scoped kind, and a trailing plus one with a status subresource.
_KINDS_BY_GROUP = {
    "": """Binding /ComponentStatus ConfigMap Endpoints Event LimitRange /Namespace+ /Node+
        /PersistentVolume+ PersistentVolumeClaim+ Pod+ PodTemplate ReplicationController+
        ResourceQuota+ Secret Service+ ServiceAccount""",
    "admissionregistration.k8s.io": """/MutatingAdmissionPolicy /MutatingAdmissionPolicyBinding
        /MutatingWebhookConfiguration /ValidatingAdmissionPolicy+
        /ValidatingAdmissionPolicyBinding /ValidatingWebhookConfiguration""",
    "apiextensions.k8s.io": "/CustomResourceDefinition+",
    "apiregistration.k8s.io": "/APIService+",
    "apps": "ControllerRevision DaemonSet+ Deployment+ ReplicaSet+ StatefulSet+",
    "authentication.k8s.io": "/SelfSubjectReview /TokenReview",
    "authorization.k8s.io": """LocalSubjectAccessReview /SelfSubjectAccessReview
        /SelfSubjectRulesReview /SubjectAccessReview""",
    "autoscaling": "HorizontalPodAutoscaler+",
    "batch": "CronJob+ Job+",
    "certificates.k8s.io": """/CertificateSigningRequest+ /ClusterTrustBundle
        PodCertificateRequest+""",
    "coordination.k8s.io": "Lease LeaseCandidate",
    "discovery.k8s.io": "EndpointSlice",
    "events.k8s.io": "Event",
    "flowcontrol.apiserver.k8s.io": "/FlowSchema+ /PriorityLevelConfiguration+",
    "internal.apiserver.k8s.io": "/StorageVersion+",
    "lifecycle.k8s.io": "Eviction+ EvictionRequest+",
    "networking.k8s.io": "/IPAddress Ingress+ /IngressClass NetworkPolicy /ServiceCIDR+",
    "node.k8s.io": "/RuntimeClass",
    "policy": "PodDisruptionBudget+",
    "rbac.authorization.k8s.io": "/ClusterRole /ClusterRoleBinding Role RoleBinding",
    "resource.k8s.io": """/DeviceClass /DeviceTaintRule+ ResourceClaim+ ResourceClaimTemplate
        /ResourcePoolStatusRequest+ /ResourceSlice""",
    "scheduling.k8s.io": "CompositePodGroup+ PodGroup+ /PriorityClass Workload",
    "storage.k8s.io": """/CSIDriver /CSINode CSIStorageCapacity /StorageClass /VolumeAttachment+
        /VolumeAttributesClass""",
    "storagemigration.k8s.io": "/StorageVersionMigration+",
}
_BUILT_IN = {
    (group, word.strip("/+")): word
    for group, words in _KINDS_BY_GROUP.items()
    for word in words.split()
}
_REQUESTS = {
    "V1Eviction": "policy/v1/Eviction",
    "V1Scale": "autoscaling/v1/Scale",
    "AuthenticationV1TokenRequest": "authentication.k8s.io/v1/TokenRequest",
}
"""The bodies of subresources."""
_CLASS_NAME = re.compile(r"([A-Z][a-z]+|)(V\d+(?:(?:alpha|beta)\d+)?)(\w+)")


def plural_of(kind_name: str) -> str:
    """The plural used when a model sets none: `websites`, `policies`, `ingresses`."""
    name = kind_name.lower()
    if name.endswith(("s", "x", "z", "ch", "sh")):
        return f"{name}es"
    return f"{name[:-1]}ies" if re.search(r"[^aeiou]y$", name) else f"{name}s"


def is_built_in(kind: Kind) -> bool:
    return kind.group in _KINDS_BY_GROUP


def built_in(kind: Kind) -> Endpoint | None:
    if (word := _BUILT_IN.get((kind.group, kind.name))) is None:
        return None
    plural = "endpoints" if kind.name == "Endpoints" else plural_of(kind.name)
    return Endpoint(kind, plural, not word.startswith("/"), word.endswith("+"))


def built_in_with_plural(group: str, plural: str) -> str | None:
    kinds = (Kind(group, "v1", name) for name in built_in_names(group))
    return next(
        (one.kind.name for one in map(built_in, kinds) if one and one.plural == plural), None
    )


def built_in_names(group: str) -> list[str]:
    return [name for where, name in _BUILT_IN if where == group]


@lru_cache(maxsize=256)
def kind_of_class(name: str) -> Kind | None:
    """`V1Deployment` gives `apps/v1/Deployment`. A part of an object, such as `V1Probe`, none."""
    if name in _REQUESTS:
        return Kind.parse(_REQUESTS[name])
    if (match := _CLASS_NAME.fullmatch(name)) is None:
        return None
    # Where two groups have a kind of one name, each class starts with its group.
    groups = [group for group, kind in _BUILT_IN if kind == match[3]]
    groups = [group for group in groups if match[1] in ("", _prefix(group))]
    return Kind(groups[0], match[2].lower(), match[3]) if len(groups) == 1 else None


def class_of_kind(kind: Kind) -> Any:
    if (kind.group, kind.name) not in _BUILT_IN:
        return None
    name = kind.version.capitalize() + kind.name
    return client_class(_prefix(kind.group) + name) or client_class(name)


def client_class(name: str) -> Any:
    """`None` if there is no such model. The import takes half a second, so it is done late."""
    from kubernetes.client import models

    return getattr(models, name, None)


def _prefix(group: str) -> str:
    return (group.partition(".")[0] or "core").capitalize()
