from datetime import UTC, datetime

import pytest

from headrace import LifecycleError
from headrace.backend import SeekResult
from headrace.pubsub.redis import RedisPubSub
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio


async def add_one_a_second(client, topic, count):
    """Entry n is published at n epoch seconds, from 1."""
    async with client.pipeline(transaction=False) as pipeline:
        for n in range(1, count + 1):
            pipeline.xadd(topic, {"payload": n}, id=f"{n * 1000}-0")
        await pipeline.execute()


async def test_counts_are_exact_in_the_middle_of_a_long_trimmed_stream(
    bus, client, service, topic, logs
):
    await add_one_a_second(client, topic, 6000)
    await client.xtrim(topic, minid="501000-0", approximate=False)
    await client.xgroup_create(topic, "g", "0")
    await client.xreadgroup("g", "gone", {topic: ">"}, count=4000)
    await client.xack(topic, "g", *(f"{n * 1000}-0" for n in range(4001, 4501)))
    middle = datetime.fromtimestamp(3001, UTC)
    assert await bus.seek(topic, "g", middle, dry_run=True) == SeekResult(500, 2500)

    await client.xgroup_delconsumer(topic, "g", "gone")
    assert await bus.seek(topic, "g", middle) == SeekResult(1500, 0)
    assert (await bus.backlog(topic, "g")).waiting == 3000
    handled = []

    async def handle(n: int) -> None:
        handled.append(n)

    async with service(bus, handle):
        await drained(bus, topic, "g", 60)
    assert sorted(handled) == list(range(3001, 6001))
    assert lines(logs, "trimmed") == []


async def test_another_programs_consumer_counts_until_it_has_been_idle_for_a_lease(
    redis_url, client, topic
):
    await add_one_a_second(client, topic, 3)
    await client.xgroup_create(topic, "g", "0")
    await client.xreadgroup("g", "other", {topic: ">"})
    async with RedisPubSub(redis_url, lease=3600) as bus:
        with pytest.raises(LifecycleError, match="1 live member"):
            await bus.seek(topic, "g", "latest")
        assert (await bus.backlog(topic, "g")).pending == 3

    async def is_idle():
        return (await client.xinfo_consumers(topic, "g"))[0]["idle"] > 1000

    await until(is_idle)
    async with RedisPubSub(redis_url, lease=1) as bus:
        assert await bus.seek(topic, "g", "latest") == SeekResult(0, 3)
