import copy
import pickle
import subprocess
import sys
import traceback
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from uuid import UUID

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from rayconcile.errors import ConfigError, TerminalError
from rayconcile.kube.kinds import Kind
from rayconcile.model.resource import InvalidObjectError, Resource, kind_of, status_key


class Port(BaseModel):
    container_port: int
    host_ip: str | None = Field(None, alias="hostIP")


class Git(BaseModel):
    source_type: Literal["git"] = "git"
    repo_url: str = ""


class Bucket(BaseModel):
    source_type: Literal["bucket"] = "bucket"
    bucket_name: str = ""


class Spec(BaseModel):
    image_tag: str
    replicas: int = 1
    ports: list[Port] = []
    by_name: dict[str, Port] = {}
    main_port: Port | int | None = None
    tagged: Annotated[Git | Bucket, Field(discriminator="source_type")] | None = None
    untagged: Git | Bucket | None = None
    free_form: Any = None
    fallback: "Spec | None" = None


class Status(BaseModel):
    ready_replicas: int = 0
    public_url: str = Field("", alias="publicURL")


class Site(Resource, group="demo.example.com", version="v1"):
    spec: Spec
    status: Status | None = None


def site(**spec):
    return {
        "apiVersion": "demo.example.com/v1",
        "kind": "Site",
        "metadata": {"name": "shop", "namespace": "web"},
        "spec": {"imageTag": "1", "replicas": 2, **spec},
    }


def test_nested_plain_models_read_camel_case_and_write_it_back():
    wire = site(
        ports=[{"containerPort": 80, "hostIP": "::1"}],
        byName={"snake_key": {"containerPort": 81}},
        mainPort={"containerPort": 82},
        tagged={"sourceType": "bucket", "bucketName": "b"},
        freeForm={"snake_key": None},
        fallback={"imageTag": "0", "replicas": 1},
    )
    read = Site.from_wire(wire)
    assert (read.name, read.namespace) == ("shop", "web")
    assert read.spec.ports == [Port(container_port=80, hostIP="::1")]
    assert read.spec.by_name == {"snake_key": Port(container_port=81)}
    assert type(read.spec.main_port) is Port
    assert read.spec.tagged == Bucket(bucket_name="b")
    assert read.spec.fallback.image_tag == "0"
    assert read.to_wire() == wire
    assert Site.model_validate(wire) == Site(**wire) == read


def test_a_union_takes_the_member_that_knows_the_fields():
    assert Site.from_wire(site(untagged={"bucketName": "b"})).spec.untagged == Bucket(
        bucket_name="b"
    )


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@given(st.sampled_from(["newField", "new_field", "_x", "copy", "model_config", ""]), json_values)
def test_unknown_fields_survive_at_any_depth(key, value):
    wire = site(ports=[{"containerPort": 1}], byName={"a": {"containerPort": 2}})
    spec = wire["spec"]
    for level in (wire, wire["metadata"], spec, spec["ports"][0], spec["byName"]["a"]):
        level[key] = value
    read = Site.from_wire(wire)
    for same in (read, read.model_copy(deep=True), pickle.loads(pickle.dumps(read))):
        assert same.to_wire() == wire


def test_an_unknown_field_spelt_like_a_python_name_leaves_the_real_one_alone():
    wire = site(image_tag="other")
    read = Site.from_wire(wire)
    assert read.spec.image_tag == "1"
    assert read.to_wire() == wire


def test_the_authors_classes_are_left_as_they_were():
    Site.from_wire(site(ports=[{"containerPort": 80, "extra": 1}]))
    assert Port(container_port=1, extra=2).model_dump(by_alias=True) == {
        "container_port": 1,
        "hostIP": None,
    }
    with pytest.raises(pydantic.ValidationError):
        Port(containerPort=1)


def test_changing_a_model_changes_its_wire_form_and_not_its_origin():
    wire = site(freeForm={"list": [1]})
    before = copy.deepcopy(wire)
    read = Site.from_wire(wire)
    read.spec.free_form["list"].append(2)
    read.metadata.labels["app"] = "shop"
    assert wire == before
    assert read.to_wire()["metadata"]["labels"] == {"app": "shop"}
    assert read.to_wire()["spec"]["freeForm"] == {"list": [1, 2]}


def test_a_resource_made_in_python_knows_its_kind():
    spec = Spec(image_tag="1", replicas=2)
    made = Site(metadata={"name": "shop", "namespace": "web"}, spec=spec)
    assert made.spec is spec
    assert (made.api_version, made.kind) == ("demo.example.com/v1", "Site")
    assert made.to_wire() == site()


def test_metadata_is_typed():
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "1", "controller": True}
    wire = site()
    wire["metadata"] |= {"ownerReferences": [owner], "deletionTimestamp": "2030-01-02T03:04:05Z"}
    read = Site.from_wire(wire)
    assert read.metadata.owner_references[0].api_version == "v1"
    assert read.metadata.deletion_timestamp == datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC)
    assert read.to_wire() == wire


def test_the_authors_config_validators_and_serializers_apply():
    @pydantic.dataclasses.dataclass
    class Window:
        start_hour: int

    class Tuned(BaseModel):
        model_config = ConfigDict(str_strip_whitespace=True, extra="forbid", strict=True)
        host_names: list[str]
        api_key: SecretStr
        not_before: datetime
        window: Window

        @pydantic.field_validator("host_names", mode="before")
        @classmethod
        def split(cls, text):
            return text.split(",")

        @pydantic.field_serializer("host_names")
        def join(self, names):
            return ",".join(names)

    class Thing(Resource, group="a.b", version="v1"):
        spec: Tuned

    spec = {"apiKey": "k", "notBefore": "2030-01-01T00:00:00Z", "window": {"startHour": 3}}
    read = Thing.from_wire({"spec": spec | {"hostNames": "a, b"}})
    assert read.spec.host_names == ["a", "b"]
    assert read.to_wire()["spec"] == spec | {"hostNames": "a,b"}
    with pytest.raises(InvalidObjectError, match=r"spec\.typo: Extra"):
        Thing.from_wire({"spec": spec | {"hostNames": "a", "typo": 1}})


def test_an_invalid_object_names_each_bad_field_by_its_wire_path():
    wire = site(replicas="many", ports=[{"containerPort": 1}, {}], mainPort={"containerPort": "x"})
    with pytest.raises(TerminalError) as error:
        Site.from_wire(wire)
    for path in ("spec.replicas", "spec.ports[1].containerPort", "spec.mainPort.containerPort"):
        assert f" {path}: " in str(error.value)


class Checked(BaseModel):
    number: int = 0
    uid: UUID | None = None
    source: Annotated[Git | Bucket, Field(discriminator="source_type")] | None = None
    quoted: str = ""
    clipped: str = ""

    @pydantic.field_validator("quoted", "clipped")
    @classmethod
    def refuse(cls, value, info):
        raise ValueError(f"{value!r} is too weak" if info.field_name == "quoted" else value[:10])

    @pydantic.model_validator(mode="after")
    def positive(self):
        if self.number < 0:
            raise ValueError("number is negative")
        return self


class Vault(Resource, group="a.b", version="v1"):
    spec: Checked


def test_no_value_reaches_the_error_or_its_traceback():
    secret = "§hunter2\nhunter2"
    spec = dict.fromkeys(["number", "uid", "quoted", "clipped"], secret)
    with pytest.raises(InvalidObjectError) as error:
        Vault.from_wire({"spec": spec | {"source": {"sourceType": secret}}})
    shown = "".join(traceback.format_exception(error.value))
    assert "hunter" not in shown and "§" not in shown
    assert "is too weak" in shown
    assert all(f"spec.{name}: " in shown for name in (*spec, "source"))
    assert error.value.__context__ is None


def test_a_lenient_read_keeps_what_is_good_and_invents_nothing():
    wire = site(replicas="many", ports=[{"containerPort": 80}, {}, 7])
    read = Site.from_wire(wire, lenient=True)
    assert (read.name, read.spec.image_tag, read.spec.replicas) == ("shop", "1", "many")
    assert [port.container_port for port in read.spec.ports[:2]] == [80, None]
    assert read.to_wire() == wire
    assert Site.from_wire({}, lenient=True).spec.image_tag is None
    assert Vault.from_wire({"spec": {"number": -1}}, lenient=True).spec.number == -1


def test_a_resources_own_validators_run_once_and_cannot_stop_a_lenient_read():
    class Guarded(Resource, group="a.b", version="v1"):
        run_count: int = 0

        @pydantic.model_validator(mode="after")
        def count(self):
            self.run_count += 1
            assert self.name != "bad"
            return self

    assert Guarded().run_count == Guarded.from_wire({}).run_count == 1
    with pytest.raises(InvalidObjectError, match="the object: "):
        Guarded.from_wire({"metadata": {"name": "bad"}})
    assert Guarded.from_wire({"metadata": {"name": "bad"}}, lenient=True).name == "bad"


@given(st.sampled_from(["replicas", "ports", "byName", "tagged", "fallback"]), json_values)
def test_a_lenient_read_never_fails(key, value):
    for wire in (site(**{key: value}), site() | {"spec": value, "status": value}):
        assert Site.from_wire(wire, lenient=True).name == "shop"


@pytest.mark.parametrize(
    ("given_name", "key"),
    [
        ("ready_replicas", "readyReplicas"),
        ("readyReplicas", "readyReplicas"),
        ("public_url", "publicURL"),
        ("publicUrl", "publicURL"),
        ("publicURL", "publicURL"),
        ("k8s_version", "k8sVersion"),
        ("podIP", "podIP"),
    ],
)
def test_status_keys_take_either_spelling(given_name, key):
    assert status_key(Site, given_name) == key


def test_kinds_come_from_text_or_classes():
    class Base(Resource):
        data: dict[str, str] = Field(default_factory=dict)

    class Config(Base, group="", version="v1", kind="ConfigMap"):
        pass

    assert kind_of(Config) == kind_of("v1/ConfigMap") == kind_of(Kind("", "v1", "ConfigMap"))
    for wrong in (Base, Spec, Config(), None):
        with pytest.raises(ConfigError, match=r"names no kind|is not a kind"):
            kind_of(wrong)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"version": None}, "both group and version"),
        ({"group": "Not A Group"}, "is not a kind"),
        ({"scope": "cluster"}, "'Namespaced' or 'Cluster'"),
        ({"plural": "Bads"}, "lower-case"),
        ({"shortnames": ["b"]}, "unknown keyword 'shortnames'"),
        ({"columns": {"Ready": "status.ready"}}, "starts with '.'"),
    ],
)
def test_a_wrong_class_keyword_is_named(keywords, cause):
    with pytest.raises(ConfigError, match=f"class Bad: .*{cause}"):

        class Bad(Resource, **{"group": "a.b", "version": "v1"} | keywords):
            pass


MODELS = """
from pydantic import BaseModel, field_validator
from rayconcile.model.resource import Resource

class Port(BaseModel):
    container_port: int

    @field_validator("container_port")
    @classmethod
    def double(cls, port):
        return port * 2
"""
SPEC = "class Spec(BaseModel):\n    all_ports: list[Port]\n"
SITE = 'class Site(Resource, group="a.b", version="v1", plural="webs"):\n    spec: Spec\n'
FUTURE = "from __future__ import annotations\n"
SEND = """
import sys, eager, postponed, forward
from ray import cloudpickle
from rayconcile.model.resource import kind_of
for module in (eager, postponed, forward):
    cloudpickle.register_pickle_by_value(module)
    kind_of(module.Site)
eager.Site.from_wire({"spec": {"allPorts": []}})
sys.stdout.buffer.write(cloudpickle.dumps([(m.Site, m.Spec) for m in (eager, postponed, forward)]))
"""
RECEIVE = """
import pickle, sys
import rayconcile.model.resource, rayconcile.kube.credentials
assert "kubernetes" not in sys.modules
for Site, Spec in pickle.load(sys.stdin.buffer):
    site = Site.from_wire({"spec": {"allPorts": [{"containerPort": 4, "x": 1}]}})
    assert type(site.spec) is Spec and Site(spec=Spec(all_ports=[])).kind == "Site"
    assert Site.from_wire({}, lenient=True).spec.all_ports is None
    print(Site.__kind__, Site.__declaration__.plural, site.to_wire()["spec"])
"""


def test_models_pickled_by_value_work_in_a_fresh_process(tmp_path):
    (tmp_path / "eager.py").write_text(MODELS + SPEC + SITE)
    (tmp_path / "postponed.py").write_text(FUTURE + MODELS + SPEC + SITE)
    imports, port = MODELS.split("\n\n", 1)
    (tmp_path / "forward.py").write_text(f"{FUTURE}{imports}\n{SITE}{SPEC}{port}")
    sent = subprocess.check_output([sys.executable, "-c", SEND], cwd=tmp_path)
    printed = subprocess.check_output([sys.executable, "-c", RECEIVE], input=sent)
    line = "a.b/v1/Site webs {'allPorts': [{'containerPort': 8, 'x': 1}]}"
    assert printed.decode().splitlines() == [line] * 3
