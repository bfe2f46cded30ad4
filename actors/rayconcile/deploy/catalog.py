"""How kinds are served, as far as that can be known with no cluster to ask."""

import re
from collections.abc import Iterator

from rayconcile.api.plan import Plan
from rayconcile.api.versions import Versions
from rayconcile.kube.kinds import Endpoint, Kind
from rayconcile.model.resource import Resource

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
    "certificates.k8s.io": "/CertificateSigningRequest+ /ClusterTrustBundle",
    "coordination.k8s.io": "Lease LeaseCandidate",
    "discovery.k8s.io": "EndpointSlice",
    "events.k8s.io": "Event",
    "flowcontrol.apiserver.k8s.io": "/FlowSchema+ /PriorityLevelConfiguration+",
    "networking.k8s.io": "/IPAddress Ingress+ /IngressClass NetworkPolicy /ServiceCIDR+",
    "node.k8s.io": "/RuntimeClass",
    "policy": "PodDisruptionBudget+",
    "rbac.authorization.k8s.io": "/ClusterRole /ClusterRoleBinding Role RoleBinding",
    "resource.k8s.io": "/DeviceClass ResourceClaim+ ResourceClaimTemplate /ResourceSlice",
    "scheduling.k8s.io": "/PriorityClass",
    "storage.k8s.io": """/CSIDriver /CSINode CSIStorageCapacity /StorageClass /VolumeAttachment+
        /VolumeAttributesClass""",
}
_BUILT_IN = {
    (group, word.strip("/+")): word
    for group, words in _KINDS_BY_GROUP.items()
    for word in words.split()
}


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


def model_of(kind: Kind, plan: Plan) -> type[Resource] | None:
    """`owns` and `allow` keep only a kind's name, so its class is sought among all defined."""
    models = (*plan.models, *_descendants(Resource))
    return next((model for model in models if getattr(model, "__kind__", None) == kind), None)


def is_guessed(kind: Kind, plan: Plan) -> bool:
    return built_in(kind) is None and model_of(kind, plan) is None


def endpoint_of(kind: Kind, plan: Plan) -> Endpoint:
    """A kind that is neither built in nor modelled is taken to be namespaced, with a status."""
    if endpoint := built_in(kind):
        return endpoint
    # Names and scope belong to the kind, so another version may be the one that gives them.
    others = Versions.of(plan, kind).models.values()
    models = filter(None, (model_of(kind, plan), *others))
    declarations = [model.__declaration__ for model in models]
    plural = next((one.plural for one in declarations if one.plural), plural_of(kind.name))
    namespaced = all(one.scope == "Namespaced" for one in declarations)
    return Endpoint(kind, plural, namespaced, has_status=True)


def _descendants(model: type[Resource]) -> Iterator[type[Resource]]:
    for child in reversed(model.__subclasses__()):
        yield child
        yield from _descendants(child)
