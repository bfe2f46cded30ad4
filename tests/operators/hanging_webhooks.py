"""A validator, a mutator and a converter that all hang until the file $RELEASE exists."""

import os
import time

from rayconcile import Operator, Resource

operator = Operator("hanging")


class OldKnot(Resource, group="hanging.example.com", version="v1alpha1", kind="Knot"):
    spec: dict


class Knot(Resource, group="hanging.example.com", version="v1"):
    spec: dict


def hang():
    while not os.path.exists(os.environ["RELEASE"]):
        time.sleep(0.5)


@operator.validator("v1/ConfigMap", timeout=1)
def check(obj, request):
    hang()


@operator.mutator("v1/ConfigMap", timeout=1)
def change(obj, request):
    hang()


@operator.converter(OldKnot, Knot)
def upgrade(old):
    hang()
    return {"spec": old.spec}


@operator.converter(Knot, OldKnot)
def downgrade(knot):
    return {"spec": knot.spec}


@operator.controller(Knot)
def knots(knot, ctx): ...
