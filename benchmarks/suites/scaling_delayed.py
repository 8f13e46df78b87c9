"""Scaling on Redis: an ordinary message, and an idle handler, beside 1,000,000 that are delayed"""

from collections.abc import Iterator
from functools import partial

from benchmarks import latency_on_redis
from benchmarks.redis_contenders import INPUT, PAYLOAD
from benchmarks.rounds import Comparison, paired
from benchmarks.suites import scaling_idle
from benchmarks.trial import reported
from tests.support import RedisServer

PACKAGES = ["redis", "hiredis", "redis-server"]

_DELAYED, _BATCH = 1_000_000, 10_000


async def delay_all(url: str) -> None:
    from headrace import Message
    from headrace.pubsub import from_url

    async with from_url(url) as bus:
        for _ in range(_DELAYED // _BATCH):
            await bus.publish(INPUT, *(Message(PAYLOAD, delay=3600 + n) for n in range(_BATCH)))


def run(rounds: int) -> Iterator[Comparison]:
    with RedisServer() as full, RedisServer() as empty:
        reported(partial(delay_all, full.url))
        trials = {
            name: partial(reported, partial(latency_on_redis.headrace, server.url))
            for name, server in {"1,000,000 delayed": full, "none delayed": empty}.items()
        }
        ours, theirs = paired(rounds, trials).values()
        idle = reported(partial(scaling_idle.share_of_a_core, full.url, [INPUT]))
    title = "Redis, beside 1,000,000 delayed messages"
    yield Comparison(f"{title}: latency", "ms", ours, "none delayed", theirs, peer=False)
    yield Comparison(f"{title}: an idle handler", "% of a core", [idle])
