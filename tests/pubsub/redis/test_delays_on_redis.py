"""Delayed messages and schedules through Redis's own faults."""

from datetime import UTC, datetime, timedelta

import anyio
import pytest
import redis

from headrace import Message, PublishError, Router
from headrace.pubsub import cron
from headrace.pubsub.redis import RedisPubSub
from tests.support.messages import numbers
from tests.support.redis_cluster import redis_cluster
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


def noting(got):
    async def note(message: Message):
        got.append(message)

    return note


async def test_they_work_on_a_cluster_whatever_the_topic_is_called(logs):
    async def remind(number: int):
        return Message(str(number), delay=0.2)

    with redis_cluster() as nodes:
        router, got = Router("app", bus := RedisPubSub(nodes[0].url)), []
        for name in (names := ["a", "b", "odd}name", "{x}out"]):
            router.add_handler(name, noting(got), topic=name)
        router.add_handler("in", remind, topic="{x}in", publish_to="{x}out", atomic=True)
        router.add_handler(
            "tick", noting(ticks := []), topic="* * * * * *", subscriber=cron.Cron(bus)
        )
        async with router:
            for number, name in enumerate([*names[:3], "{x}in"]):
                await bus.publish(name, Message(str(number), delay=0.2))
            await until(lambda: len(got) == 4 and ticks)
            assert [name for name in await bus.topics() if name.startswith("headrace:")] == []
    assert sorted(numbers(got)) == [0, 1, 2, 3]


async def test_a_lost_reply_or_a_restart_moves_nothing_twice(
    proxy, own_redis, topic, service, logs
):
    async with RedisPubSub(proxy.url) as bus, service(bus, noting(got := [])):
        await bus.publish(topic, *(Message(str(n), delay=0.3 + n / 100) for n in range(100)))
        await until(proxy.drop_reply_to(b"EVALSHA").is_set)
        await until(lambda: len(got) > 10)
        own_redis.kill()
        await anyio.to_thread.run_sync(own_redis.start)
        await until(lambda: len(set(numbers(got))) == 100)
        assert await bus.written(topic) == 100


async def test_only_a_short_lived_key_is_left_when_none_is_delayed(bus, client, topic, service):
    async with service(bus, noting(got := [])):
        await bus.publish(topic, Message(delay=0.1), Message(uuid="u", delay=60))
        await bus.cancel_delayed(topic, "u")
        await until(lambda: got)
    [left] = await client.keys(f"headrace:delayed:*{topic}*")
    assert 0 < await client.ttl(left) <= 60


async def test_a_full_redis_refuses_a_new_one_and_delivers_the_old(own_redis, topic, service):
    async with RedisPubSub(own_redis.url) as bus:
        await bus.publish(topic, Message("1", uuid="u", delay=0.5), Message(delay=60, timer="t"))
        redis.from_url(own_redis.url).config_set("maxmemory", 1)
        with pytest.raises(PublishError, match="maxmemory"):
            await bus.publish(topic, Message("2", uuid="u", delay=0.5))
        assert await bus.cancel_delayed(topic, timer="t")
        async with service(bus, noting(got := [])):
            await until(lambda: got)
    assert numbers(got) == [1]


async def test_a_schedule_keeps_its_topic_short_and_survives_a_flush(own_redis, logs, monkeypatch):
    async def note(tick: datetime):
        ticks.append(tick)

    monkeypatch.setattr(cron, "_REPAIR_INTERVAL", 0.2)
    router, ticks = Router("app", cron.Cron(bus := RedisPubSub(own_redis.url))), []
    router.add_handler("h", note, topic="* * * * * *")
    async with router:
        await until(lambda: len(ticks) == 3)
        [topic] = await bus.topics()
        server = redis.from_url(own_redis.url)
        assert server.xlen(topic) <= 2
        server.flushall()
        await until(lambda: len(ticks) > 4)


async def test_timers_leave_nothing_behind_however_they_end(bus, client, topic, service):
    async with service(bus, noting(got := [])):
        for timer in ("fires", "by name", "by uuid", "by uuid too"):
            await bus.publish(topic, Message("0", delay=60, timer=timer))
            await bus.publish(topic, Message("0", uuid=timer[:7], delay=60, timer=timer))
        await bus.publish(topic, Message("1", delay=0.01, timer="fires"))
        assert await bus.cancel_delayed(topic, timer="by name")
        assert await bus.cancel_delayed(topic, "by uuid")
        await until(lambda: got)
    assert numbers(got) == [1]
    assert [key[-5:] for key in await client.keys(f"headrace:delayed:*{topic}*")] == [b":wake"]


async def test_a_list_goes_on_among_ties_after_a_message_that_has_gone(bus, topic):
    due, listed, after = datetime.now(UTC) + timedelta(hours=1), [], None
    await bus.publish(topic, *(Message(str(n), deliver_at=due) for n in range(250)))
    while page := await bus.list_delayed(topic, after=after, limit=60):
        listed, after = listed + page, page[-1].receipt
        await bus.cancel_delayed(topic, page[-1].uuid)
    assert numbers(listed) == list(range(250))
