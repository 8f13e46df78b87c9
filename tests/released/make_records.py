"""Writes what commit 2ba05db kept for schedules, spools and limits, and is now in the store.

The data never changes, so run this only to add to it. From the repository's root:

    git worktree add ../release 2ba05db
    .venv/bin/uv pip install --no-deps --target ../release/site ../release
    PYTHONPATH=../release/site .venv/bin/python -m tests.released.make_records
"""

import shutil
import tempfile
from datetime import datetime
from pathlib import Path

import anyio
import redis

from headrace import Message, Router
from headrace.middlewares import Throttle
from headrace.pubsub import from_url
from headrace.pubsub.cron import Cron
from headrace.pubsub.telegram._limits import SharedSlots, Ticket
from tests.released.make_sql import postgres_dump, sqlite_dump
from tests.released.scene import DECADES
from tests.support import RedisServer
from tests.support.postgres_server import PostgresServer
from tests.support.waiting import until

HERE = Path(__file__).parent


async def make(url: str) -> None:
    """Each tick that was handled is in the topic `ticks`."""

    async def note(tick: datetime) -> datetime:
        return tick

    router = Router("shop", bus := from_url(url))
    cron = Cron(bus, missed="all")
    handler = router.add_handler(
        "h", note, topic="* * * * * *", subscriber=cron, publish_to="ticks"
    )
    await bus.publish_once("headrace.telegram.v1:42", Message(uuid="42:7"), remember=DECADES)
    async with router:
        await until(lambda: handler.stats().acked == 2)


async def spend(url: str) -> None:
    await Throttle(10**9, DECADES, redis=url, name="tokens").acquire(6 * 10**8)
    slots = SharedSlots(url, 42, timeout=5)
    ticket = Ticket("t", 2, 0, {"group:-5": (2, DECADES), "all": (3, DECADES)})
    await slots.take(ticket)
    await slots.end(ticket)


if __name__ == "__main__":
    with RedisServer() as server, redis.from_url(server.url) as client:
        anyio.run(make, server.url)
        anyio.run(spend, server.url)
        client.save()
        shutil.copy(server.directory / "dump.rdb", HERE / "records.rdb")
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(make, url := f"sqlite:///{folder}/bus.db")
        (HERE / "records_sqlite.sql").write_text(sqlite_dump(url))
    with PostgresServer(fsync="off") as server:
        anyio.run(make, server.url)
        (HERE / "records_postgres.sql").write_text(postgres_dump(server.url))
