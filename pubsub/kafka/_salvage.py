"""Reading the batches that aiokafka gives up on.

Go can write a header name that is not UTF-8. aiokafka's consumer then raises an error at that
record, for ever. So such a stretch of a partition is fetched and parsed here, slowly.
"""

import struct
from collections.abc import Iterator
from typing import Any

from aiokafka import codec
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.default_records import DefaultRecord
from aiokafka.record.util import calc_crc32c, decode_varint

from headrace import BrokerError
from headrace.lowlevel import describe
from headrace.pubsub.kafka._cluster import Cluster
from headrace.pubsub.kafka._errors import require
from headrace.pubsub.kafka._wire import Page, decode

_HEADER = struct.Struct(">qi4xbIhiqqq6xi")
_UNCOUNTED, _UNCHECKED = 12, 21  # the first bytes, which the length and the checksum leave out
_CODEC, _LOG_APPEND_TIME, _TRANSACTIONAL, _CONTROL = 0x07, 0x08, 0x10, 0x20
_DECOMPRESS = [bytes, codec.gzip_decode, codec.snappy_decode, codec.lz4_decode, codec.zstd_decode]
_PAGE_BYTES = 1024 * 1024


async def salvage(cluster: Cluster, topic: str, number: int, offset: int) -> list[Page]:
    """The partition's next messages from `offset` on. Raises `BrokerError` if they are corrupt."""
    wanted = [(topic, [(number, offset, _PAGE_BYTES)])]
    request = FetchRequest(0, 1, _PAGE_BYTES, int(cluster.options.read_committed), wanted)
    response = await cluster.brokers.ask((await cluster.leaders(topic))[number], request)
    [(_, [(_, code, _, _, _, aborted, *_, data)])] = response.topics
    require(code, action := f"read partition {number} of {topic!r} at offset {offset}")
    pages, room = [Page([], offset, 0)], _PAGE_BYTES
    try:
        for end, records in _batches(data, aborted or []):
            pages.append(decode(topic, number, [r for r in records if r.offset >= offset], end))
            if (room := room - pages[-1].size) <= 0:
                break
    except Exception as error:
        if len(pages) == 1:  # To skip it would lose it.
            raise BrokerError(f"could not {action}: {describe(error)}") from None
    return pages[1:] or pages


def _batches(data: bytes, aborted: list[tuple[int, int]]) -> Iterator[tuple[int, list[Any]]]:
    """Each whole batch's end, and its records unless it is a marker or was aborted."""
    while len(data) >= _HEADER.size:
        header = _HEADER.unpack_from(data)
        base, length, version, checksum, flags, last, first_time, last_time, producer, count = (
            header
        )
        batch, data = data[: _UNCOUNTED + length], data[_UNCOUNTED + length :]
        if len(batch) < _UNCOUNTED + length:
            return  # The broker cuts off at a number of bytes.
        if version != 2 or calc_crc32c(batch[_UNCHECKED:]) != checksum:
            raise ValueError("the batch is corrupt")
        begun = [(who, start) for who, start in aborted if who == producer and start <= base]
        if flags & _CONTROL:
            aborted = [each for each in aborted if each not in begun]
        records = []
        if not (flags & _CONTROL or (flags & _TRANSACTIONAL and begun)):
            body = bytearray(_DECOMPRESS[flags & _CODEC](batch[_HEADER.size :]))
            for delta, delay, *fields in _records(body, count):
                time = last_time if flags & _LOG_APPEND_TIME else first_time + delay
                records.append(DefaultRecord(base + delta, time, 0, *fields))
        yield base + last + 1, records


def _records(body: bytearray, count: int) -> Iterator[tuple[Any, ...]]:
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
        _length, _attributes, delay, delta = number(), number(), number(), number()
        key, value = blob(), blob()
        headers = [
            ((blob() or b"").decode("utf-8", "surrogateescape"), blob()) for _ in range(number())
        ]
        yield delta, delay, key, value, headers
