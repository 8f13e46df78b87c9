"""Printing what other people wrote, so that it cannot act on the terminal."""

import base64
import re
from collections.abc import Mapping

import msgspec

from headrace import Message
from headrace.admin import Admin
from headrace.backend import decode_text
from headrace.lowlevel import escaped

_NOT_ASCII = re.compile(r"[^\x00-\x7e]+")
_SURROGATES = re.compile("([\ud800-\udfff]+)")


def shortened(text: str) -> str:
    """No more of an error's text than suits a table's cell."""
    return text if len(text) <= 120 else f"{text[:117]}..."


def json_line(value: Mapping[str, object]) -> str:
    """One line of JSON. It is all ASCII, so it is as safe as `escaped`."""
    line = _json_of(value)
    return line if line.isascii() and "\x7f" not in line else _NOT_ASCII.sub(_as_escapes, line)


def print_json(value: Mapping[str, object]) -> None:
    """Print `json_line`."""
    print(json_line(value))


def report(summary: str, as_json: bool, **fields: object) -> None:
    """Print what a command did: a sentence, or with `--json` the fields."""
    print(json_line(fields) if as_json else escaped(summary))


async def fields_of(admin: Admin, message: Message, topic: str) -> dict[str, object]:
    """A message as `--json` shows it."""
    fields: dict[str, object] = {
        "uuid": message.uuid,
        "key": message.key,
        "published_at": message.published_at,
        "metadata": message.metadata,
    }
    try:
        fields["payload"] = message.payload.decode()
    except UnicodeDecodeError:
        fields["payload_base64"] = base64.b64encode(message.payload).decode()
    if admin.codec and (decoded := await admin.decoded(message, topic)):
        fields["decoded"] = msgspec.Raw(decoded)
    return fields


async def payload_of(admin: Admin, message: Message, topic: str) -> str:
    """A payload as text, through the codec if there is one."""
    return decode_text(await admin.decoded(message, topic) or message.payload)


def _json_of(value: object) -> str:
    """msgspec refuses the surrogates that stand for bytes which are not UTF-8, so go round them."""
    try:
        return msgspec.json.encode(value).decode()
    except UnicodeEncodeError:
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{_json_of(k)}:{_json_of(v)}" for k, v in value.items()) + "}"
        if isinstance(value, list | tuple):
            return "[" + ",".join(map(_json_of, value)) + "]"
        parts = enumerate(_SURROGATES.split(str(value)))
        return '"' + "".join(part if n % 2 else _json_of(part)[1:-1] for n, part in parts) + '"'


def _as_escapes(found: re.Match[str]) -> str:
    units: list[int] = []
    for code in map(ord, found[0]):
        units += [code] if code <= 0xFFFF else [0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF)]
    return "".join(f"\\u{unit:04x}" for unit in units)
