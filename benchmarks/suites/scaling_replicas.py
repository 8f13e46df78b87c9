"""Redis Streams: three replicas against one, with each key in order across them"""

import asyncio
from collections.abc import Iterator
from functools import partial

from benchmarks.redis_backlog import redis_backlog
from benchmarks.redis_contenders import headrace
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import throughput

PACKAGES = ["redis", "hiredis", "redis-server"]

_EACH = 15_000


async def take_10_ms(payload: bytes) -> None:
    await asyncio.sleep(0.01)


def run(rounds: int) -> Iterator[Comparison]:
    trials = {"three replicas": partial(_trial, 3), "one replica": partial(_trial, 1)}
    three, one = paired(rounds, trials).values()
    title = "Redis, three replicas, 10 ms handler, 1,000 keys, concurrency=32"
    yield Comparison(title, "msg/s", three, "one replica", one, peer=False)


def _trial(replicas: int) -> float:
    with redis_backlog(_EACH * replicas, keys=1000) as backlog:
        contender = partial(headrace, backlog.url, work=take_10_ms, concurrency=32)
        return throughput(contender, backlog, replicas)
