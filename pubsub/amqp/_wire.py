"""Messages as Go's watermill-amqp writes them, and how a batch of them is published."""

import asyncio
import re
from functools import partial
from typing import Any

import msgspec
from aiormq import Channel, DeliveryError, PublishError, spec
from aiormq.abc import DeliveredMessage

from headrace import BrokerError, Message
from headrace.backend import decode_text
from headrace.pubsub import _headers
from headrace.pubsub._headers import Outgoing
from headrace.pubsub.amqp._connection import Connection
from headrace.pubsub.amqp._queues import UNREAD, declare_exchange, declare_queue

MAX_HEADERS = 120_000  # They must fit in one frame of 128 KiB, with those that RabbitMQ adds.

_LONGEST_HEADER_NAME = 128
_BROKERS_OWN = re.compile(r"B?CC$|x-(delivery-count|acquired-count|(first-|last-)?death)")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


class Receipt(msgspec.Struct, frozen=True, gc=False):
    """A delivery's number on its channel, and RabbitMQ's count of the message's deliveries."""

    tag: int
    count: int


def fits(name: str, value: str) -> bool:
    """Whether a header would arrive as it is, and not be taken for one of RabbitMQ's."""
    is_unfit = _BROKERS_OWN.match(name) or _NOT_UTF8.search(name + value)
    return not is_unfit and len(name.encode()) <= _LONGEST_HEADER_NAME


def decode(delivery: DeliveredMessage) -> Message:
    """The message, whoever wrote it. A header that is not text becomes text."""
    properties = delivery.header.properties
    table: dict[str, Any] = properties.headers or {}
    earlier = table.get("x-acquired-count") or table.get("x-delivery-count")
    count = 1 + (earlier if isinstance(earlier, int) else 1) if delivery.redelivered else 1
    headers = {
        name: value if type(value) is str else _as_text(value)
        for name, value in table.items()
        if not _BROKERS_OWN.match(name)
    }
    receipt = Receipt(delivery.delivery_tag or 0, count)
    message = _headers.decode(delivery.body, headers, receipt, lambda: properties.message_id)
    message.deliveries = count
    return message


async def send(exchange: str, batch: list[Outgoing], connection: Connection) -> None:
    """Return once each message is in the queues of the topic's readers, or in its unread queue."""
    if exchange not in connection.exchanges:
        await declare_exchange(connection, exchange)
    connection.exchanges.discard(exchange)  # If this fails, it may have been deleted.
    # Until the topic is known to have a reader, one message goes ahead. If it comes back, the rest
    # follow it to the unread queue, so a group that starts meanwhile gets them all in order.
    ahead = len(batch) if exchange in connection.routed else 1
    if returned := await _publish(connection, exchange, "", batch[:ahead]):
        returned += batch[ahead:]
    else:
        returned = await _publish(connection, exchange, "", batch[ahead:])
    if returned:
        connection.routed.discard(exchange)
        await declare_queue(connection, unread := exchange + UNREAD)
        if await _publish(connection, "", unread, returned):
            raise BrokerError(f"no group reads it, and the queue {unread!r} has been deleted")
    else:
        connection.routed.add(exchange)
    connection.exchanges.add(exchange)


async def _publish(
    connection: Connection, exchange: str, queue: str, batch: list[Outgoing]
) -> list[Outgoing]:
    """Returns the messages that no queue took."""

    async def confirm(channel: Channel) -> list[object]:
        publish = partial(channel.basic_publish, exchange=exchange, routing_key=queue, wait=False)
        persistent = partial(spec.Basic.Properties, delivery_mode=2)
        confirms = (
            publish(each.payload, properties=persistent(headers={**each.headers}), mandatory=True)
            for each in batch
        )
        results: list[object] = await asyncio.gather(*confirms, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException) and not isinstance(result, DeliveryError):
                raise result
        return results

    results = await connection.do(confirm)
    if any(type(result) is DeliveryError for result in results):
        raise BrokerError("a queue refused a message: it may be full, or lack a quorum")
    return [each for each, r in zip(batch, results, strict=True) if isinstance(r, PublishError)]


def _as_text(value: object) -> str:
    if isinstance(value, bytes | bytearray):
        return decode_text(bytes(value))
    return msgspec.json.encode(value).decode()
