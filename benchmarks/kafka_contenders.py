"""The same at-least-once worker, written four ways. With `slow` each message takes 10 ms.

Each imports its own library, so that no process carries the weight of another's.
"""

import asyncio
import os
import sys
from collections import Counter
from collections.abc import Awaitable, Callable

KEY_BYTES, TURN_BYTES = 8, 8
"""A payload begins with its key, and then with how many of that key came before it."""


def _handler(*, slow: bool) -> Callable[[bytes], Awaitable[None]]:
    finished: Counter[bytes] = Counter()

    async def trivial(payload: bytes) -> None:
        pass

    async def slow_and_in_order(payload: bytes) -> None:
        key, turn = payload[:KEY_BYTES], int(payload[KEY_BYTES : KEY_BYTES + TURN_BYTES])
        if turn != finished[key]:
            print(f"message {turn} of {key!r} began out of order", file=sys.stderr, flush=True)
            os._exit(1)  # An exception would only be retried.
        await asyncio.sleep(0.01)
        finished[key] += 1

    return slow_and_in_order if slow else trivial


async def headrace(servers: str, topic: str, group: str, *, slow: bool = False) -> None:
    from headrace import Router
    from headrace.pubsub.kafka import KafkaPubSub

    router = Router("bench", KafkaPubSub(servers))
    work = _handler(slow=slow)
    router.add_handler("work", work, topic=topic, group=group, concurrency=100 if slow else 1)
    await router.run()


async def faststream(servers: str, topic: str, group: str, *, slow: bool = False) -> None:
    """Type casting, decoding and logging are off.

    `max_workers` stays 1: with `NACK_ON_ERROR` each worker is a member of the group, and only one
    of them could have the partition.
    """
    from faststream import AckPolicy
    from faststream.kafka import KafkaBroker
    from faststream.message import StreamMessage

    async def decode(message: StreamMessage) -> bytes:
        return message.body

    broker = KafkaBroker(servers, logger=None, apply_types=False)
    subscribe = broker.subscriber(
        topic,
        group_id=group,
        auto_offset_reset="earliest",
        ack_policy=AckPolicy.NACK_ON_ERROR,
        decoder=decode,
    )
    subscribe(_handler(slow=slow))
    await broker.start()
    await asyncio.Event().wait()


async def plain_loop(servers: str, topic: str, group: str) -> None:
    """No framework and no handler: take all that was fetched, and commit once."""
    from aiokafka import AIOKafkaConsumer

    async with AIOKafkaConsumer(
        topic,
        bootstrap_servers=servers,
        group_id=group,
        auto_offset_reset="earliest",
        enable_auto_commit=False,
    ) as consumer:
        while True:
            if await consumer.getmany(timeout_ms=1000):
                await consumer.commit()


async def confluent_loop(servers: str, topic: str, group: str) -> None:
    """The same on librdkafka, which fetches and parses in C: the limit for a Python program."""
    from confluent_kafka import Consumer

    consumer = Consumer(
        {
            "bootstrap.servers": servers,
            "group.id": group,
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
            # By default it stops fetching for a whole second each time that its queue is full.
            "fetch.queue.backoff.ms": 10,
        }
    )
    consumer.subscribe([topic])
    while True:
        if consumer.consume(5000, timeout=0.02):
            consumer.commit(asynchronous=False)
