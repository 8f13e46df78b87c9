"""Showing what other people wrote, so that it cannot act on the terminal."""

import base64
import json
from collections.abc import Mapping
from datetime import datetime

from headrace import Message

NOTHING = "-"


def printable(text: str | bytes) -> str:
    """One line, with control characters and bytes that are not UTF-8 spelled as escapes."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    """Like `printable`, but the line breaks stay."""
    return "\n".join(map(printable, text.split("\n")))


def shortened(text: str) -> str:
    """No more of an error's text than suits a table's cell."""
    return text if len(text) <= 120 else f"{text[:117]}..."


def print_json(value: Mapping[str, object]) -> None:
    """Print one line of JSON. It is all ASCII, so it is as safe as `printable`."""
    print(json.dumps(value))


def report(summary: str, as_json: bool, **fields: object) -> None:
    """Print what a command did: a sentence, or with `--json` the fields."""
    print(json.dumps(fields) if as_json else printable(summary))


def fields_of(message: Message) -> dict[str, object]:
    """A message as `--json` shows it."""
    fields: dict[str, object] = {
        "uuid": message.uuid,
        "key": message.key,
        "published_at": message.published_at,
        "metadata": message.metadata,
    }
    try:
        return fields | {"payload": message.payload.decode()}
    except UnicodeDecodeError:
        return fields | {"payload_base64": base64.b64encode(message.payload).decode()}


def local_time(epoch: float | None) -> str:
    """A moment in the local zone, to the second."""
    try:
        return NOTHING if epoch is None else f"{datetime.fromtimestamp(epoch):%Y-%m-%d %H:%M:%S}"
    except (OverflowError, ValueError, OSError):  # A producer may stamp a record with any number.
        return str(epoch)


def duration(seconds: float | None) -> str:
    """A length of time, in the largest unit that fits twice."""
    if seconds is None:
        return NOTHING
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.1f} s"


def counted(count: int, one: str, many: str) -> str:
    """A number with its noun."""
    return f"{count:,} {one if count == 1 else many}"
