"""Every command, argument and flag. The work is done in a module for each."""

import io
import os
import sys
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio
import click

from headrace.backend import Start
from headrace.cli import (
    _asyncapi,
    _graph,
    _jobs_commands,
    _logs,
    _poison,
    _publish,
    _run,
    _seek,
    _stats,
    _stuck,
    _tail,
)
from headrace.cli._exit import reported
from headrace.cli._json_lines import Envelope
from headrace.cli._poison import Choice
from headrace.cli._replica import Settings
from headrace.cli._supervisor import Supervisor
from headrace.cli._target import check_reference
from headrace.cli._times import aware_time, duration, moment, past_moment, place

F = TypeVar("F", bound=Callable[..., Any])

Names = tuple[str, ...]


def dispatch() -> int:
    """Run the command that `sys.argv` gives, and return its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return reported(partial(headrace.main, prog_name="headrace", standalone_mode=False))


def _name(_context: click.Context, _parameter: click.Parameter, value: str | None) -> str | None:
    if value == "" or (value and value != value.encode(errors="replace").decode()):
        raise click.BadParameter("it must be text, and not empty")
    return value


def _pairs(_context: click.Context, _parameter: click.Parameter, pairs: Names) -> dict[str, str]:
    if not all(pair.find("=") > 0 for pair in pairs):
        raise click.BadParameter("write it as NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def _url_and_topic(command: F) -> F:
    return click.argument("url")(click.argument("topic", callback=_name)(command))


_router = click.argument("reference", metavar="MODULE:NAME")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")
_ids = click.argument("names", metavar="[ID]...", nargs=-1)
_all = click.option("--all", "everything", is_flag=True, help="Every unresolved entry.")
_handler = click.option("--handler", metavar="NAME", help="Only what this handler failed.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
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


@headrace.command()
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


@headrace.command()
@_url_and_topic
@click.argument("payload", required=False)
@click.option(
    "--file",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="Publish each line of this JSON Lines file.",
)
@click.option("--key", metavar="KEY", help="The ordering key of every message.")
@click.option("--key-field", metavar="NAME", help="Take each key from this field of the payload.")
@click.option(
    "--metadata", metavar="NAME=VALUE", multiple=True, callback=_pairs, help="May be repeated."
)
@click.option(
    "--delay",
    metavar="DURATION",
    type=duration,
    help="Deliver after this long: 90, 90s, 30m, 2h or 7d.",
)
@click.option(
    "--at", metavar="TIME", type=aware_time, help="Deliver then: ISO 8601 with an offset or a Z."
)
@_json
def publish(
    url: str,
    topic: str,
    payload: str | None,
    file: Path | None,
    key: str | None,
    key_field: str | None,
    metadata: dict[str, str],
    delay: float | None,
    at: datetime | None,
    as_json: bool,
) -> None:
    """Publish one message, or JSON Lines.

    PAYLOAD is sent as it is. Without it, each line of --file or of standard input is a message.
    A file is checked to its end before anything is sent.
    """
    if payload is not None and file is not None:
        raise click.UsageError("Give PAYLOAD or --file, not both")
    if key is not None and key_field is not None:
        raise click.UsageError("Give --key or --key-field, not both")
    if delay is not None and at is not None:
        raise click.UsageError("Give --delay or --at, not both")
    if payload is None and file is None and sys.stdin.isatty():
        raise click.UsageError("Give PAYLOAD or --file, or pipe JSON Lines in")
    envelope = Envelope(key=key, key_field=key_field, metadata=metadata, delay=delay, deliver_at=at)
    if payload is not None and payload != "-":
        anyio.run(_publish.publish_one, url, topic, envelope.wrap(os.fsencode(payload)), as_json)
    else:
        path = None if file == Path("-") else file
        anyio.run(_publish.publish_lines, url, topic, path, envelope, as_json)


@headrace.command()
@_url_and_topic
@click.option("--from-start", is_flag=True, help="Begin with the oldest message, not the next.")
@click.option("--since", metavar="TIME", type=past_moment, help="Begin at this time.")
@click.option("--until", metavar="TIME", type=moment, help="End before it. Implies --no-follow.")
@click.option("--key", metavar="KEY", help="Only messages with this key.")
@click.option("--uuid", metavar="UUID", help="Only messages with this uuid.")
@click.option("--no-follow", is_flag=True, help="Print what the topic holds now, and exit.")
@click.option("--count", metavar="N", type=click.IntRange(min=1), help="Stop after N messages.")
@_json
def tail(url: str, as_json: bool, **wanted: Any) -> None:
    """Follow or search a topic, without disturbing any group.

    Each line has a message's time, position, uuid, key and payload. --json adds its metadata.
    A TIME is ISO 8601, or how long ago: 90s, 30m, 2h or 7d.
    """
    query = _tail.Query(**wanted)
    if query.from_start and query.since:
        raise click.UsageError("Give --from-start or --since, not both")
    if query.since and query.until and query.since >= query.until:
        raise click.UsageError("--since must be earlier than --until, as in --since 2h --until 1h")
    anyio.run(_tail.tail, url, query, as_json)


@headrace.command()
@_url_and_topic
@click.option("--group", metavar="GROUP", required=True, callback=_name, help="The group to move.")
@click.option(
    "--to", metavar="earliest|latest|TIME", required=True, type=place, help="Where it goes on."
)
@click.option("--dry-run", is_flag=True, help="Only count what it would repeat and skip.")
@click.option("--create", is_flag=True, help="Make the group, if it is missing.")
@_json
def seek(url: str, topic: str, group: str, to: Start | datetime, **flags: bool) -> None:
    """Move a stopped group, to repeat or skip messages.

    A TIME is ISO 8601, or how long ago: 90s, 30m, 2h or 7d.
    """
    anyio.run(partial(_seek.seek, url, topic, group, to, **flags))


@headrace.command()
@_url_and_topic
@click.option("--group", metavar="GROUP", callback=_name, help="Only this group.")
@click.option("--retry", metavar="KEY", help="Make this key, or this position, due now.")
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(min=1),
    default=100,
    show_default=True,
    help="The most to list for a group.",
)
@_json
def stuck(
    url: str, topic: str, group: str | None, retry: str | None, limit: int, as_json: bool
) -> None:
    """List the keys that wait for another attempt."""
    if retry is None:
        anyio.run(_stuck.list_keys, url, topic, group, limit, as_json)
    else:
        anyio.run(_stuck.retry, url, topic, group, retry, as_json)


@headrace.command()
@click.argument("url")
@click.argument("topics", metavar="[TOPIC]...", nargs=-1)
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@_json
def stats(url: str, topics: Names, watch: bool, as_json: bool) -> None:
    """Show each group's backlog and rate.

    It takes a second, over which the rates are measured.
    """
    anyio.run(_stats.stats, url, topics, watch, as_json)


@headrace.command()
@_router
@_json
def graph(reference: str, as_json: bool) -> None:
    """Draw a router's topics and handlers in Mermaid.

    The router is imported as for `run`, but not started.
    """
    _graph.graph(reference, as_json)


@headrace.command()
@_router
def asyncapi(reference: str) -> None:
    """Describe a router's topics and payloads in AsyncAPI 3.

    The router is imported as for `run`, but not started.
    """
    _asyncapi.asyncapi(reference)


headrace.add_command(_jobs_commands.jobs)


@headrace.group()
def poison() -> None:
    """Work through the messages that failed.

    TOPIC is the one given to PoisonQueue. An ID is an entry's, as `list` shows it, or a message's
    uuid, which stands for all its entries.
    """


@poison.command("list")
@_url_and_topic
@_handler
@_json
def list_entries(url: str, topic: str, handler: str | None, as_json: bool) -> None:
    """List the entries not yet requeued or dropped."""
    anyio.run(_poison.list_entries, url, Choice(topic, handler=handler), as_json)


@poison.command()
@_url_and_topic
@click.argument("names", metavar="ID...", nargs=-1, required=True)
@_json
def show(url: str, topic: str, names: Names, as_json: bool) -> None:
    """Show entries in full, with metadata and payload."""
    anyio.run(_poison.show, url, Choice(topic, frozenset(names)), as_json)


@poison.command()
@_url_and_topic
@_ids
@_all
@_handler
@click.option("--to", metavar="URL", help="The broker that the handler reads, if it is another.")
@click.option("--broadcast", is_flag=True, help="Send entries that name no group to every reader.")
@_json
def requeue(url: str, to: str | None, broadcast: bool, as_json: bool, **chosen: Any) -> int:
    """Give messages back to the group that failed them.

    If it is interrupted, run it again: nothing is lost, though a few may be sent twice.
    """
    return anyio.run(_poison.requeue, url, _choice(**chosen), to, broadcast, as_json)


@poison.command()
@_url_and_topic
@_ids
@_all
@_handler
@_json
def drop(url: str, as_json: bool, **chosen: Any) -> None:
    """Give up on entries, and list them no more."""
    anyio.run(_poison.drop, url, _choice(**chosen), as_json)


def _choice(topic: str, names: Names, everything: bool, handler: str | None) -> Choice:
    if bool(names) == everything:
        raise click.UsageError("Give either IDs or --all")
    return Choice(topic, frozenset(names), handler)
