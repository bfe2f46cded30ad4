"""How kinds are served, as far as that can be known with no cluster to ask."""

from collections.abc import Iterator

from rayconcile.api.plan import Plan
from rayconcile.api.versions import Versions
from rayconcile.kube.built_in import built_in, plural_of
from rayconcile.kube.kinds import Endpoint, Kind
from rayconcile.model.resource import Resource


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
