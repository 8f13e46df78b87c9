"""`headrace publish`: one message, or many."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO

import anyio
import click

from headrace import ArgumentError, Message, PublishError
from headrace.admin import Admin
from headrace.admin.text import counted
from headrace.cli import _flags
from headrace.cli._broker import connected
from headrace.cli._console import progress_bar
from headrace.cli._exit import note
from headrace.cli._json_lines import Envelope, copy_lines, read_lines
from headrace.cli._text import report


def _pairs(
    _context: click.Context, _parameter: click.Parameter, pairs: _flags.Names
) -> dict[str, str]:
    if not all(pair.find("=") > 0 for pair in pairs):
        raise click.BadParameter("write it as NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


@click.command()
@_flags.url_and_topic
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
    type=_flags.duration,
    help="Deliver after this long: 90, 90s, 30m, 2h or 7d.",
)
@click.option(
    "--at",
    metavar="TIME",
    type=_flags.aware_time,
    help="Deliver then: ISO 8601 with an offset or a Z.",
)
@_flags.as_json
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
        anyio.run(_publish_one, url, topic, envelope.wrap(os.fsencode(payload)), as_json)
    else:
        path = None if file == Path("-") else file
        anyio.run(_publish_lines, url, topic, path, envelope, as_json)


async def _publish_one(url: str, topic: str, message: Message, as_json: bool) -> None:
    """Publish the message, and print its uuid."""
    async with connected(url, create=True) as admin:
        await admin.publish(topic, message)
    summary = f"Published {message.uuid} to {topic}."
    report(summary, as_json, topic=topic, published=1, uuid=message.uuid)


async def _publish_lines(
    url: str, topic: str, path: Path | None, envelope: Envelope, as_json: bool
) -> None:
    """Publish each line of the file, or with None of standard input, and print how many."""
    published = last_line = 0
    with _opened(path) as source:
        total = await _checked_count(source, envelope) if source.seekable() else None
        async with connected(url, create=True) as admin:
            try:
                with progress_bar("Publishing", total) as advance:
                    async for lines in read_lines(source, envelope):
                        await _send(admin, topic, lines)
                        published += len(lines)
                        last_line = max(lines)
                        advance(len(lines))
            except ArgumentError as error:
                error.add_note(f"{counted(published, 'message')} went before it")
                raise
            except anyio.get_cancelled_exc_class():
                note(f"headrace: interrupted; {_how_to_resume(last_line + 1)}")
                raise
    summary = f"Published {counted(published, 'message')} to {topic}."
    report(summary, as_json, topic=topic, published=published)


@contextmanager
def _opened(path: Path | None) -> Iterator[IO[bytes]]:
    if path is None:
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as source:
            yield source
        return
    with path.open("rb", buffering=0) as source:
        if source.seekable():
            yield source
            return
        with tempfile.TemporaryFile() as copy:  # A named pipe cannot be read twice.
            copy_lines(source, copy)
            copy.seek(0)
            yield copy


async def _checked_count(source: IO[bytes], envelope: Envelope) -> int:
    start, count = source.tell(), 0
    try:
        async for lines in read_lines(source, envelope):
            count += len(lines)
    except ArgumentError as error:
        error.add_note("nothing was published")
        raise
    source.seek(start)
    return count


async def _send(admin: Admin, topic: str, lines: dict[int, Message]) -> None:
    try:
        await admin.publish(topic, *lines.values())
    except PublishError as error:
        unsent = set(map(id, error.unsent))
        first = next((number for number in lines if id(lines[number]) in unsent), min(lines))
        error.add_note(_how_to_resume(first))
        raise


def _how_to_resume(line: int) -> str:
    return f"resume from line {line}: all before it are published"
