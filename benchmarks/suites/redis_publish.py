"""Redis Streams: 100 tasks, each awaiting one publish of 256 B after another"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from uuid import uuid4

from redis import Redis

from benchmarks.redis_contenders import OUTPUT, PAYLOAD, entry
from benchmarks.rounds import Comparison, against_peers, paired
from benchmarks.trial import throughput
from tests.support import RedisServer

PACKAGES = ["headrace", "redis", "hiredis", "redis-server"]

_TASKS = 100


class Unwritten:
    """Entries that a stream has yet to get."""

    def __init__(self, client: Redis, size: int) -> None:
        self.size = size
        self._client = client

    def rewind(self) -> None:
        self._client.delete(OUTPUT)

    def begun(self) -> bool:
        return self._client.xlen(OUTPUT) > 0

    def drained(self) -> bool:
        return self._client.xlen(OUTPUT) >= self.size


async def headrace(url: str) -> None:
    from headrace import Message
    from headrace.pubsub import from_url

    bus = from_url(url)
    await _keep_publishing(lambda: bus.publish(OUTPUT, Message(PAYLOAD)))


async def plain_xadd(url: str) -> None:
    from redis.asyncio import Redis

    client = Redis.from_url(url, max_connections=_TASKS)
    await asyncio.gather(*(client.ping() for _ in range(_TASKS)))  # Connects before the clock runs.
    uuid = str(uuid4())  # It is spared making one for each message, which headrace does.
    await _keep_publishing(lambda: client.xadd(OUTPUT, entry(uuid, PAYLOAD)))


async def _keep_publishing(publish: Callable[[], Awaitable[object]]) -> None:
    async def task() -> None:
        while True:
            await publish()

    await asyncio.gather(*(task() for _ in range(_TASKS)))


def run(rounds: int) -> Iterator[Comparison]:
    entrants = {"headrace": (headrace, 80_000), "plain xadd": (plain_xadd, 14_000)}
    with RedisServer() as server, Redis.from_url(server.url) as client:
        trials = {
            name: partial(throughput, partial(contender, server.url), Unwritten(client, size))
            for name, (contender, size) in entrants.items()
        }
        rates = paired(rounds, trials)
    return against_peers("Redis, 100 tasks of single publishes", "msg/s", rates, {"plain xadd": 3})
