"""The same at-least-once worker, written three ways.

Each imports its own library, so that no process carries the weight of another's.
"""

import asyncio

from benchmarks.contender import starting_line
from benchmarks.redis_contenders import ignore


async def _await_once(payload: bytes) -> None:
    await asyncio.sleep(0)


async def headrace(servers: str, topic: str, group: str, *, awaits: bool = False) -> None:
    from headrace import Router
    from headrace.pubsub.kafka import KafkaPubSub

    router = Router("bench", KafkaPubSub(servers))
    work, concurrency = (_await_once, 100) if awaits else (ignore, 1)
    router.add_handler("work", work, topic=topic, group=group, concurrency=concurrency)
    starting_line()
    await router.run()


async def faststream(servers: str, topic: str, group: str) -> None:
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
    subscribe(ignore)
    starting_line()
    await broker.start()
    await asyncio.Event().wait()


async def plain_loop(servers: str, topic: str, group: str) -> None:
    """No framework and no handler: take all that was fetched, and commit once."""
    from aiokafka import AIOKafkaConsumer

    starting_line()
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
