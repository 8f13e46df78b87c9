"""Names and messages as they are stored. All text is bytes there, so it may hold any character.

Metadata is JSON. If any of a message's text is not UTF-8, it is a MessagePack map of bytes instead,
which also tells such a message from one of version 1.
"""

import time
from collections.abc import Sequence

import msgspec

from headrace import ArgumentError, Message, PublishError
from headrace.backend import check_outgoing, decode_text, encode_text
from headrace.lowlevel import check_name
from headrace.pubsub._delays import is_delayed, with_delay_keys
from headrace.pubsub.sql import _released
from headrace.pubsub.sql._driver import Row

COLUMNS = "size, uuid, key, metadata, payload"
WIDTH = 5

_LONGEST_NAME = 1000  # bytes; Postgres cannot index much more
_LARGEST_MESSAGE = 64 * 1024 * 1024

_from_json = msgspec.json.Decoder(dict[str, str]).decode
_from_msgpack = msgspec.msgpack.Decoder(dict[bytes, bytes]).decode


def stored_name(argument: str, name: str) -> bytes:
    """The name of a topic or a group, checked."""
    if len(stored := encode_text(check_name(argument, name))) > _LONGEST_NAME:
        raise ArgumentError(f"{argument} has {len(stored):,} bytes, and may have {_LONGEST_NAME:,}")
    return stored


def rows_of(messages: Sequence[Message]) -> list[Row]:
    """The values of `COLUMNS` for each message. If one can never be stored, all are refused.

    For a delayed message three more follow: a wait in seconds, whether that is from 1970, and the
    timer.
    """
    any_delayed = check_outgoing(messages, can_delay=True)
    rows: list[Row] = []
    for message in messages:
        wait: Row = ()
        if any_delayed and is_delayed(message):
            at, message = message.deliver_at, with_delay_keys(message, time.time())
            wait = (max(at.timestamp(), 1.0), True) if at else (message.delay, False)
            wait += (message.timer and encode_text(message.timer),)
        uuid, key, metadata = stored_texts(message.uuid, message.key or "", message.metadata)
        size = len(uuid) + len(key) + len(metadata) + len(message.payload)
        if size > _LARGEST_MESSAGE:
            reason = f"a message has {size:,} bytes, and may have {_LARGEST_MESSAGE:,}"
            raise PublishError(reason, unsent=messages, permanent=True)
        rows.append((size, uuid, key, metadata, message.payload, *wait))
    return rows


def messages_of(rows: Sequence[Row], deliveries: int | None) -> list[Message]:
    """Messages from their position, time, uuid, key, metadata and payload."""
    messages, received = [], Message.received
    for position, published_at, stored_uuid, stored_key, stored_metadata, payload in rows:
        uuid, key, metadata = texts_of(stored_uuid, stored_key, stored_metadata)
        message = received(payload, uuid=uuid, metadata=metadata, key=key, receipt=position)
        message.published_at, message.deliveries = published_at, deliveries
        messages.append(message)
    return messages


def stored_texts(uuid: str, key: str, metadata: dict[str, str]) -> tuple[bytes, bytes, bytes]:
    """A message's uuid, key and metadata as they are stored."""
    try:
        return uuid.encode(), key.encode(), msgspec.json.encode(metadata) if metadata else b""
    except UnicodeEncodeError:
        pairs = {encode_text(name): encode_text(value) for name, value in metadata.items()}
        return encode_text(uuid), encode_text(key), msgspec.msgpack.encode(pairs)


def texts_of(
    uuid: bytes, key: bytes, metadata: bytes
) -> tuple[str, str | None, dict[str, str] | None]:
    """The inverse of `stored_texts`, with None for what is empty."""
    try:
        return uuid.decode(), key.decode() or None, _from_json(metadata) if metadata else None
    except (UnicodeDecodeError, msgspec.DecodeError):
        if metadata[:1] in (b"", b"{"):
            text_of, pairs = _released.text_of, _released.metadata_of(metadata)
            return text_of(uuid), text_of(key) or None, pairs
        pairs = {decode_text(n): decode_text(v) for n, v in _from_msgpack(metadata).items()}
        return decode_text(uuid), decode_text(key) or None, pairs
