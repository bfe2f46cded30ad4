"""The flags of `rayconcile manifests` that shape the pods."""

import posixpath
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from rayconcile.deploy.installation import PodOptions, Size
from rayconcile.errors import ConfigError
from rayconcile.kube.kinds import Object

F = TypeVar("F", bound=Callable[..., Any])

_VARIABLE = r"([A-Za-z_]\w*)"
_SECRET = r"([a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?)"
_WORD = r"[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?"
_PREFIX = r"[a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?/"
_LABEL = rf"((?:{_PREFIX})?{_WORD})"
_RESOURCE = rf"(cpu|memory|ephemeral-storage|{_PREFIX}{_WORD})=(\d+(?:\.\d+)?(?:[mkMGT]|[KMGT]i)?)"
_SELECTOR = rf"{_LABEL}=((?:{_WORD})?)"
_TOLERATION = rf"{_LABEL}(?:=((?:{_WORD})?))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?"


def _flag(name: str, form: str, pattern: str, example: str, about: str) -> Callable[[F], F]:
    """A repeatable flag. Each of its values arrives as the groups of `pattern`."""

    def parse(context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> object:
        parsed = []
        for text in texts:
            if not (match := re.fullmatch(pattern, text, re.ASCII | re.DOTALL)):
                raise click.BadParameter(f"{text!r} is not {form}; write it as in {example}")
            parsed.append(match.groups())
        return parsed

    return click.option(name, metavar=form, multiple=True, callback=parse, help=about)


_FLAGS = (
    ("--env", "NAME=VALUE", f"{_VARIABLE}=(.*)", "REGION=eu", "Set a variable."),
    (
        *("--secret-env", "NAME=SECRET/KEY", rf"{_VARIABLE}={_SECRET}/([-\w.]+)"),
        *("PASSWORD=database/password", "Set a variable from a key of a Secret."),
    ),
    ("--env-from-secret", "SECRET", _SECRET, "database", "Set a variable from each of its keys."),
    (
        *("--mount-secret", "SECRET=FOLDER", rf"{_SECRET}=(/+[^/:][^:]*)"),
        *("database=/etc/database", "Put a Secret's keys in a folder."),
    ),
    ("--image-pull-secret", "SECRET", _SECRET, "registry", "Pull the image with this Secret."),
    ("--request", "RESOURCE=AMOUNT", _RESOURCE, "cpu=500m", "For a replica's pod or Ray head."),
    ("--limit", "RESOURCE=AMOUNT", _RESOURCE, "memory=1Gi", "For a replica's pod or Ray head."),
    ("--worker-request", "RESOURCE=AMOUNT", _RESOURCE, "cpu=500m", "For each Ray worker."),
    ("--worker-limit", "RESOURCE=AMOUNT", _RESOURCE, "memory=1Gi", "For each Ray worker."),
    ("--node-selector", "LABEL=VALUE", _SELECTOR, "pool=system", "Run only on such nodes."),
    ("--worker-node-selector", "LABEL=VALUE", _SELECTOR, "pool=gpu", "The same, for Ray workers."),
    (
        *("--toleration", "KEY[=VALUE][:EFFECT]", _TOLERATION),
        *("dedicated=operators:NoSchedule", "Tolerate a taint."),
    ),
)


def pod_flags(command: F) -> F:
    """Adds the keywords of `pod_options`."""
    for flag in reversed(_FLAGS):
        command = _flag(*flag)(command)
    user = click.option(
        "--run-as-user",
        type=click.IntRange(1, 2**31 - 1),
        metavar="UID",
        help="The pods' user and group. By default the image or the cluster chooses.",
    )
    read_only = click.option(
        "--read-only-root", is_flag=True, help="Let the pods write only to /tmp."
    )
    return user(read_only(command))


def pod_options(**given: Any) -> PodOptions:
    for name, *_ in (*given["env"], *given["secret_env"]):
        if name.startswith("RAYCONCILE_"):
            raise ConfigError(
                f"{name} is a setting, on which the permissions may depend; "
                "set it in the environment of this command, and it is passed to the pods"
            )
    return PodOptions(
        env=dict(given["env"]),
        secret_env={name: (secret, key) for name, secret, key in given["secret_env"]},
        env_from_secrets=[secret for (secret,) in given["env_from_secret"]],
        secret_mounts={posixpath.normpath(path): name for name, path in given["mount_secret"]},
        image_pull_secrets=list(dict.fromkeys(name for (name,) in given["image_pull_secret"])),
        tolerations=[_toleration(*parts) for parts in given["toleration"]],
        node_selector=dict(given["node_selector"]),
        size=Size(dict(given["request"]), dict(given["limit"])),
        worker_node_selector=dict(given["worker_node_selector"]),
        worker_size=Size(dict(given["worker_request"]), dict(given["worker_limit"])),
        user=given["run_as_user"],
        read_only_root=given["read_only_root"],
    )


def _toleration(key: str, value: str | None, effect: str | None) -> Object:
    test = {"operator": "Exists"} if value is None else {"operator": "Equal", "value": value}
    return {"key": key, **test, **({"effect": effect} if effect else {})}
