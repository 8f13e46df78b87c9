"""Trimming, and backlog figures."""

import anyio
import pytest

from headrace.pubsub.redis import RedisPubSub
from tests.support.messages import numbered
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def add_old_entries(client, topic, count):
    async with client.pipeline(transaction=False) as pipeline:
        for number in range(1, count + 1):
            pipeline.xadd(topic, {"payload": number}, id=f"{number}-0")
        await pipeline.execute()


async def test_retention_trims_only_what_every_group_is_done_with(redis_url, client, topic):
    async def oldest_after_a_publish():
        async with RedisPubSub(redis_url, retention=3600) as bus:
            await bus.publish(topic, *numbered(1))
        return (await client.xrange(topic, count=1))[0][0]

    await add_old_entries(client, topic, 120)
    await client.xgroup_create(topic, "quick", "$")
    await client.xgroup_create(topic, "slow", "9-0")
    assert await oldest_after_a_publish() == b"10-0"
    await client.xreadgroup("slow", "c", {topic: ">"}, count=100)
    await client.xack(topic, "slow", *(f"{n}-0" for n in range(10, 110) if n != 99))
    assert await oldest_after_a_publish() == b"99-0"
    await client.xack(topic, "slow", "99-0")
    assert await oldest_after_a_publish() == b"110-0"
    await client.xgroup_destroy(topic, "slow")
    await client.xgroup_destroy(topic, "quick")
    await oldest_after_a_publish()
    assert await client.xlen(topic) == 4


async def test_a_subscriber_trims_too(redis_url, client, topic, service):
    async def is_empty():
        return await client.xlen(topic) == 0

    await add_old_entries(client, topic, 10)
    async with RedisPubSub(redis_url, retention=0.1, lease=1) as bus:
        async with service(bus, lambda _: None) as router:
            await until(is_empty)
        assert router.handlers["h"].stats().acked == 10


async def test_without_retention_nothing_is_trimmed(bus, client, topic):
    await add_old_entries(client, topic, 10)
    await bus.publish(topic, *numbered(1))
    assert await client.xlen(topic) == 11


async def test_a_backlog_counts_waiting_and_pending_and_gives_the_oldest_age(bus, topic):
    await bus.publish(topic, *numbered(10))
    async with bus.subscribe(topic, group="g") as subscription:
        await subscription.fetch(4)
        await anyio.sleep(0.05)
        backlog = await bus.backlog(topic, "g")
    assert (backlog.waiting, backlog.pending) == (6, 4)
    assert 0.04 < backlog.oldest_age < 300


@pytest.mark.parametrize(
    ("upset", "waiting"),
    [
        (lambda client, topic: client.xdel(topic, "200-0"), 249),
        (lambda client, topic: client.xgroup_setid(topic, "g", "100-0"), 150),
        (lambda client, topic: client.xtrim(topic, maxlen=2, approximate=False), 2),
    ],
)
async def test_a_backlog_is_right_where_the_lag_of_redis_is_not(bus, client, topic, upset, waiting):
    await add_old_entries(client, topic, 250)
    await client.xgroup_create(topic, "g", "0")
    await upset(client, topic)
    assert (await bus.backlog(topic, "g")).waiting == waiting
