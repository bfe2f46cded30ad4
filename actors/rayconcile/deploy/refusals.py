"""Whether a run could read a stored object, and what may be shown of why not."""

from pydantic import ValidationError

from rayconcile.api.plan import ControllerSpec
from rayconcile.children.claims import hide_claims
from rayconcile.kube import codec
from rayconcile.kube.kinds import Kind, Object
from rayconcile.model.problems import problems
from rayconcile.model.resource import InvalidObjectError, Resource
from rayconcile.observe.logs import shown
from rayconcile.watch.store import pack

_SECRET = Kind("", "v1", "Secret")
_LONGEST = 500


def is_reconciled(spec: ControllerSpec, obj: Object) -> bool:
    """Of a listed object. One that is being deleted is read leniently, so no model refuses it."""
    if obj["metadata"].get("deletionTimestamp"):
        return False
    try:
        return spec.label_selector is None or spec.label_selector.matches(obj)
    except Exception:
        # What cannot be judged causes a run.
        return True


def refusal(model: type[Resource], obj: Object) -> str | None:
    """Each bad field, and what is wrong with it."""
    seen = hide_claims(codec.loads(pack(obj)))
    try:
        model.from_wire(seen)
    except InvalidObjectError as error:
        text = str(error).partition(": ")[2]
        text = text if model.__kind__ != _SECRET else _without_authors_words(model, seen)
        return shown(text, _LONGEST)
    except Exception as error:
        # Its message may quote a value.
        return f"a validator of the model raised {type(error).__name__}"
    return None


def is_refused_already(obj: Object, why: str) -> bool:
    """Whether its `Ready` condition shows that the running operator has the same complaint."""
    status = obj.get("status")
    conditions = status.get("conditions") if isinstance(status, dict) else None
    return isinstance(conditions, list) and any(
        (one.get("type"), one.get("status")) == ("Ready", "False")
        and f": {why.removesuffix('...')}" in str(one.get("message"))
        for one in conditions
        if isinstance(one, dict)
    )


def _without_authors_words(model: type[Resource], secret: Object) -> str:
    """A validator may decode a value before it quotes it, and then nothing can recognise it."""
    try:
        model.model_validate_json(codec.dumps(secret))
    except ValidationError as error:
        lines = problems(error, secret)
        # Only pydantic's own errors have a URL.
        if not all("url" in one and "error" not in one.get("ctx", ()) for one in error.errors()):
            lines = [f"{line.partition(': ')[0]}: Refused by the model" for line in lines]
        return "; ".join(lines)
    return "Refused by the model"
