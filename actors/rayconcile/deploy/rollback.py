"""Keeps `helm rollback` from putting back an older CRD, which would drop fields from every object.

A rollback applies what an earlier revision stored, and renders nothing. So only the API server can
stop it. Helm still rolls back all the other objects.
"""

import json

from rayconcile.deploy.installation import ANY_NAMESPACE
from rayconcile.kube.kinds import Object
from rayconcile.leader.fence import policy_and_binding

REVISION = "rayconcile.io/helm-revision"
_REFUSAL = (
    "the CRD was left as it is, since an older one may drop fields from stored objects; "
    "to go back, check the old code with `rayconcile validate --cluster`, and upgrade to its chart"
)


def rollback_guard(operator: str, crds: list[Object]) -> list[Object]:
    name = f"{operator}.{ANY_NAMESPACE}.rollback.rayconcile.io"
    rule = {
        "apiGroups": ["apiextensions.k8s.io"],
        "apiVersions": ["v1"],
        "resources": ["customresourcedefinitions"],
        "resourceNames": [crd["metadata"]["name"] for crd in crds],
        "operations": ["UPDATE"],
    }
    new, old = (f"{one}.metadata.annotations" for one in ("object", "oldObject"))
    revision, release = json.dumps(REVISION), json.dumps("meta.helm.sh/release-namespace")
    is_allowed = (
        f"object.spec.versions == oldObject.spec.versions || {new}[{release}] != {old}[{release}]"
        f" || int({new}[{revision}]) >= int({old}[{revision}])"
    )
    policy = {
        # A CRD that lacks the annotations is not Helm's.
        "failurePolicy": "Ignore",
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": is_allowed, "message": _REFUSAL}],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    return policy_and_binding({"name": name}, policy, binding)
