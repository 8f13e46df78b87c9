"""Writes redis.rdb and kafka.json by running the first release, commit 7bed68d, on real brokers.

The data never changes, so run this only to add to it. From the repository's root:

    git worktree add ../release 7bed68d
    .venv/bin/uv pip install --no-deps --target ../release/site ../release msgpack
    PYTHONPATH=../release/site .venv/bin/python -m tests.released.make
"""

import json
import shutil
import sys
from contextlib import asynccontextmanager

import anyio
import redis

import headrace
from headrace import Message, Router
from headrace.middlewares import Deduplicate, PoisonQueue, Throttle
from headrace.pubsub import from_url
from tests.released.scene import ACKED, DECADES, FETCHED, KAFKA_DATA, ORDERS, REDIS_DATA, REFUNDS
from tests.support import KafkaBroker, RedisServer
from tests.support.kafka_clients import OtherClients
from tests.support.waiting import drained, until

PATIENCE = 120.0
TOPICS = ("orders", "refunds", "poison", "poison.resolved")


async def make_redis() -> None:
    with RedisServer() as server, redis.from_url(server.url) as client:
        async with from_url(server.url) as bus, in_use(bus, server.url):
            await handle(bus, "orders", "once", Deduplicate(DECADES, redis=server.url))
            await bus.publish("mails", Message(b"first"))
            await handle(bus, "mails", "named", Throttle(1, DECADES, redis=server.url, name="mail"))
            await handle(bus, "mails", "unnamed", Throttle(1, DECADES, redis=server.url))
            client.save()
            shutil.copy(server.directory / "dump.rdb", REDIS_DATA)


async def make_kafka() -> None:
    """A broker's folder would be large, so this keeps what a plain client reads from it."""
    with KafkaBroker() as server:
        async with OtherClients(server.url) as clients, from_url(server.url) as bus:
            for topic in TOPICS:
                await clients.create(topic)
            async with in_use(bus, server.url):
                data = {"records": {}, "commits": {}}
                for topic in TOPICS:
                    data["records"][topic] = list(map(as_json, await clients.records(topic)))
                for group in ("stopped", "crashed"):
                    offsets = await clients.admin.list_consumer_group_offsets(group)
                    [data["commits"][group]] = offsets.values()
    KAFKA_DATA.write_text(json.dumps(data, indent=1) + "\n")


@asynccontextmanager
async def in_use(bus, url):
    """Stores the scene. During the block a member of `crashed` still holds its messages."""
    await bus.publish("refunds", *REFUNDS)
    await handle(bus, "refunds", "pay", PoisonQueue("poison", max_attempts=1), function=fail)
    for action, uuid in (("drop", "dropped"), ("requeue", "requeued")):
        command = [sys.executable, "-P", "-m", "headrace.cli", "poison", action, url, "poison"]
        await anyio.run_process([*command, uuid], stdout=None, stderr=None)

    await bus.publish("orders", *ORDERS[:FETCHED])
    async with bus.subscribe("orders", group="crashed") as crashed:
        async with bus.subscribe("orders", group="stopped") as stopped:
            await ack_some(bus, stopped, "stopped")
        await ack_some(bus, crashed, "crashed")
        await bus.publish("orders", *ORDERS[FETCHED:])
        yield


async def ack_some(bus, subscription, group: str) -> None:
    async def is_stored() -> bool:
        left = await bus.backlog("orders", group)
        return left is not None and left.waiting + left.pending < FETCHED

    fetched = []
    while len(fetched) < FETCHED:
        fetched += await subscription.fetch(FETCHED)
    await subscription.commit([message for message in fetched if message.uuid in ACKED])
    await until(is_stored, PATIENCE)


async def succeed(message: Message) -> None:
    pass


async def fail(message: Message) -> None:
    raise ValueError("the bank is down")


async def handle(bus, topic: str, group: str, middleware, function=succeed) -> None:
    router = Router("shop", bus, close_pubsubs=False)
    router.add_handler(group, function, topic=topic, group=group, middlewares=[middleware])
    async with router:
        await drained(bus, topic, group, PATIENCE)


def as_json(record) -> dict:
    """Bytes are kept as Latin-1 text."""

    def text(raw: bytes | None) -> str | None:
        return None if raw is None else raw.decode("latin-1")

    return {
        "timestamp": record.timestamp,
        "key": text(record.key),
        "value": text(record.value),
        "headers": {name: text(value) for name, value in record.headers},
    }


if __name__ == "__main__":
    if hasattr(headrace, "blocking"):
        sys.exit(f"{headrace.__file__} is not the first release: see the top of {__file__}")
    anyio.run(make_redis)
    anyio.run(make_kafka)
