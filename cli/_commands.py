"""The root of the commands. A command's module is imported only when it is asked for."""

import io
import sys
from functools import partial
from importlib import import_module

import click

from headrace.cli import _logs
from headrace.cli._exit import reported

_MODULES = {
    **dict.fromkeys(["run", "graph", "asyncapi"], "_router_commands"),
    **dict.fromkeys(["seek", "stuck", "replicas", "pause", "resume"], "_group_commands"),
    **{name: f"_{name}" for name in ("publish", "tail", "stats", "delayed", "poison", "ui")},
    "jobs": "_jobs_commands",
}


def dispatch() -> int:
    """Run the command that `sys.argv` gives, and return its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal may have no way to show a letter.
        sys.stdout.reconfigure(errors="backslashreplace")
    return reported(partial(headrace.main, prog_name="headrace", standalone_mode=False))


class _Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = import_module(f"headrace.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="headrace", message="%(package)s %(version)s")
def headrace() -> None:
    """Run message routers, and look into their brokers.

    A URL is redis://host:6379, kafka://host:9092, postgresql://user@host/db or sqlite:///file.db.

    \b
    Exit status:
        0  done
        1  failed
        2  a mistake in the command or its input
        3  the broker is out of reach, or refused
      130  interrupted
    """
    _logs.configure("warning", as_json=False)
