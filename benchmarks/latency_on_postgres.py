"""Postgres: one message at a time, from the call that stores and commits it to the handler."""

import asyncio
import random
from collections.abc import Awaitable

import psycopg

from benchmarks.redis_contenders import GROUP, INPUT, PAYLOAD
from benchmarks.stopwatch import Stopwatch

_PROBES = 80
_PAUSE = 0.008  # in which the consumer acks and goes back to waiting
_LONGEST_PAUSE = 0.05


async def headrace(url: str, *, outbox: bool = False) -> float:
    from headrace import Message, Router
    from headrace.pubsub import from_url

    async def publish_in() -> None:
        async with connection.transaction():
            await publisher.publish_in(connection, INPUT, Message(PAYLOAD))

    # At random moments, or each probe would meet any poll at the same point of its cycle.
    pause = (lambda: random.uniform(0, _LONGEST_PAUSE)) if outbox else (lambda: _PAUSE)
    router, stopwatch = Router("bench", from_url(url)), Stopwatch(_PROBES // (1 + outbox), pause)
    router.add_handler("work", stopwatch.handle, topic=INPUT, group=GROUP)
    # The publisher is a backend of its own, so that the news has to come through Postgres.
    async with router, from_url(url) as publisher, await _connect(url) as connection:
        publish = publish_in if outbox else lambda: publisher.publish(INPUT, Message(PAYLOAD))
        return await stopwatch.time(publish)


async def bare_listen(url: str) -> float:
    """One statement stores a row and notifies. The listener reads nothing, and acks nothing."""
    stopwatch = Stopwatch(_PROBES, lambda: _PAUSE)
    store = "WITH stored AS (INSERT INTO queue VALUES (%s)) SELECT pg_notify('news', '')"

    async def listen() -> None:
        async for _ in listener.notifies():
            await stopwatch.handle(PAYLOAD)

    async with await _connect(url) as publisher, await _connect(url) as listener:
        await publisher.execute("CREATE TABLE queue (payload bytea)")
        await listener.execute("LISTEN news")
        listening = asyncio.create_task(listen())
        latency = await stopwatch.time(lambda: publisher.execute(store, [PAYLOAD]))
        listening.cancel()
        return latency


def _connect(url: str) -> Awaitable[psycopg.AsyncConnection]:
    return psycopg.AsyncConnection.connect(url, autocommit=True)
