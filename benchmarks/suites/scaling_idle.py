"""Redis Streams: the processor time of a router that has nothing to do"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks.redis_contenders import ignore
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import reported
from tests.support import RedisServer

PACKAGES = ["redis", "hiredis", "redis-server"]

_HANDLERS = 100
_SETTLING = 0.5
_WATCHED = 10.0  # a third of the default lease, so that the slowest chore comes round


async def share_of_a_core(url: str, topics: Sequence[str]) -> float:
    from headrace import Router
    from headrace.pubsub import from_url

    router = Router("bench", from_url(url))
    for topic in topics:
        router.add_handler(topic, ignore, topic=topic)
    async with router:
        await asyncio.sleep(_SETTLING)
        before = time.process_time()
        await asyncio.sleep(_WATCHED)
        return 100 * (time.process_time() - before) / _WATCHED


def run(rounds: int) -> Iterator[Comparison]:
    [shares] = paired(rounds, {"headrace": _trial}).values()
    yield Comparison(f"Redis, {_HANDLERS} idle handlers", "% of a core", shares)


def _trial() -> float:
    with RedisServer() as server:
        topics = [f"input-{number}" for number in range(_HANDLERS)]
        return reported(partial(share_of_a_core, server.url, topics))
