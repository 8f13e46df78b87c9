"""A Redis that is full under `noeviction`: whatever frees memory, or needs none, goes on."""

import anyio
import pytest
import redis

from headrace import Message, PublishError, RetryLater
from headrace.pubsub.redis import RedisPubSub
from tests.support.messages import numbered
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def full(own_redis, topic, logs):
    async with RedisPubSub(own_redis.url, lease=1, retention=0.1) as bus:
        async with RedisPubSub(own_redis.url) as filler:
            await filler.publish(topic, *numbered(50, keys=5), Message("50", delay=0.2))
            await filler.publish(topic, Message(uuid="never", delay=3600))
            await filler.seek(topic, "g", "earliest")
        redis.from_url(own_redis.url).config_set("maxmemory", 1)
        with pytest.raises(PublishError, match="maxmemory"):
            await bus.publish(topic, Message())
        yield bus


@pytest.mark.parametrize("atomic", [False, True])
async def test_a_handler_starts_retries_drains_and_trims(full, topic, service, logs, atomic):
    calls = []

    async def work(number: int):
        calls.append(number)
        if calls == [0]:
            raise RetryLater(1.1)

    async def is_trimmed():
        return [batch async for batch in full.history(topic)] == []

    async with service(full, work, atomic=atomic, publish_to="out"):
        await until(lambda: len(calls) == 52)
        await drained(full, topic, "g")
        await until(is_trimmed)
    assert [line for line in logs if line["log_level"] in ("warning", "error")] == []


@pytest.mark.parametrize("group", ["new", None])
async def test_a_new_reader_starts(full, topic, group):
    async with full.subscribe(topic, group=group, start="earliest") as reader:
        with anyio.fail_after(30):
            assert await reader.fetch(1)


async def test_an_operator_can_look_and_clear(full, topic):
    assert await full.topics() == {topic: ["g"]}
    assert await full.stuck(topic, "g") == []
    assert (await full.list_delayed(topic))[-1].uuid == "never"
    assert await full.cancel_delayed(topic, "never")
    await full.copy_group(topic, "g", "copy")
    assert (await full.seek(topic, "copy", "latest")).skipped >= 50
    await full.delete_group(topic, "g")
    await anyio.sleep(0.01)
    await full.trim(topic, 0)
    assert [batch async for batch in full.history(topic)] == []
