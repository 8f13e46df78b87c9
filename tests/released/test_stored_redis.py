"""The delayed messages, waiting keys and poison entries that commit 2ba05db left in Redis."""

import base64
import json
from pathlib import Path

import pytest
import redis

from headrace import Message, consume
from headrace.pubsub.redis import RedisPubSub
from tests.support.waiting import drained

pytestmark = pytest.mark.anyio


@pytest.fixture
def client(own_redis):
    with redis.from_url(own_redis.url) as client:
        dumps = json.loads(Path(__file__).with_name("redis_2ba05db.json").read_text())
        for key, dump in dumps.items():
            client.restore(key, 0, base64.b64decode(dump))
        yield client


@pytest.fixture
async def bus(own_redis, client):
    async with RedisPubSub(own_redis.url) as bus:
        yield bus


async def test_delayed_messages_are_listed_replaced_cancelled_and_delivered(bus, client):
    listed = await bus.list_delayed("later")
    assert [(m.uuid, m.timer, m.deliver_at.year) for m in listed] == [
        (uuid, None, 2100) for uuid in ("replaced", "cancelled", "\0kept")
    ]
    await bus.publish("later", Message("new", uuid="replaced", delay=0))
    assert await bus.cancel_delayed("later", "cancelled")
    [due] = client.keys("headrace:delayed:*:due")
    client.zadd(due, dict.fromkeys(client.zrange(due, 0, -1), 1))
    async with consume(bus, "later", start="earliest") as messages:
        new, kept = await anext(messages), await anext(messages)
    assert (new.payload, kept.uuid, kept.key, kept.metadata["a"]) == (b"new", "\0kept", "k", "b")
    assert await bus.count_delayed("later") == 0


async def test_a_key_that_waited_goes_on_in_order(bus):
    [stuck] = await bus.stuck("orders", "g")
    assert await bus.retry_now("orders", "g", stuck.position)
    async with consume(bus, "orders", group="g") as messages:
        for payload in (b"1", b"2"):
            message = await anext(messages)
            assert message.payload == payload
            message.ack()
        await drained(bus, "orders", "g")


async def test_a_poison_entry_is_not_trimmed(bus):
    await bus.trim("poison", 0)
    assert [m.payload async for batch in bus.history("poison") for m in batch] == [b"0"]
