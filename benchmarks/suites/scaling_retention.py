"""SQL, in one round: 1,000,000 messages with 1,000 keys pass through a retention of a second"""

import asyncio
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from time import perf_counter

from benchmarks.redis_contenders import GROUP, INPUT, PAYLOAD
from benchmarks.rounds import Comparison
from benchmarks.sql_backlog import connect, new_file
from benchmarks.trial import reported
from tests.support.postgres_server import PostgresServer

PACKAGES = ["psycopg", "postgres", "sqlite"]

_FIFTH, _BATCH, _AHEAD = 200_000, 1000, 5000


async def fifths(url: str) -> list[tuple[float, float]]:
    """The rate during each fifth of the messages, and the database's MiB at its end."""
    from headrace import Message, Router
    from headrace.pubsub import from_url

    room, handled, ends, done = asyncio.Semaphore(_AHEAD // _BATCH), 0, [], asyncio.Event()

    async def work(_: bytes) -> None:
        nonlocal handled
        if (handled := handled + 1) % _BATCH == 0:
            room.release()
        if handled % _FIFTH == 0:
            ends.append((perf_counter(), _size_of(url)))
        if handled == 5 * _FIFTH:
            done.set()

    router = Router("bench", bus := from_url(url, retention=1))
    router.add_handler("work", work, topic=INPUT, group=GROUP)
    async with router:
        ends.append((perf_counter(), 0))
        for _ in range(5 * _FIFTH // _BATCH):
            await room.acquire()
            await bus.publish(INPUT, *(Message(PAYLOAD, key=f"k{n}") for n in range(_BATCH)))
        await done.wait()
    return [(_FIFTH / (end - start), size) for (start, _), (end, size) in pairwise(ends)]


def run(_rounds: int) -> Iterator[Comparison]:
    """One round, whatever is asked: each takes a minute."""
    # Time is compressed for Postgres's vacuum as it is for retention. It naps a minute by default.
    with PostgresServer(autovacuum_naptime=1) as server, new_file() as file:
        for name, url in (("SQLite", file), ("Postgres", server.url)):
            _, second, *_, last = reported(partial(fifths, url))
            compare = partial(Comparison, against="the second fifth", peer=False)
            title = f"{name}, the last fifth"
            yield compare(f"{title}: speed", "msg/s", last[:1], theirs=second[:1])
            yield compare(f"{title}: size", "MiB", last[1:], theirs=second[1:])


def _size_of(url: str) -> float:
    if url.startswith("sqlite:///"):
        file = Path(url.removeprefix("sqlite:///"))
        return sum(each.stat().st_size for each in file.parent.iterdir()) / 2**20
    with closing(connect(url)) as connection:
        return connection.execute("SELECT pg_database_size(current_catalog)").fetchone()[0] / 2**20
