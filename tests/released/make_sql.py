"""Writes the SQL dumps, in version 1 of the tables, by running commit 2ba05db.

The data never changes, so run this only to add to it. From the repository's root:

    git worktree add ../release 2ba05db
    .venv/bin/uv pip install --no-deps --target ../release/site ../release
    PYTHONPATH=../release/site .venv/bin/python -m tests.released.make_sql
"""

import re
import subprocess
import tempfile
from contextlib import closing

import anyio

from headrace import EarlierError, Message, consume
from headrace.backend import HandBack
from headrace.pubsub import from_url
from tests.released.make import in_use
from tests.released.scene import DECADES
from tests.released.sql_scene import DUMPS, ODD
from tests.support.databases import connect
from tests.support.postgres_server import PostgresServer, program


def odd(number: int, **options) -> Message:
    return Message(str(number), uuid=f"{ODD}{number}", key=ODD, metadata={ODD: ODD}, **options)


async def make(url: str, dump) -> str:
    async with from_url(url, inbox_ttl=DECADES) as bus:
        await bus.publish(ODD, odd(0), odd(1), odd(2, delay=DECADES))
        await bus.publish("halves", Message(key="\ud83d", metadata={"half": "\ud83d"}))
        async with bus.subscribe(ODD, group=ODD) as member:
            member.order_by(lambda message: message.key, lambda: 2)
            first, _ = await member.fetch(2)
            error = EarlierError("ValueError: no", hopeless=False)
            await member.hand_back([HandBack(first, ODD, 0.0, 3, error)])
        with closing(connect(url)) as connection:
            async with consume(bus, ODD, group=f"{ODD} inbox") as messages:
                marked = await anext(messages)
                connection.execute("BEGIN")
                await bus.mark_handled(connection, marked)
                connection.execute("COMMIT")
            connection.execute("BEGIN")
            await bus.publish_in(connection, ODD, odd(3), odd(4, delay=DECADES))
            connection.execute("COMMIT")
        async with in_use(bus, url):
            return dump(url)


def sqlite_dump(url: str) -> str:
    with closing(connect(url)) as connection:
        return "\n".join(connection.iterdump()) + "\n"


def postgres_dump(url: str) -> str:
    dump = subprocess.check_output([program("pg_dump"), "--inserts", "--no-owner", url], text=True)
    return re.sub(r"(?m)^(--.*|\\.*|SET .*)?\n", "", dump)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        DUMPS["sqlite"].write_text(anyio.run(make, f"sqlite:///{folder}/bus.db", sqlite_dump))
    with PostgresServer(fsync="off") as server:
        DUMPS["postgres"].write_text(anyio.run(make, server.url, postgres_dump))
