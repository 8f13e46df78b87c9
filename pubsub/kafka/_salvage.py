"""Reading the batches that aiokafka gives up on.

Go can write a header name that is not UTF-8. aiokafka's consumer then raises an error at that
record, for ever. So such a stretch of a partition is fetched and parsed here, slowly.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace import BrokerError
from headrace.backend import decode_text
from headrace.lowlevel import describe
from headrace.pubsub.kafka._cluster import Cluster
from headrace.pubsub.kafka._errors import require
from headrace.pubsub.kafka._internals import DECOMPRESS, FetchRequest, calc_crc32c
from headrace.pubsub.kafka._wire import Page, decode

_HEADER = struct.Struct(">qi4xbIhiqqq6xi")
_UNCOUNTED, _UNCHECKED = 12, 21  # the first bytes, which the length and the checksum leave out
_CODEC, _LOG_APPEND_TIME, _TRANSACTIONAL, _CONTROL = 0x07, 0x08, 0x10, 0x20


class _Record(NamedTuple):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]


async def salvage(
    cluster: Cluster, topic: str, number: int, offset: int, room: int = 1024 * 1024
) -> list[Page]:
    """The partition's next messages from `offset` on. Raises `BrokerError` if they are corrupt."""
    wanted = [(topic, [(number, offset, room)])]
    request = FetchRequest(0, 1, room, int(cluster.options.read_committed), wanted)
    response = await cluster.brokers.ask((await cluster.layout(topic)).leaders[number], request)
    [(_, [(_, code, _, _, _, aborted, *_, data)])] = response.topics
    require(code, action := f"read partition {number} of {topic!r} at offset {offset}")
    pages = [Page([], offset, 0)]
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
            body = bytes(DECOMPRESS[flags & _CODEC](batch[_HEADER.size :]))
            for delta, delay, *fields in _records(body, count):
                time = last_time if flags & _LOG_APPEND_TIME else first_time + delay
                records.append(_Record(base + delta, time, *fields))
        yield base + last + 1, records


def _records(body: bytes, count: int) -> Iterator[tuple[Any, ...]]:
    at = 0

    def number() -> int:
        nonlocal at
        value = shift = 0
        while True:
            value |= (body[at] & 0x7F) << shift
            at, shift = at + 1, shift + 7
            if body[at - 1] < 0x80:
                return (value >> 1) ^ -(value & 1)

    def blob() -> bytes | None:
        nonlocal at
        if (size := number()) < 0:
            return None
        at += size
        return body[at - size : at]

    for _ in range(count):
        _length, _attributes, delay, delta = number(), number(), number(), number()
        key, value = blob(), blob()
        headers = [(decode_text(blob() or b""), blob()) for _ in range(number())]
        yield delta, delay, key, value, headers
