"""`headrace publish`: one message, or many."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import anyio

from headrace import ArgumentError, Message, Publisher, PublishError
from headrace.backend import DelaysMessages
from headrace.cli._broker import able_to, connected
from headrace.cli._console import progress_bar
from headrace.cli._exit import note
from headrace.cli._json_lines import Envelope, copy_lines, read_lines
from headrace.cli._text import counted, report
from headrace.pubsub import PubSub


async def publish_one(url: str, topic: str, message: Message, as_json: bool) -> None:
    """Publish the message, and print its uuid."""
    async with connected(url, create=True) as bus:
        _require_delays(bus, message)
        await bus.publish(topic, message)
    summary = f"Published {message.uuid} to {topic}."
    report(summary, as_json, topic=topic, published=1, uuid=message.uuid)


async def publish_lines(
    url: str, topic: str, path: Path | None, envelope: Envelope, as_json: bool
) -> None:
    """Publish each line of the file, or with None of standard input, and print how many."""
    published = last_line = 0
    with _opened(path) as source:
        total = await _checked_count(source, envelope) if source.seekable() else None
        async with connected(url, create=True) as bus:
            _require_delays(bus, envelope)
            try:
                with progress_bar("Publishing", total) as advance:
                    async for lines in read_lines(source, envelope):
                        await _send(bus, topic, lines)
                        published += len(lines)
                        last_line = max(lines)
                        advance(len(lines))
            except ArgumentError as error:
                error.add_note(f"{counted(published, 'message', 'messages')} went before it")
                raise
            except anyio.get_cancelled_exc_class():
                note(f"headrace: interrupted; {_how_to_resume(last_line + 1)}")
                raise
    summary = f"Published {counted(published, 'message', 'messages')} to {topic}."
    report(summary, as_json, topic=topic, published=published)


def _require_delays(bus: PubSub, sent: Message | Envelope) -> None:
    if sent.delay is not None or sent.deliver_at is not None:
        able_to("delay messages", DelaysMessages, bus)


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


async def _send(bus: Publisher, topic: str, lines: dict[int, Message]) -> None:
    try:
        await bus.publish(topic, *lines.values())
    except PublishError as error:
        unsent = set(map(id, error.unsent))
        first = next((number for number in lines if id(lines[number]) in unsent), min(lines))
        error.add_note(_how_to_resume(first))
        raise


def _how_to_resume(line: int) -> str:
    return f"resume from line {line}: all before it are published"
