"""Names and messages as they are stored. All text is bytes there, so it may hold any character."""

import json
import time
from collections.abc import Sequence

import msgspec

from headrace import ArgumentError, Message, PublishError
from headrace.backend import check_outgoing
from headrace.lowlevel import check_name
from headrace.pubsub._delays import is_delayed, with_delay_keys
from headrace.pubsub.sql._driver import Row

COLUMNS = "size, uuid, key, metadata, payload"
WIDTH = 5

_LONGEST_NAME = 1000  # bytes; Postgres cannot index much more
_LARGEST_MESSAGE = 64 * 1024 * 1024

_metadata_decoder = msgspec.json.Decoder(dict[str, str])


def raw(text: str) -> bytes:
    """Text as it is stored."""
    return text.encode("utf-8", "surrogatepass")


def text_of(stored: bytes) -> str:
    """The inverse of `raw`."""
    return stored.decode("utf-8", "surrogatepass")


def stored_name(argument: str, name: str) -> bytes:
    """The name of a topic or a group, checked."""
    if len(stored := raw(check_name(argument, name))) > _LONGEST_NAME:
        raise ArgumentError(f"{argument} has {len(stored):,} bytes, and may have {_LONGEST_NAME:,}")
    return stored


def rows_of(messages: Sequence[Message]) -> list[Row]:
    """The values of `COLUMNS` for each message. If one can never be stored, all are refused.

    For a delayed message two more follow: a wait in seconds, and whether that is from 1970.
    """
    any_delayed = check_outgoing(messages, can_delay=True)
    rows: list[Row] = []
    for message in messages:
        wait: Row = ()
        if any_delayed and is_delayed(message):
            at, message = message.deliver_at, with_delay_keys(message, time.time())
            wait = (max(at.timestamp(), 1.0), True) if at else (message.delay, False)
        uuid, key = raw(message.uuid), raw(message.key or "")
        metadata = _encoded(message.metadata) if message.metadata else b""
        size = len(uuid) + len(key) + len(metadata) + len(message.payload)
        if size > _LARGEST_MESSAGE:
            reason = f"a message has {size:,} bytes, and may have {_LARGEST_MESSAGE:,}"
            raise PublishError(reason, unsent=messages, permanent=True)
        rows.append((size, uuid, key, metadata, message.payload, *wait))
    return rows


def messages_of(rows: Sequence[Row], deliveries: int | None) -> list[Message]:
    """Messages from their position, time, uuid, key, metadata and payload."""
    return [
        Message.received(
            payload,
            uuid=text_of(uuid),
            metadata=_decoded(metadata) if metadata else None,
            key=text_of(key) if key else None,
            receipt=position,
            published_at=published_at,
            deliveries=deliveries,
        )
        for position, published_at, uuid, key, metadata, payload in rows
    ]


def _encoded(metadata: dict[str, str]) -> bytes:
    try:
        return msgspec.json.encode(metadata)
    except (UnicodeEncodeError, TypeError):  # a lone surrogate, or a subclass of str
        return raw(json.dumps(metadata, ensure_ascii=False))


def _decoded(stored: bytes) -> dict[str, str]:
    try:
        return _metadata_decoder.decode(stored)
    except ValueError:
        return dict(json.loads(text_of(stored)))
