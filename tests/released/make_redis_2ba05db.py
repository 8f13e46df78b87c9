"""Writes redis_2ba05db.json. Run it from the project's root, with that commit importable."""

import base64
import json
from datetime import UTC, datetime
from pathlib import Path

import anyio
import redis

from headrace import Message, Reject, RetryLater, Router
from headrace.middlewares import PoisonQueue
from headrace.pubsub.redis import RedisPubSub
from tests.support.redis_server import RedisServer


async def work(message: Message):
    raise Reject("no") if message.key == "bad" else RetryLater(3600)


async def fill(url):
    async with RedisPubSub(url) as bus:
        due = datetime(2100, 1, 1, tzinfo=UTC)
        for uuid in ("replaced", "cancelled", "\0kept"):
            fields = {"uuid": uuid, "key": "k", "metadata": {"a": "b"}, "deliver_at": due}
            await bus.publish("later", Message(uuid, **fields))
        await bus.publish("orders", Message("0", key="bad"), *(Message(n, key="k") for n in "12"))
        router = Router("r", bus, close_pubsubs=False)
        poison = PoisonQueue("poison", max_attempts=5)
        router.add_handler("h", work, topic="orders", group="g", middlewares=[poison])
        async with router:
            while ((left := await bus.backlog("orders", "g")).set_aside, left.pending) != (2, 0):
                await anyio.sleep(0.05)


if __name__ == "__main__":
    with RedisServer() as server, redis.from_url(server.url) as client:
        anyio.run(fill, server.url)
        keys = client.keys("*")
        dumps = {key.decode(): base64.b64encode(client.dump(key)).decode() for key in keys}
    text = json.dumps(dumps, indent=1, sort_keys=True)
    Path(__file__).with_name("redis_2ba05db.json").write_text(text + "\n")
