"""Noticing that a partition's offsets have come to stand for other records.

A topic that is made again has a new id. A log is truncated only when its leader changes or its
broker restarts, and after that the newest record which was read is missing or is another one.
"""

import zlib

from aiokafka.errors import OffsetOutOfRangeError

from headrace import Message
from headrace.backend import encode_text
from headrace.pubsub.kafka._cluster import Cluster, Layout
from headrace.pubsub.kafka._errors import ClientError
from headrace.pubsub.kafka._notes import Origin
from headrace.pubsub.kafka._salvage import salvage
from headrace.pubsub.kafka._wire import Page


def advanced(origin: Origin, layout: Layout, number: int, pages: list[Page]) -> Origin:
    """The origin, after more has been read of the same log."""
    offset, checksum = origin.offset, origin.checksum
    newest = next((page.messages[-1] for page in reversed(pages) if page.messages), None)
    if newest is not None and newest.receipt.offset > offset:
        offset, checksum = newest.receipt.offset, _checksum_of(newest)
    return Origin(layout.topic_id, layout.epochs.get(number, -1), offset, checksum)


def is_in_doubt(origin: Origin, layout: Layout, number: int) -> bool:
    """Whether the log may have been replaced or truncated."""
    has_new_leader = origin.offset >= 0 and origin.epoch != layout.epochs.get(number)
    return has_new_leader or origin.predates(layout.topic_id)


async def confirmed(
    cluster: Cluster, topic: str, number: int, origin: Origin, layout: Layout
) -> Origin | None:
    """The origin as it now stands, or None if the log is no longer the same."""
    if origin.predates(layout.topic_id):
        return None
    if origin.offset >= (await cluster.starts(topic, [number]))[number]:
        try:
            [page, *_] = await salvage(cluster, topic, number, origin.offset, room=1)
        except ClientError as error:
            if isinstance(error.error, OffsetOutOfRangeError):
                return None
            raise
        if page.end <= origin.offset:
            return origin  # A new leader has yet to show that record, so the doubt remains.
        for message in page.messages[:1]:  # Compaction may have removed it.
            if message.receipt.offset == origin.offset and _checksum_of(message) != origin.checksum:
                return None
    return advanced(origin, layout, number, [])


def _checksum_of(message: Message) -> int:
    return zlib.crc32(encode_text(f"{message.uuid} {message.published_at}"))
