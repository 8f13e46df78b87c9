"""The record batches in a fetch's response, less what a reader must not see."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aiokafka import codec
from aiokafka.record.default_records import DefaultRecord
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.record.util import decode_varint

from headrace import Message
from headrace.pubsub.kafka._wire import decode

_FRAME = struct.Struct(">qi4xb")  # offset, length and format version: alike in every version
_FRAME_SIZE = 12  # what the length leaves out
_HEADER = struct.Struct(">q13xhiqqq6xi")
_CURRENT_FORMAT = 2
_CODEC, _LOG_APPEND_TIME, _TRANSACTIONAL, _CONTROL = 0x07, 0x08, 0x10, 0x20
_DECOMPRESS = [bytes, codec.gzip_decode, codec.snappy_decode, codec.lz4_decode, codec.zstd_decode]


class Batch(NamedTuple):
    """A batch that is yet to be decoded.

    Attributes:
        end: The offset after it.
        data: Empty for a transaction's marker and for an aborted batch.
    """

    end: int
    data: bytes


def split(data: bytes, aborted: Iterable[tuple[int, int]]) -> Iterator[Batch]:
    """The whole batches in `data`. `aborted` has each aborted transaction's producer and start."""
    upcoming = sorted(aborted, key=lambda transaction: -transaction[1])
    aborting: set[int] = set()
    start = 0
    while start + _FRAME.size <= len(data):
        offset, length, version = _FRAME.unpack_from(data, start)
        if (stop := start + _FRAME_SIZE + length) > len(data):
            return  # The broker cuts off at a number of bytes.
        batch, start = data[start:stop], stop
        if version < _CURRENT_FORMAT:
            yield Batch(offset + 1, batch)
            continue
        _, flags, last_delta, _, _, producer, _ = _HEADER.unpack_from(batch)
        while upcoming and upcoming[-1][1] <= offset + last_delta:
            aborting.add(upcoming.pop()[0])
        hidden = flags & _CONTROL or (flags & _TRANSACTIONAL and producer in aborting)
        if flags & _CONTROL:
            aborting.discard(producer)
        yield Batch(offset + last_delta + 1, b"" if hidden else batch)


def messages_in(batch: Batch, topic: str, partition: int) -> list[Message]:
    """The batch's messages. Raises an error if it is corrupt."""
    if not batch.data:
        return []
    parsed = MemoryRecords(batch.data).next_batch()
    if not parsed.validate_crc():
        raise ValueError("its checksum is wrong")
    try:
        return decode(topic, partition, parsed)
    except UnicodeDecodeError:
        return decode(topic, partition, _records_with_binary_header_names(batch.data))


def _records_with_binary_header_names(data: bytes) -> Iterator[Any]:
    """Go can write such names, and aiokafka's parser gives up on the whole batch."""
    base, flags, _, first_time, last_time, _, count = _HEADER.unpack_from(data)
    body = bytearray(_DECOMPRESS[flags & _CODEC](data[_HEADER.size :]))
    at = 0

    def number() -> int:
        nonlocal at
        value, at = decode_varint(body, at)
        return int(value)

    def blob() -> bytes | None:
        nonlocal at
        if (size := number()) < 0:
            return None
        at += size
        return bytes(body[at - size : at])

    for _ in range(count):
        _length, _attributes, time_delta, offset_delta = number(), number(), number(), number()
        key, value = blob(), blob()
        headers = [
            ((blob() or b"").decode("utf-8", "surrogateescape"), blob()) for _ in range(number())
        ]
        timestamp = last_time if flags & _LOG_APPEND_TIME else first_time + time_delta
        yield DefaultRecord(base + offset_delta, timestamp, 0, key, value, headers)
