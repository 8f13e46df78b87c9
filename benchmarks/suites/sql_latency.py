"""Postgres: one message at a time, from the call that stores and commits it to the handler"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import psycopg

from benchmarks.redis_contenders import GROUP, INPUT, PAYLOAD
from benchmarks.rounds import Comparison, paired
from benchmarks.stopwatch import Latency, Stopwatch
from benchmarks.trial import reported
from tests.support.postgres_server import PostgresServer, new_database

PACKAGES = ["headrace", "psycopg", "postgres"]

_PROBES = 200
_PAUSE = 0.008  # in which the consumer acks and goes back to waiting
_POLL_INTERVAL = 0.05


async def headrace(url: str, *, outbox: bool = False) -> Latency:
    from headrace import Message, Router
    from headrace.pubsub import from_url

    async def publish_in() -> None:
        async with connection.transaction():
            await publisher.publish_in(connection, INPUT, Message(PAYLOAD))

    # At random moments, or each probe would meet the poll at the same point of its cycle.
    pause = (lambda: random.uniform(0, _POLL_INTERVAL)) if outbox else (lambda: _PAUSE)
    router, stopwatch = Router("bench", from_url(url)), Stopwatch(_PROBES // (1 + outbox), pause)
    router.add_handler("work", stopwatch.handle, topic=INPUT, group=GROUP)
    # The publisher is a backend of its own, so that the news has to come through Postgres.
    async with router, from_url(url) as publisher, await _connect(url) as connection:
        publish = publish_in if outbox else lambda: publisher.publish(INPUT, Message(PAYLOAD))
        return await stopwatch.time(publish)


async def bare_listen(url: str) -> Latency:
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


def run(rounds: int) -> Iterator[Comparison]:
    def trial(contender: Callable[[str], Awaitable[Latency]]) -> Latency:
        with new_database(server.url) as url:
            return reported(partial(contender, url))

    contenders = {
        "publish": headrace,
        "bare LISTEN": bare_listen,
        "publish_in": partial(headrace, outbox=True),
    }
    with PostgresServer() as server:
        latencies = paired(rounds, {name: partial(trial, c) for name, c in contenders.items()})
    medians = {name: [each.median for each in series] for name, series in latencies.items()}
    for name, target in (("publish", 3), ("publish_in", None)):
        title, bare = f"Postgres, {name} to handler, median", medians["bare LISTEN"]
        yield Comparison(title, "µs", medians[name], "bare LISTEN", bare, at_most=target)


def _connect(url: str) -> Awaitable[psycopg.AsyncConnection]:
    return psycopg.AsyncConnection.connect(url, autocommit=True)
