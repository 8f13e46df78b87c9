"""Redis Streams: one message at a time, from the call that publishes it to the handler."""

import asyncio
from uuid import uuid4

from benchmarks.redis_contenders import GROUP, INPUT, PAYLOAD, entry
from benchmarks.stopwatch import WARM_UP, Stopwatch

_PROBES = 400
_PAUSE = 0.001  # in which the consumer acks and goes back to waiting


async def headrace(url: str) -> float:
    from headrace import Message, Router
    from headrace.pubsub import from_url

    router, stopwatch = Router("bench", bus := from_url(url)), Stopwatch(_PROBES, lambda: _PAUSE)
    router.add_handler("work", stopwatch.handle, topic=INPUT, group=GROUP)
    async with router:
        return await stopwatch.time(lambda: bus.publish(INPUT, Message(PAYLOAD)))


async def plain_loop(url: str) -> float:
    from redis.asyncio import Redis

    client, stopwatch = Redis.from_url(url), Stopwatch(_PROBES, lambda: _PAUSE)

    async def consume() -> None:
        for _ in range(WARM_UP + _PROBES):
            [(_, [(entry_id, fields)])] = await client.xreadgroup(
                GROUP, "plain", {INPUT: ">"}, block=0
            )
            await stopwatch.handle(fields[b"payload"])
            await client.xack(INPUT, GROUP, entry_id)

    await client.xgroup_create(INPUT, GROUP, mkstream=True)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(consume())
        return await stopwatch.time(lambda: client.xadd(INPUT, entry(str(uuid4()), PAYLOAD)))
