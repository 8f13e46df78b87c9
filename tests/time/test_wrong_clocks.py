"""Delays and ticks go by the broker's clock, whatever the zones and the other clocks say."""

import time

import anyio
import pytest
import redis

from headrace import Message
from headrace.pubsub.redis import RedisPubSub, _mover
from headrace.pubsub.redis._names import delay_keys
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def test_a_redis_reader_that_misses_its_wake_up_still_delivers(
    redis_url, topic, reader, monkeypatch, logs
):
    monkeypatch.setattr(_mover, "_LONGEST_SLEEP", 0.5)
    with redis.from_url(redis_url) as server:
        # As if the server's clock had been set back since the last wake-up.
        server.xadd(delay_keys(topic)[3], {"": ""}, id=f"{int((time.time() + 3600) * 1e6)}-0")
    async with RedisPubSub(redis_url) as bus, reader(bus) as router:
        await anyio.sleep(0.2)
        await bus.publish(topic, Message(delay=0.1))
        await until(lambda: router.got, 8)
