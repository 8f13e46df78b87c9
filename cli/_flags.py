"""The arguments and flags that several commands share, and their types."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeVar

import click

from headrace import ArgumentError
from headrace.admin.text import parse_duration, parse_time
from headrace.backend import Start

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

Names = tuple[str, ...]


def name(_context: click.Context, _parameter: click.Parameter, value: str | None) -> str | None:
    """Require a name that is text. An argument that is not UTF-8 arrives with lone surrogates."""
    if value is not None and (not value or any("\ud800" <= each <= "\udfff" for each in value)):
        raise click.BadParameter("it must be text, and not empty")
    return value


def url_and_topic(command: F) -> F:
    """Give a command the arguments URL and TOPIC."""
    return url(click.argument("topic", callback=name)(command))


def limit(meaning: str) -> Callable[[F], F]:
    """Give a command `--limit`."""
    kind = click.IntRange(min=1)
    return click.option(
        "--limit", metavar="N", type=kind, default=100, show_default=True, help=meaning
    )


url = click.argument("url")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")
store = click.option("--store", metavar="URL", help="The router's store=, if it has one.")
codec = click.option("--codec", metavar="MODULE:NAME", help="Show payloads through this codec.")


def duration(text: str) -> float:
    """Seconds, from a number with an optional unit."""
    return _parsed(parse_duration, text)


def moment(text: str) -> datetime:
    """A time in ISO 8601, or so long ago."""
    return _parsed(parse_time, text)


def aware_time(text: str) -> datetime:
    """A time with its zone, from ISO 8601."""
    with suppress(ValueError):
        if (time := datetime.fromisoformat(text)).tzinfo is not None:
            return time
    raise click.BadParameter(f"{text!r} is no time with a zone: write 2030-01-31T09:00+01:00")


def past_moment(text: str) -> datetime:
    """A `moment` to begin at. A backend takes one in the future for the end of the topic."""
    if (time := moment(text)) > (now := datetime.now(UTC)):
        raise click.BadParameter(
            f"{text!r} is in the future, as it is now {with_offset(now)}: check its date and zone"
        )
    return time


def place(text: str) -> Start | datetime:
    """Either end of a topic, or a `past_moment`."""
    return "earliest" if text == "earliest" else "latest" if text == "latest" else past_moment(text)


def with_offset(time: datetime) -> str:
    """A time in ISO 8601, in the local zone."""
    return time.astimezone().isoformat(timespec="seconds")


def _parsed(parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ArgumentError as error:
        raise click.BadParameter(str(error)) from None
