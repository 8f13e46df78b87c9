"""The commands that import a router: `run`, `graph` and `asyncapi`."""

import anyio
import click

from headrace.cli import _asyncapi, _flags, _graph, _logs, _run
from headrace.cli._replica import Settings
from headrace.cli._supervisor import Supervisor
from headrace.cli._target import check_reference

_router = click.argument("reference", metavar="MODULE:NAME")


@click.command()
@_router
@click.option("--workers", metavar="N", type=click.IntRange(min=1), help="Keep N replicas alive.")
@click.option("--reload", is_flag=True, help="Restart when a Python file here changes.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
    help="The lowest level to log.",
)
@click.option("--json", "as_json", is_flag=True, help="Log JSON even on a terminal.")
def run(reference: str, workers: int | None, reload: bool, log_level: str, as_json: bool) -> int:
    """Run a router until it is signalled.

    NAME is a Router in MODULE, or a function that returns one, as in app:router. Ctrl-C or
    SIGTERM lets the running calls finish; a second one cancels them.
    """
    _logs.configure(log_level, as_json=as_json)
    if workers is None and not reload:
        return _run.run(reference)
    check_reference(reference)
    settings = Settings(
        reference=reference,
        workers=workers or 1,
        reload=reload,
        log_level=log_level,
        as_json=as_json,
    )
    return anyio.run(Supervisor(settings).run)


@click.command()
@_router
@_flags.as_json
def graph(reference: str, as_json: bool) -> None:
    """Draw a router's topics and handlers in Mermaid.

    The router is imported as for `run`, but not started.
    """
    _graph.graph(reference, as_json)


@click.command()
@_router
def asyncapi(reference: str) -> None:
    """Describe a router's topics and payloads in AsyncAPI 3.

    The router is imported as for `run`, but not started.
    """
    _asyncapi.asyncapi(reference)
