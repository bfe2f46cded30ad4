from pathlib import Path

import pytest

from rayconcile.api.gate import Gate
from rayconcile.api.watch import KeyFrom, Watch
from rayconcile.config.crd_file import kinds_in
from rayconcile.config.load import load
from rayconcile.kube.selectors import LabelSelector

NODE = "{apiVersion: v1, kind: Node}"
TYPES = "apiTypes: {group: demo.example.com, version: v1, kind: Application}"
CRD = """\
kind: Namespace
---
kind: CustomResourceDefinition
spec:
  group: demo.example.com
  names: {kind: Job}
  versions: [{name: v1, served: true}, {name: v2, served: true, storage: true}]
"""
SECOND = """
@operator.controller("demo.example.com/v1/Application", timeout=5)
def audit(obj, ctx): ...
"""


def crds(*entries):
    return "spec:\n  crds:\n" + "".join(f"    {entry}\n" for entry in entries)


def box(text):
    return crds(f"app: {{operatorBox: {{{text}}}}}")


def test_watches_in_the_file_equal_those_written_in_code(project):
    loaded = project.load("""
        spec:
          crds:
            app:
              operatorBox:
                watch:
                  - {apiVersion: apps/v1, kind: Deployment, namespace: a, on: [update]}
                  - {apiVersion: apps/v1, kind: Deployment, namespace: b, broadcast: false}
                  - apiVersion: v1
                    kind: ConfigMap
                    name: flags
                    keyFrom: {label: example.com/owner}
                observe:
                  watch:
                    - apiVersion: v1
                      kind: Node
                      labelSelector: gpu
                      keyFrom: {name: x, namespace: y}
        """)
    assert loaded.plan.controllers[0].watches == (
        Watch("apps/v1/Deployment", namespace="a", on="update"),
        Watch("apps/v1/Deployment", namespace="b", broadcast=False),
        Watch("v1/ConfigMap", name="flags", key_from=KeyFrom(label="example.com/owner")),
        Watch("v1/Node", label_selector="gpu", key_from=KeyFrom(name="x", namespace="y")),
    )
    assert project.load().plan.controllers[0].watches == ()


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("APP: {", [3, 128]),
        ("audit: {", [128, 3]),
        ("application: {", [3, 3]),
        (f"other: {{{TYPES}, ", [3, 3]),
        (f"app: {{{TYPES}, ", [3, 128]),
    ],
)
def test_an_entry_names_a_controller_or_all_of_a_kind(project, entry, expected):
    project.extend(SECOND)
    plan = project.load(crds(entry + "concurrency: 3}")).plan
    assert [spec.concurrency for spec in plan.controllers] == expected


def test_options_replace_the_codes_and_a_name_beats_a_kind(project):
    project.extend(SECOND)
    app, audit = project.load(
        crds(
            "audit: {resync: 1m, timeout: null, labelSelector: a=b, fieldSelector: c=d}",
            "Application: {resync: 5, executor: pool, resources: {cpu: 2}, owns: v1/Pod}",
        )
    ).plan.controllers
    assert (app.resync, audit.resync, audit.timeout, audit.field_selector) == (5, 60, None, "c=d")
    assert (app.label_selector, audit.label_selector) == (None, LabelSelector.parse("a=b"))
    assert (app.executor, app.resources, str(app.owns[0])) == ("pool", {"cpu": 2}, "v1/Pod")


WATCH_RULES = {
    "{kind: Node}": ".apiVersion is missing; add it",
    "{apiVersion: v1}": ".kind is missing; add it",
    "{apiVersion: '', kind: Node}": ".apiVersion is ''; give one such as v1",
    "on: [create, patch]": ".on[1] is 'patch'; use 'create', 'update' or 'delete'",
    "on: []": ".on lists no event",
    "keyFrom: {label: a, name: b}": ".keyFrom sets both label and name; keep one",
    "keyFrom: {}": ".keyFrom sets none of",
    "keyFrom: null": ".keyFrom is empty",
    "keyFrom: {namespace: a}": ".keyFrom sets none of",
    "keyFrom: {label: a, namespace: b}": ".keyFrom sets namespace with label",
    "keyFrom: {label: a b}": ".keyFrom.label is wrong: 'a b' is not a label key",
    "keyFrom: {lable: a}": ".keyFrom.lable is an unknown key; did you mean label?",
    "labelSelector: a in": ".labelSelector is wrong: label selector 'a in' is malformed",
    "name: 7": ".name is 7; put it in quotes",
    "name: ns/name": ".name is 'ns/name'; give one object's name",
    "api_version: v1": ".api_version is a duplicate of apiVersion",
    "map: keys": ".map can be given only in Python",
    "enqueueGate: {}": ".enqueueGate is an Orkestra key that is unsupported",
}


@pytest.mark.parametrize("text", WATCH_RULES)
def test_each_rule_for_a_watch_is_enforced(project, text):
    watch = text if text.startswith("{") else f"{NODE[:-1]}, {text}}}"
    message = project.error(box(f"watch: [{watch}]"))
    assert message.startswith(f"c.yaml:3: spec.crds.app.operatorBox.watch[0]{WATCH_RULES[text]}")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("ap:", "ap matches no controller's name or kind; did you mean app?"),
        ("app:\n    App:", "App is a duplicate of app"),
        ("app: {workers: 2}", "unsupported here; remove it (use concurrency)"),
        ("app: {operatorBox: {onCreate: {}}}", "onCreate is an Orkestra key that is unsupported"),
        ("app: {operatorBox: {reconciler: {default: true}}}", "Orkestra's form"),
        ("app: {watch: []}", "move it under spec.crds.<name>.operatorBox"),
        ("app: {fence: server}", "move it under the top-level settings"),
        ("app: {executor: inline, resources: {cpu: 1}}", "an inline run cannot reserve"),
        (
            "app: {apiTypes: {version: v1, kind: Pod}}",
            "gives v1/Pod, but controller app reconciles",
        ),
        ("new: {crdFile: gone.yaml}", "new.crdFile is wrong: gone.yaml: cannot be read"),
        ("new: {crdFile: c.yaml}", "holds no CustomResourceDefinition"),
        (f"app: {{{TYPES}, reconciler: 'json:loads'}}", "already has a controller named app"),
        ("new: {reconciler: 'json:loads'}", "has a reconciler but no kind"),
        (f"new: {{{TYPES}, reconciler: loads}}", "write module:function"),
        (f"new: {{{TYPES}, reconciler: 'json:laods'}}", "has no laods; did you mean loads?"),
        (f"new: {{{TYPES}, reconciler: 'gone:f'}}", "there is no file or module named gone"),
    ],
)
def test_a_wrong_entry_gets_one_report(project, entry, expected):
    message = project.error(crds(entry))
    assert message.startswith("c.yaml:") and "\n" not in message
    assert expected in message


def test_every_mistake_is_listed_at_once_in_the_order_of_the_file(project):
    lines = project.error("""\
        settings:
          fence: wall
        spec:
          crds:
            nobody:
            app:
              operatorBox:
                watch:
                  - apiVersion: v1
                    kind: Node
                    on: [updated]
                  - apiVersion: v1
                    kind: Node
                    name: one
                    name: two
                  - kind: Pod
                preReconcile:
                  enqueueGate:
                    sentinels: [labelsChanged]
                    when:
                      - field: spec.a
        """).splitlines()
    assert lines[0] == "8 problems:"
    assert [int(line.split(":")[1]) for line in lines[1:]] == [2, 5, 11, 12, 15, 16, 19, 21]
    assert all("; " in line for line in lines[1:])


def test_a_kind_and_namespace_is_watched_once_across_file_and_code(project):
    code = "from rayconcile.api.watch import Watch\n@operator.controller('v1/Pod', watches={})\n"
    code += "def pod(obj, ctx): ..."
    project.extend(code.format("[Watch('v1/Node', name='a')]"))
    assert "watch[1] is a duplicate: c.yaml:3" in project.error(box(f"watch: [{NODE}, {NODE}]"))
    assert "duplicate" in project.error(box(f"watch: {NODE}, observe: {{watch: {NODE}}}"))
    assert "another declaration of controller pod also watches v1/Node" in project.error(
        crds(f"pod: {{operatorBox: {{watch: {NODE}}}}}")
    )
    project.write(
        "twice.py",
        "from rayconcile.api.operator import Operator\n"
        "operator = Operator('a')\n" + code.format("[Watch('v1/Node')] * 2"),
    )
    message = project.error(target="twice.py")
    assert message.startswith("twice.py:4: ") and "v1/Node in all namespaces twice" in message


@pytest.mark.parametrize(
    "gate", ["sentinels: labelsChanged", "or: [{field: '{{ labelsChanged }}', equals: true}]"]
)
def test_a_gate_in_the_file_may_use_only_declared_sentinels(project, gate):
    text = (
        "preReconcile: {{sentinels: [{}], enqueueGate: {{"
        + gate.replace("{", "{{").replace("}", "}}")
        + "}}}}"
    )
    assert "uses the undeclared labelsChanged" in project.error(box(text.format("deletionStarted")))
    loaded = project.load(box(text.format("labelsChanged")))
    assert loaded.plan.controllers[0].sentinels == ("labelsChanged",)
    assert loaded.warnings == []

    watched = project.load(box(f"watch: {NODE}, {text.format('labelsChanged')}"))
    (warning,) = watched.warnings
    assert warning.startswith("c.yaml:3: ") and "drops everything that watching v1/Node" in warning


def test_a_gate_on_fields_does_not_warn(project):
    gate = "preReconcile: {enqueueGate: {when: {field: spec.on, equals: true}}}"
    loaded = project.load(box(f"watch: {NODE}, {gate}"))
    assert loaded.plan.controllers[0].gate == Gate(when={"field": "spec.on", "equals": True})
    assert loaded.warnings == []


def test_a_file_alone_declares_an_operator(project):
    project.write("ops/crds/job.yaml", CRD)
    project.write(
        "ops/operator.py",
        """
        from __future__ import annotations
        from rayconcile.model.resource import Resource

        class Site(Resource, group="demo.example.com", version="v1"): ...
        def plain(obj, ctx): return "plain"
        def typed(site: Site, ctx: Undefined): ...
        """,
    )
    project.write(
        "ops/My Jobs.yaml",
        crds(
            "job: {crdFile: crds/job.yaml, reconciler: 'operator:plain'}",
            "pod: {apiTypes: {version: v1, kind: Pod}, reconciler: 'operator.py:plain'}",
            "site: {operatorBox: {reconciler: 'operator:typed'}}",
        ),
    )
    loaded = project.load(target="ops/My Jobs.yaml")
    job, pod, site = loaded.plan.controllers
    assert (loaded.plan.name, loaded.root) == ("my-jobs", project.root / "ops")
    assert [str(spec.kind) for spec in (job, pod, site)] == [
        *("demo.example.com/v2/Job", "v1/Pod", "demo.example.com/v1/Site")
    ]
    assert (job.handler(0, 0), job.model, site.model.__name__) == ("plain", None, "Site")
    assert [module.plain for module in loaded.modules] == [pod.handler]


def test_a_file_alone_needs_controllers_of_its_own(project):
    project.write("a.yaml", "settings: {}")
    assert "declares no controller" in project.error(target="a.yaml")
    project.write("a.yaml", "metadata: {name: Bad}\n" + crds("app: {reconciler: 'operator:app'}"))
    message = project.error(target="a.yaml")
    assert "a.yaml:1: metadata.name is wrong" in message and "belongs to an Operator" in message
    assert len(load("operator.py", Path("a.yaml"), environ={}).plan.controllers) == 1


def test_published_definitions_give_their_kind():
    folder = Path(__file__).parents[4] / "shared/outside/sample-controller"
    files = sorted(folder.rglob("crd*.yaml"))
    if not files:
        pytest.skip("the sample-controller definitions are not here")
    found = {str(kind) for file in files for kind in kinds_in(file)}
    assert found == {"samplecontroller.k8s.io/v1alpha1/Foo"}
