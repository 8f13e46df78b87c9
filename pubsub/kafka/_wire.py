"""Records, as Go's watermill-kafka writes them: the uuid and the metadata are headers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from headrace import Message
from headrace.backend import TEXT_ERRORS, derived_uuid, encode_text

UUID = "_watermill_message_uuid"

TOMBSTONE = "_headrace_tombstone"
"""A metadata name. It marks a record whose value is null, as opposed to empty."""

_OVERHEAD = 400  # the bytes of an empty message

Headers = tuple[tuple[str, bytes], ...]  # The garbage collector soon ignores tuples.


class Position(msgspec.Struct, frozen=True, gc=False):
    """A fetched message's receipt."""

    partition: int
    offset: int


class Page(NamedTuple):
    """Messages that follow each other in a partition.

    Attributes:
        end: The offset to read next. It may lie further on than the last message.
        size: About how many bytes of memory they take.
    """

    messages: list[Message]
    end: int
    size: int


def size_of(message: Message) -> int:
    """About how many bytes of memory a decoded message takes."""
    size = _OVERHEAD + len(message.payload) + len(message.uuid) + len(message.key or "")
    if metadata := message.metadata:
        size += sum(map(len, metadata)) + sum(map(len, metadata.values()))
    return size


def encode(message: Message) -> tuple[bytes | None, bytes | None, Headers]:
    """The key, value and headers. Raises `ValueError`, saying what Kafka cannot store."""
    value: bytes | None = message.payload
    headers = [(UUID, encode_text(message.uuid))]
    for name, text in message.metadata.items():
        if name == UUID:
            raise ValueError(f"has metadata under the reserved name {UUID}")
        if not name.isascii() and any("\ud800" <= letter <= "\udfff" for letter in name):
            raise ValueError("has a surrogate in a metadata name, which Kafka needs as UTF-8")
        if name != TOMBSTONE:
            headers.append((name, encode_text(text)))
        elif not value:
            value = None
    key = encode_text(message.key) if message.key else None
    return key, value, tuple(headers)


def decode(topic: str, partition: int, records: Iterable[Any], end: int) -> Page:
    """The messages in the records, whoever wrote them. No record's contents make it fail."""
    messages, size = [], 0
    received = Message.received
    for record in records:
        offset, key, value, timestamp = record.offset, record.key, record.value, record.timestamp
        uuid, metadata = None, {}
        for name, raw in record.headers:
            text = raw.decode("utf-8", TEXT_ERRORS) if raw else ""
            if name == UUID:
                uuid = text
            else:
                metadata[name] = text
                size += len(name)
            size += len(text)
        if value is None:
            value, metadata[TOMBSTONE] = b"", "true"
        message = received(
            value,
            # With the time, since the offsets of a topic that is made again start over.
            uuid=uuid or derived_uuid(f"{topic}\0{partition}\0{offset}\0{timestamp}"),
            metadata=metadata,
            key=key.decode("utf-8", TEXT_ERRORS) if key else None,
            receipt=Position(partition, offset),
            published_at=timestamp / 1000 if timestamp and timestamp > 0 else None,
        )
        messages.append(message)
        size += len(value) + len(key or b"")
    return Page(messages, end, size + _OVERHEAD * len(messages))
