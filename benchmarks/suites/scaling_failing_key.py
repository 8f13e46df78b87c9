"""Redis Streams: 750,000 messages over 1,000 keys, among 250,000 of one key that fails"""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from benchmarks.redis_backlog import RedisBacklog, redis_backlog
from benchmarks.redis_contenders import GROUP, INPUT
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import peak_memory, reported

PACKAGES = ["redis", "hiredis", "redis-server"]

_HEALTHY, _FAILING = 750_000, 250_000


@dataclass(frozen=True)
class Outcome:
    """The healthy keys' messages a second, and the peak memory in MiB."""

    rate: float
    peak: float

    def __str__(self) -> str:
        return f"{self.rate:,.0f} a second, {self.peak:.1f} MiB"


async def drain(url: str, failing: int) -> Outcome:
    """Time the healthy keys. Then let the other recover, and check that it drains in order."""
    from headrace import Message, Router
    from headrace.pubsub import from_url

    broken, recovered = True, 0

    async def work(message: Message) -> None:
        nonlocal recovered
        if message.key == "hot":
            if broken or int(message.uuid[-12:]) != 4 * recovered:
                raise ValueError("broken" if broken else "out of order")
            recovered += 1

    async def acked(count: int) -> float:
        while handler.stats().acked < count:
            await asyncio.sleep(0.005)
        return perf_counter()

    router = Router("bench", from_url(url))
    handler = router.add_handler("work", work, topic=INPUT, group=GROUP, concurrency=32)
    async with router:
        start = perf_counter()
        rate = _HEALTHY / (await acked(_HEALTHY) - start)
        broken, failures = False, handler.stats().nacked
        await acked(_HEALTHY + failing)
        if handler.stats().nacked != failures:
            raise RuntimeError("the key that recovered was out of order")
    return Outcome(rate, peak_memory(os.getpid()))


def run(rounds: int) -> Iterator[Comparison]:
    with redis_backlog() as mixed, redis_backlog(_HEALTHY, keys=1000) as healthy:
        mixed.add(_HEALTHY + _FAILING, keys=1000, hot_every=4)
        trials = {
            "with the failing key": partial(_trial, mixed, _FAILING),
            "without it": partial(_trial, healthy, 0),
        }
        outcomes = paired(rounds, trials).values()
    title = "Redis, a quarter of 1,000,000 behind a failing key"
    ours, theirs = ([each.rate for each in series] for series in outcomes)
    yield Comparison(f"{title}: the rest", "msg/s", ours, "without it", theirs, peer=False)
    ours, theirs = ([each.peak for each in series] for series in outcomes)
    yield Comparison(f"{title}: memory", "MiB", ours, "without it", theirs, peer=False)


def _trial(backlog: RedisBacklog, failing: int) -> Outcome:
    backlog.rewind()
    return reported(partial(drain, backlog.url, failing))
