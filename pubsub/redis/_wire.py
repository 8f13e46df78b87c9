"""Stream entries, as Go's watermill-redisstream writes them, with one more field for the key."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgpack
import msgspec

from headrace import Message
from headrace.backend import TEXT_ERRORS, decode_text, derived_uuid, encode_text

UUID = b"_watermill_message_uuid"
METADATA = b"metadata"
PAYLOAD = b"payload"
KEY = b"key"
_UNKEYED = [UUID, METADATA, PAYLOAD]
_KEYED = [*_UNKEYED, KEY]

UNREADABLE_METADATA = "_headrace_unreadable_metadata"

LARGE = 4096
"""Bytes from which an entry is best kept out of Lua, which copies and hashes every string."""

Entry = tuple[bytes, bytes, bytes, bytes]
"""The uuid, metadata, payload and key. An empty key is not stored."""

_packer = msgpack.Packer(unicode_errors=TEXT_ERRORS)
_decode_metadata = msgspec.msgpack.Decoder(dict[str, str]).decode


def encode(message: Message) -> Entry:
    """The values to store, for a message that has passed `check_outgoing`."""
    return (
        encode_text(message.uuid),
        _packer.pack(metadata) if (metadata := message.metadata) else b"",
        message.payload,
        encode_text(message.key) if message.key else b"",
    )


def fields_of(entry: Entry) -> list[bytes]:
    """The names and values that XADD takes, as _add_entry.lua gives them too."""
    fields = [UUID, entry[0], METADATA, entry[1], PAYLOAD, entry[2]]
    return [*fields, KEY, entry[3]] if entry[3] else fields


def decode(topic: str, entries: Iterable[Sequence[Any]], deliveries: int | None) -> list[Message]:
    """The messages in the entries, whoever wrote them. It never fails, and drops no field."""
    messages, received = [], Message.received
    millisecond, published_at = b"?", 0.0
    for entry_id, fields in entries:
        # Our own layouts are tried first, since building a dict would double the cost of this.
        if (names := fields[::2]) == _UNKEYED:
            uuid, packed, payload, key = fields[1], fields[3], fields[5], b""
            metadata = _unpack(packed) if packed else None
        elif names == _KEYED:
            uuid, packed, payload, key = fields[1::2]
            metadata = _unpack(packed) if packed else None
        else:
            uuid, metadata, payload, key = _any_layout(fields)
        if not entry_id.startswith(millisecond):
            millisecond, published_at = entry_id[: entry_id.index(b"-") + 1], time_of(entry_id)
        message = received(
            payload,
            uuid=uuid.decode("utf-8", TEXT_ERRORS) or derived_uuid(f"{topic}\0{entry_id.decode()}"),
            metadata=metadata,
            key=key.decode("utf-8", TEXT_ERRORS) if key else None,
            receipt=entry_id,
            published_at=published_at,
            deliveries=deliveries,
        )
        messages.append(message)
    return messages


def message_of(uuid: bytes, packed: bytes, payload: bytes, key: bytes) -> Message:
    """The message that `encode` gave these values for."""
    metadata = _unpack(packed) if packed else None
    return Message.received(
        payload, uuid=decode_text(uuid), metadata=metadata, key=decode_text(key) or None
    )


def time_of(entry_id: bytes) -> float:
    """When an entry was added, in epoch seconds."""
    return int(entry_id.partition(b"-")[0]) / 1000


def position_of(entry_id: bytes) -> tuple[int, int]:
    """An id in a form that sorts."""
    milliseconds, _, sequence = entry_id.partition(b"-")
    return int(milliseconds), int(sequence or 0)


def id_before(entry_id: bytes) -> bytes:
    """The greatest possible id below this one."""
    milliseconds, sequence = position_of(entry_id)
    return b"%d-%d" % ((milliseconds, sequence - 1) if sequence else (milliseconds - 1, 2**64 - 1))


def last_id_before(time: float) -> bytes:
    """The greatest possible id of an entry added before a time, which may be infinite."""
    milliseconds = math.ceil(round(min(max(time, 0), 2**53) * 1000, 3))
    return id_before(b"%d-0" % milliseconds) if milliseconds else b"0-0"


def _any_layout(fields: list[bytes]) -> tuple[bytes, dict[str, str] | None, bytes, bytes]:
    values = dict(zip(fields[::2], fields[1::2], strict=True))
    if PAYLOAD not in values:
        return values.get(UUID, b""), None, _as_json(values), values.get(KEY, b"")
    uuid, packed, payload, key = [values.pop(name, b"") for name in (UUID, METADATA, PAYLOAD, KEY)]
    metadata = _unpack(packed) if packed else {}
    return uuid, _as_text(values) | metadata if values else metadata, payload, key


def _unpack(packed: bytes) -> dict[str, str]:
    try:
        return _decode_metadata(packed)
    except (ValueError, msgspec.DecodeError):
        return _unpack_any(packed)


def _unpack_any(packed: bytes) -> dict[str, str]:
    try:
        metadata = msgpack.unpackb(packed, unicode_errors=TEXT_ERRORS)
    except (ValueError, TypeError, msgpack.UnpackException):
        metadata = packed
    if metadata is None:
        return {}
    if isinstance(metadata, dict) and all(
        isinstance(value, str | bytes | int | float) for value in metadata.values()
    ):
        return {_loose_text(name): _loose_text(value) for name, value in metadata.items()}
    return {UNREADABLE_METADATA: decode_text(packed)}


def _as_json(values: dict[bytes, bytes]) -> bytes:
    """A byte that is not UTF-8 becomes its surrogate's escape, which msgspec does not write."""
    by_byte = {name.decode("latin-1"): value.decode("latin-1") for name, value in values.items()}
    text = decode_text(msgspec.json.encode(by_byte).decode().encode("latin-1"))
    return re.sub("[\udc80-\udcff]", lambda found: f"\\u{ord(found[0]):x}", text).encode()


def _as_text(values: dict[bytes, bytes]) -> dict[str, str]:
    return {decode_text(name): decode_text(value) for name, value in values.items()}


def _loose_text(value: object) -> str:
    return decode_text(value) if isinstance(value, bytes) else str(value)
