"""The `rayconcile` command. Each subcommand is imported only when it is asked for."""

import importlib
from typing import Any

import click

from rayconcile.errors import RayconcileError

COMMANDS = (
    "init",
    "run",
    "validate",
    "demo",
    "status",
    "render",
    "plan",
    "manifests",
    "migrate",
    "submit",
    "chaos",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"rayconcile.cli.{cmd_name}"), cmd_name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RayconcileError as error:
            raise click.ClickException(str(error)) from None


@click.group("rayconcile", cls=_Commands)
@click.version_option(package_name="rayconcile")
def main() -> None:
    """Kubernetes operators on Ray."""
