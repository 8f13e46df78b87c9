"""Redis Streams: requests and their replies, 100 at a time, with both ends in one process"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from time import perf_counter

from benchmarks.redis_contenders import GROUP, INPUT, PAYLOAD, pass_on
from benchmarks.rounds import Comparison, against_peers, paired
from benchmarks.trial import reported
from tests.support import RedisServer

PACKAGES = ["headrace", "faststream", "redis", "hiredis", "redis-server"]

_CALLERS = 100
_TIMEOUT = 30.0


async def rate_of(request: Callable[[], Awaitable[bytes]], each: int) -> float:
    """Replies a second, after every caller has had one."""

    async def caller(count: int) -> None:
        for _ in range(count):
            if await request() != PAYLOAD:
                raise RuntimeError("the reply is wrong")

    await asyncio.gather(*(caller(1) for _ in range(_CALLERS)))
    start = perf_counter()
    await asyncio.gather(*(caller(each) for _ in range(_CALLERS)))
    return _CALLERS * each / (perf_counter() - start)


async def headrace(url: str) -> float:
    from headrace import Requester, Router
    from headrace.middlewares import Reply
    from headrace.pubsub import from_url

    router = Router("bench", bus := from_url(url))
    router.add_handler("work", pass_on, topic=INPUT, group=GROUP, middlewares=[Reply()])
    async with router, Requester(bus) as requester:
        request = partial(requester.request, INPUT, PAYLOAD, reply=bytes, timeout=_TIMEOUT)
        return await rate_of(request, 150)


async def faststream(url: str, *, max_workers: int) -> float:
    """Its replies go through Redis Pub/Sub, and so are not stored."""
    from faststream import AckPolicy
    from faststream.redis import RedisBroker, StreamSub

    broker = RedisBroker(url, logger=None, apply_types=False, max_connections=10 * _CALLERS)
    stream = StreamSub(INPUT, group=GROUP, consumer="faststream", max_records=500)
    policy = AckPolicy.NACK_ON_ERROR
    broker.subscriber(stream=stream, ack_policy=policy, max_workers=max_workers)(pass_on)
    await broker.start()

    async def request() -> bytes:
        return (await broker.request(PAYLOAD, stream=INPUT, timeout=_TIMEOUT)).body

    return await rate_of(request, 10)


def run(rounds: int) -> Iterator[Comparison]:
    contenders = {
        "headrace": headrace,
        "FastStream": partial(faststream, max_workers=1),
        "FastStream, 32 workers": partial(faststream, max_workers=32),
    }
    rates = paired(rounds, {name: partial(_trial, each) for name, each in contenders.items()})
    targets = dict.fromkeys(contenders, 5)
    return against_peers("Redis, requests, 100 at a time", "requests/s", rates, targets)


def _trial(contender: Callable[[str], Awaitable[float]]) -> float:
    with RedisServer() as server:
        return reported(partial(contender, server.url))
