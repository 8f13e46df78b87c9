"""Other queues on SQL, each with its way to be filled and watched. All sync each commit to disk."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.contender import starting_line
from benchmarks.redis_contenders import GROUP, INPUT, PAYLOAD, ignore


@dataclass(frozen=True)
class Queue:
    """`fill(url, count)` makes an empty database a backlog, and two queries say how far it is."""

    fill: Callable
    begun: str
    drained: str


async def _fill_headrace(url: str, count: int) -> None:
    from headrace import Message
    from headrace.pubsub import from_url

    async with from_url(url) as bus:
        await bus.publish(INPUT, *(Message(PAYLOAD) for _ in range(count)))


def headrace_queue(prefix: str) -> Queue:
    return Queue(
        _fill_headrace,
        f"SELECT max(seen) > 0 FROM {prefix}groups",
        f"SELECT done = written FROM {prefix}groups, {prefix}topics",
    )


async def _fill_pgqueuer(url: str, count: int) -> None:
    import asyncpg
    from pgqueuer import Queries

    queries = Queries.from_asyncpg_connection(connection := await asyncpg.connect(url))
    await queries.install()
    await queries.enqueue([GROUP] * count, [PAYLOAD] * count, [0] * count)
    await connection.close()


async def pgqueuer(url: str, *, batch_size: int) -> None:
    import asyncpg
    from pgqueuer import Queries, QueueManager

    manager = QueueManager(Queries.from_asyncpg_connection(await asyncpg.connect(url)))
    manager.entrypoint(GROUP)(ignore)
    starting_line()
    await manager.run(batch_size=batch_size)


PGQUEUER = Queue(
    _fill_pgqueuer,
    "SELECT NOT EXISTS (SELECT FROM pgqueuer WHERE id = 1 AND status = 'queued')",
    "SELECT max(id) IS NULL FROM pgqueuer",
)


def _do_nothing(payload: bytes) -> None:
    pass


def _huey(url: str, *, fsync: bool):
    from huey import SqliteHuey

    queue = SqliteHuey(filename=url.removeprefix("sqlite:///"), fsync=fsync, results=False)
    return queue, queue.task()(_do_nothing)


async def _fill_huey(url: str, count: int) -> None:
    queue, task = _huey(url, fsync=False)
    for _ in range(count):
        task(PAYLOAD)
    queue.storage.close()


async def huey(url: str) -> None:
    logging.disable()
    consumer = _huey(url, fsync=True)[0].create_consumer(workers=1, periodic=False)
    starting_line()
    consumer.start()
    await asyncio.Event().wait()


HUEY = Queue(_fill_huey, "SELECT min(id) > 1 FROM task", "SELECT max(id) IS NULL FROM task")
