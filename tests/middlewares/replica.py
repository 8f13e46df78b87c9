"""A service in a process of its own. It reports each call to the list `<topic>:calls`."""

import os
import signal
import sys
import time

import anyio
from redis.asyncio import Redis

from headrace import RetryLater, Router
from headrace.middlewares import Deduplicate, PoisonQueue, Throttle
from headrace.pubsub import from_url


async def main(url, topic, role):
    client = Redis.from_url(url)
    router = Router("app", from_url(url, lease=2 if role == "fragile" else 30))

    async def work(text: str):
        await anyio.sleep(0.01)
        if text == "killer":
            os.kill(os.getpid(), signal.SIGKILL)
        if text == "unlucky":
            raise RetryLater(0.9)  # so short that it stays in this process
        if role == "fragile":
            await anyio.sleep(0.02)  # Long enough to be killed, if it ran beside the killer.
        await client.rpush(f"{topic}:calls", f"{text} {time.time()}")

    throttle = Throttle(20, redis=url, name=topic)
    middleware = {
        "deduplicate": Deduplicate(redis=url),
        "live": throttle,
        "bulk": throttle.priority(-1),
        "fragile": PoisonQueue(f"{topic}:poison", max_attempts=5, max_deliveries=2),
    }
    router.add_middleware(middleware[role])
    router.add_handler(role, work, topic=f"{topic}:{role}", concurrency=8)
    router.add_handler("neighbour", work, topic=f"{topic}:neighbour", concurrency=8)
    async with router:
        await client.rpush(f"{topic}:started", os.getpid())
        await anyio.sleep_forever()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
