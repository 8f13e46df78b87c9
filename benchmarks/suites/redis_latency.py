"""Redis Streams: one message at a time, from the call that publishes it to the handler"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from uuid import uuid4

from benchmarks.redis_contenders import GROUP, INPUT, PAYLOAD, entry
from benchmarks.rounds import Comparison, paired
from benchmarks.stopwatch import WARM_UP, Latency, Stopwatch
from benchmarks.trial import reported
from tests.support import RedisServer

PACKAGES = ["headrace", "redis", "hiredis", "redis-server"]

_PROBES = 1200
_PAUSE = 0.001  # in which the consumer acks and goes back to waiting


async def headrace(url: str) -> Latency:
    from headrace import Message, Router
    from headrace.pubsub import from_url

    router, stopwatch = Router("bench", bus := from_url(url)), Stopwatch(_PROBES, lambda: _PAUSE)
    router.add_handler("work", stopwatch.handle, topic=INPUT, group=GROUP)
    async with router:
        return await stopwatch.time(lambda: bus.publish(INPUT, Message(PAYLOAD)))


async def plain_loop(url: str) -> Latency:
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


def run(rounds: int) -> Iterator[Comparison]:
    trials = {"headrace": partial(_trial, headrace), "plain loop": partial(_trial, plain_loop)}
    latencies = paired(rounds, trials).values()
    for figure in ("median", "p99"):
        ours, theirs = ([getattr(each, figure) for each in series] for series in latencies)
        title = f"Redis, one at a time, {figure} latency"
        yield Comparison(title, "µs", ours, "plain loop", theirs, at_most=2)


def _trial(contender: Callable[[str], Awaitable[Latency]]) -> Latency:
    with RedisServer() as server:
        return reported(partial(contender, server.url))
