"""Times each interface that users call, in one process, on one backend and one payload."""

import asyncio
import itertools
import os
import sqlite3
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from functools import partial

import psycopg
from aiokafka import AIOKafkaProducer
from opentelemetry.sdk.trace import TracerProvider
from redis.asyncio import Redis

from benchmarks.contender import now, starting_line
from benchmarks.redis_contenders import entry
from headrace import Depends, Message, Requester, Router, blocking, consume
from headrace.middlewares import Reply
from headrace.plugins import OpenTelemetry
from headrace.pubsub import from_url

SINK, REQUESTS = "sink", "requests"
_SECONDS = 0.1
_CALLERS = 16
_WARM_UP = 3


async def time_all(url: str, size: int, count: int, rounds: int) -> dict[str, list[float]]:
    """Each interface's calls or messages a second, in each round."""
    rates: dict[str, list[float]] = {}
    options = {"create_topics": True} if url.startswith("kafka") else {}
    async with from_url(url, **options) as bus:
        timings = _Timings(url, bus, os.urandom(size), count)
        await timings.fill()
        for _ in range(rounds):
            for name, timing in timings.by_name().items():
                starting_line()
                rates.setdefault(name, []).append(await timing())
    return rates


class _Timings:
    def __init__(self, url: str, bus, payload: bytes, count: int) -> None:
        self._url, self._bus, self._payload, self._count = url, bus, payload, count
        self._backlog = f"backlog-{len(payload)}"

    def by_name(self) -> dict[str, Callable[[], Awaitable[float]]]:
        timings = {
            "`publish`": self._publish,
            "the client's write": self._plain_write,
            "`blocking`": self._blocking,
            "a handler": self._handler,
            "`consume`": self._consume,
            "`Depends`": self._depends,
            "`OpenTelemetry`": lambda: self._handler(plugins=[OpenTelemetry(TracerProvider())]),
            "two publishes": self._two_publishes,
            "requests": self._requests,
        }
        transactions = {"sqlite": self._in_sqlite, "postgresql": self._in_postgres}
        if transaction := transactions.get(self._url.partition(":")[0]):
            timings["`publish_in`"] = partial(transaction, plain=False)
            timings["an `INSERT`"] = partial(transaction, plain=True)
        return timings

    async def fill(self) -> None:
        for first in range(0, self._count, 100):
            size = min(100, self._count - first)
            await self._bus.publish(self._backlog, *(Message(self._payload) for _ in range(size)))

    async def _plain_write(self) -> float:
        async with _plain_writer(self._url, self._payload) as write:
            return await _rate_of(write)

    async def _publish(self) -> float:
        return await _rate_of(lambda: self._bus.publish(SINK, Message(self._payload)))

    async def _blocking(self) -> float:
        async def publish() -> None:
            bus.publish(SINK, Message(self._payload))

        bus = blocking(self._bus)
        return await asyncio.to_thread(asyncio.run, _rate_of(publish))

    async def _in_postgres(self, *, plain: bool) -> float:
        async def transaction() -> None:
            async with connection.transaction():
                if plain:
                    await connection.execute("INSERT INTO plain VALUES (%s)", [self._payload])
                else:
                    await self._bus.publish_in(connection, SINK, Message(self._payload))

        async with await psycopg.AsyncConnection.connect(self._url, autocommit=True) as connection:
            return await _rate_of(transaction)

    async def _in_sqlite(self, *, plain: bool) -> float:
        async def transaction() -> None:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                if plain:
                    connection.execute("INSERT INTO plain VALUES (?)", [self._payload])
                else:
                    bus.publish_in(connection, SINK, Message(self._payload))

        with closing(_sqlite(self._url)) as connection:
            bus = blocking(self._bus)
            return await asyncio.to_thread(asyncio.run, _rate_of(transaction))

    async def _handler(self, *, plugins=()) -> float:
        async def work(payload: bytes) -> None:
            await tally.add()

        return await self._drain(work, tally := _Tally(self._count), plugins)

    async def _depends(self) -> float:
        async def session() -> AsyncIterator[list]:
            yield []

        async def work(payload: bytes, rows: list = Depends(session)) -> None:
            await tally.add()

        return await self._drain(work, tally := _Tally(self._count))

    async def _drain(self, work: Callable, tally: "_Tally", plugins=()) -> float:
        router = Router("bench", self._bus, close_pubsubs=False)
        router.add_plugin(*plugins)
        router.add_handler("work", work, topic=self._backlog, group=_new_name(), concurrency=100)
        async with router:
            return await tally.rate

    async def _consume(self) -> float:
        tally = _Tally(self._count)
        async with consume(
            self._bus, self._backlog, group=_new_name(), start="earliest"
        ) as messages:
            async for message in messages:
                await tally.add()
                message.ack()
                if tally.rate.done():
                    break
        return tally.rate.result()

    async def _two_publishes(self) -> float:
        async def twice() -> None:
            for _ in range(2):
                await self._bus.publish(SINK, Message(self._payload))

        return await _rate_of(twice, _CALLERS)

    async def _requests(self) -> float:
        async def echo(payload: bytes) -> bytes:
            return payload

        router = Router("bench", self._bus, close_pubsubs=False)
        router.add_handler("echo", echo, topic=REQUESTS, concurrency=100, middlewares=[Reply()])
        async with router, Requester(self._bus) as requester:
            return await _rate_of(
                lambda: requester.request(REQUESTS, self._payload, reply=bytes), _CALLERS
            )


class _Tally:
    """Messages a second, from the first call to the last. Each call awaits once."""

    def __init__(self, count: int) -> None:
        self.rate: asyncio.Future[float] = asyncio.Future()
        self._count, self._calls = count, itertools.count(1)

    async def add(self) -> None:
        await asyncio.sleep(0)
        if (calls := next(self._calls)) == 1:
            self._began = now()
        if calls == self._count:
            self.rate.set_result(calls / (now() - self._began))


async def _rate_of(call: Callable[[], Awaitable[object]], callers: int = 1) -> float:
    """Calls a second, after a few that pay for what the last timing left behind."""

    async def caller() -> int:
        calls = 0
        while not calls or now() < began + _SECONDS:
            await call()
            calls += 1
        return calls

    for _ in range(_WARM_UP):
        await asyncio.gather(*(call() for _ in range(callers)))
    began = now()
    return sum(await asyncio.gather(*(caller() for _ in range(callers)))) / (now() - began)


@asynccontextmanager
async def _plain_writer(url: str, payload: bytes) -> AsyncIterator[Callable[[], Awaitable]]:
    """The client library's own way to store one payload, as durably as headrace does."""
    if url.startswith("redis"):
        async with Redis.from_url(url) as client:
            yield lambda: client.xadd("plain", entry(_new_name(), payload))
    elif url.startswith("kafka"):
        servers = url.removeprefix("kafka://")
        async with AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True) as producer:
            yield lambda: producer.send_and_wait(SINK, payload)
    elif url.startswith("postgres"):
        async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
            await connection.execute("CREATE TABLE IF NOT EXISTS plain (payload bytea)")
            yield lambda: connection.execute("INSERT INTO plain VALUES (%s)", [payload])
    else:
        with closing(_sqlite(url)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS plain (payload blob)")
            yield lambda: asyncio.to_thread(
                database.execute, "INSERT INTO plain VALUES (?)", [payload]
            )


def _sqlite(url: str) -> sqlite3.Connection:
    return sqlite3.connect(
        url.removeprefix("sqlite:///"), isolation_level=None, check_same_thread=False
    )


def _new_name() -> str:
    return str(uuid.uuid4())
