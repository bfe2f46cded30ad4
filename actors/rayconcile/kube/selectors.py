"""Selectors, read as the API server reads them, so that a shared watch can match in the client."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rayconcile.errors import ConfigError
from rayconcile.kube.kinds import Object

_TOKEN = re.compile(r"==|!=|[=!(),<>]|[^=!(),<> \t\r\n]+")
_END = ""
_SYMBOLS = frozenset({"==", "!=", "=", "!", "(", ")", ",", "<", ">", _END})
_NAME = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_NAME_RULE = "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"
_DOMAIN = re.compile(r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*")
_INTEGER = re.compile(r"[-+]?[0-9]{1,63}")
_FIELD_TERM = re.compile(r"(?:\\.?|[^,\\])+", re.DOTALL)
_FIELD_OPERATOR = re.compile(r"!=|==|=")
_FIELD_VALUE = re.compile(r"(?:\\[\\,=]|[^\\,=])*")


@dataclass(frozen=True, slots=True, order=True)
class _Requirement:
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "in":
                return value in self.values
            case "notin":
                return value not in self.values
            case "exists":
                return value is not None
            case "!":
                return value is None
        number, bound = _int64(value or ""), int(self.values[0])
        return number is not None and (number > bound if self.operator == ">" else number < bound)

    def __str__(self) -> str:
        if not self.values:
            return f"!{self.key}" if self.operator == "!" else self.key
        if len(self.values) > 1:
            return f"{self.key} {self.operator} ({','.join(self.values)})"
        symbol = {"in": "=", "notin": "!="}.get(self.operator, self.operator)
        return f"{self.key}{symbol}{self.values[0]}"


@dataclass(frozen=True, slots=True, repr=False)
class LabelSelector:
    """A parsed label selector. Two that differ only in order or spelling are equal.

    selector = LabelSelector.parse("tier in (web, api), !canary")
    selector.matches(pod)
    """

    requirements: tuple[_Requirement, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "LabelSelector":
        if not isinstance(text, str):
            raise ConfigError(f"label selector {text!r} is not text such as 'app=web,tier!=db'")
        try:
            return cls(tuple(sorted(set(_requirements(deque([*_TOKEN.findall(text), _END]))))))
        except ConfigError as cause:
            raise ConfigError(f"label selector {text!r} is malformed: {cause}") from None

    def matches(self, obj: Object) -> bool:
        labels = obj["metadata"].get("labels") or {}
        return all(requirement.holds(labels) for requirement in self.requirements)

    def __str__(self) -> str:
        return ",".join(map(str, self.requirements))

    def __repr__(self) -> str:
        return f"LabelSelector.parse({str(self)!r})"


def check_label_key(key: str) -> None:
    """Raise `ConfigError` unless `key` could be the key of a label."""
    prefix, slash, name = key.rpartition("/")
    if slash and (len(prefix) > 253 or not _DOMAIN.fullmatch(prefix)):
        raise ConfigError(
            f"{key!r} is not a label key: the part before '/' must be a lower-case DNS name, "
            "such as 'example.com'"
        )
    if not _NAME.fullmatch(name):
        raise ConfigError(f"{key!r} is not a label key: its name must be {_NAME_RULE}")


def check_field_selector(text: str) -> None:
    """Raise `ConfigError` for bad syntax. Only the server knows which fields a kind offers."""
    if not isinstance(text, str):
        raise ConfigError(f"field selector {text!r} is not text such as 'status.phase=Running'")
    for term in _FIELD_TERM.findall(text):
        field, *value = _FIELD_OPERATOR.split(term, maxsplit=1)
        if not value:
            cause = f"{term!r} needs one of '=', '==' or '!=', as in 'status.phase=Running'"
        elif not field and value[0]:
            cause = f"{term!r} names no field"
        elif any(map(str.isspace, field)):
            cause = f"the field {field!r} holds white space, which the server does not skip"
        elif not _FIELD_VALUE.fullmatch(value[0]):
            cause = f"in the value {value[0]!r}, put a backslash before each '=', ',' and '\\'"
        else:
            continue
        raise ConfigError(f"field selector {text!r} is malformed: {cause}")


def _requirements(tokens: deque[str]) -> list[_Requirement]:
    if tokens[0] == _END:
        return []
    found = [_requirement(tokens)]
    while (token := tokens.popleft()) != _END:
        if token != ",":
            raise _unexpected(token, "',' or the end")
        found.append(_requirement(tokens))
    return found


def _requirement(tokens: deque[str]) -> _Requirement:
    if tokens[0] == "!":
        tokens.popleft()
        return _Requirement(_key(tokens), "!")
    key = _key(tokens)
    if tokens[0] in (",", _END):
        return _Requirement(key, "exists")
    operator = tokens.popleft()
    if operator in ("in", "notin"):
        return _Requirement(key, operator, _value_set(tokens))
    if operator not in ("=", "==", "!=", ">", "<"):
        raise _unexpected(operator, f"one of =, ==, !=, in, notin, >, < after {key!r}")
    value = _value(tokens)
    if operator in (">", "<"):
        if _int64(value) is None:
            raise ConfigError(f"{operator!r} needs a whole number, not {value!r}")
        return _Requirement(key, operator, (value,))
    return _Requirement(key, "notin" if operator == "!=" else "in", (value,))


def _key(tokens: deque[str]) -> str:
    key = tokens.popleft()
    if key in _SYMBOLS:
        raise _unexpected(key, "a label key")
    check_label_key(key)
    return key


def _value(tokens: deque[str]) -> str:
    """The next value, which may be empty."""
    if tokens[0] in _SYMBOLS:
        return ""
    value = tokens.popleft()
    if not _NAME.fullmatch(value):
        raise ConfigError(f"{value!r} is not a label value: it must be {_NAME_RULE}")
    return value


def _value_set(tokens: deque[str]) -> tuple[str, ...]:
    if (token := tokens.popleft()) != "(":
        raise _unexpected(token, "'(' and a list of values")
    values = [_value(tokens)]
    while (token := tokens.popleft()) != ")":
        if token != ",":
            raise _unexpected(token, "',' or ')'")
        values.append(_value(tokens))
        # The server takes ",," as one step, after which it wants a value or another comma.
        if values[-1] == "" and tokens[0] == ",":
            tokens.popleft()
            if tokens[0] == ")":
                raise _unexpected(")", "a value after ',,'")
            if tokens[0] != ",":
                values.append(_value(tokens))
    return tuple(sorted(set(values)))


def _unexpected(token: str, wanted: str) -> ConfigError:
    return ConfigError(f"expected {wanted}, found {repr(token) if token else 'the end'}")


def _int64(text: str) -> int | None:
    return int(text) if _INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63 else None


def matches_fields(obj: Object, selector: str) -> bool:
    """As the server would judge it, for objects that it does not have."""
    if selector:
        check_field_selector(selector)
    for path, sign, wanted in re.findall(r"([^,=!]+)(!=|==?)([^,]*)", selector):
        value: Any = obj
        for step in path.strip().split("."):
            value = value.get(step, "") if isinstance(value, dict) else ""
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if (text == wanted) == (sign == "!="):
            return False
    return True
