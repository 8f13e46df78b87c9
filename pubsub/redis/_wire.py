"""Stream entries, as Go's watermill-redisstream writes them, with one more field for the key."""

import json

import msgpack
import msgspec

from headrace import Message
from headrace.backend import derived_uuid

UUID = b"_watermill_message_uuid"
METADATA = b"metadata"
PAYLOAD = b"payload"
KEY = b"key"

UNREADABLE_METADATA = "_headrace_unreadable_metadata"

Entry = tuple[bytes, bytes, bytes, bytes]
"""The uuid, metadata, payload and key. An empty key is not stored."""

_packer = msgpack.Packer(unicode_errors="surrogateescape")
_decode_metadata = msgspec.msgpack.Decoder(dict[str, str]).decode


def encode(message: Message) -> Entry:
    """The values to store. Raises `UnicodeEncodeError` for half a surrogate pair."""
    return (
        message.uuid.encode("utf-8", "surrogateescape"),
        _packer.pack(message.metadata) if message.metadata else b"",
        message.payload,
        message.key.encode("utf-8", "surrogateescape") if message.key else b"",
    )


def decode(topic: str, entry_id: bytes, fields: list[bytes], deliveries: int | None) -> Message:
    """The message in an entry, whoever wrote it. It never fails, and drops no field."""
    # Our own layouts are matched first, since building a dict would double the cost of this.
    match fields:
        case [b"_watermill_message_uuid", uuid, b"metadata", packed, b"payload", payload]:
            key, metadata = b"", _unpack(packed) if packed else None
        case [
            b"_watermill_message_uuid",
            uuid,
            b"metadata",
            packed,
            b"payload",
            payload,
            b"key",
            key,
        ]:
            metadata = _unpack(packed) if packed else None
        case _:
            uuid, metadata, payload, key = _any_layout(fields)
    return Message.received(
        payload,
        uuid=uuid.decode("utf-8", "surrogateescape")
        or derived_uuid(f"{topic}\0{entry_id.decode()}"),
        metadata=metadata,
        key=key.decode("utf-8", "surrogateescape") if key else None,
        receipt=entry_id,
        published_at=time_of(entry_id),
        deliveries=deliveries,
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


def _any_layout(fields: list[bytes]) -> tuple[bytes, dict[str, str] | None, bytes, bytes]:
    values = dict(zip(fields[::2], fields[1::2], strict=True))
    if PAYLOAD not in values:
        payload = json.dumps(_as_text(values)).encode()
        return values.get(UUID, b""), None, payload, values.get(KEY, b"")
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
        metadata = msgpack.unpackb(packed, unicode_errors="surrogateescape")
    except (ValueError, TypeError, msgpack.UnpackException):
        metadata = packed
    if metadata is None:
        return {}
    if isinstance(metadata, dict) and all(
        isinstance(value, str | bytes | int | float) for value in metadata.values()
    ):
        return {_loose_text(name): _loose_text(value) for name, value in metadata.items()}
    return {UNREADABLE_METADATA: _text(packed)}


def _as_text(values: dict[bytes, bytes]) -> dict[str, str]:
    return {_text(name): _text(value) for name, value in values.items()}


def _loose_text(value: object) -> str:
    return _text(value) if isinstance(value, bytes) else str(value)


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")
