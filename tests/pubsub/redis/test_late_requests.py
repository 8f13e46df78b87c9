"""Requests that reach Redis after their sender has given up on them, and has gone on."""

from contextlib import asynccontextmanager

import pytest
import redis

from headrace import BrokerError, Message
from headrace.backend import HandBack
from headrace.pubsub.redis import RedisPubSub
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def bus(proxy):
    async with RedisPubSub(proxy.url) as bus:
        yield bus


@asynccontextmanager
async def joined(bus, topic):
    async with bus.subscribe(topic, group="g") as member:
        member.order_by(lambda message: message.key, lambda: 10)
        yield member


async def fetched(member):
    return await until(lambda: member.fetch(10))


async def caught(proxy, member, needle):
    """A request that failed for the member, which has since done all that there was to do."""
    request = proxy.catch_request(needle)
    with pytest.raises(BrokerError):
        await fetched(member)
    await member.commit(await fetched(member))
    return request.result()


async def test_what_a_late_read_took_is_not_overtaken(bus, proxy, topic):
    async with joined(bus, topic) as member:
        await bus.publish(topic, Message("0", key="k"))
        request = await caught(proxy, member, b"XREADGROUP")
        await bus.publish(topic, Message("1", key="k"))
        proxy.deliver(request)
        await bus.publish(topic, Message("2", key="k"))
        assert (await fetched(member))[0].payload == b"1"


async def test_a_late_read_between_the_pages_of_a_fetch_is_not_overtaken(bus, proxy, topic):
    async def read_backlog_after_the_late_read(*arguments):
        del member._read_backlog
        proxy.deliver(request)
        return await member._read_backlog(*arguments)

    async with joined(bus, topic) as member:
        await bus.publish(topic, Message("first", key="k"))
        request = await caught(proxy, member, b"XREADGROUP")
        await bus.publish(topic, *(Message(str(n), key=f"k{n % 20}") for n in range(200)))
        member._read_backlog = read_backlog_after_the_late_read
        numbers = []
        while len(numbers) < 200:
            await member.commit(messages := await until(lambda: member.fetch(200)))
            numbers += (int(message.payload) for message in messages)
        assert sorted(numbers, key=lambda n: n % 20) == sorted(range(200), key=lambda n: n % 20)


async def test_a_late_read_is_not_overtaken_by_what_a_dead_member_left(bus, proxy, topic):
    with redis.from_url(proxy.url) as client:
        async with joined(bus, topic) as member:
            await bus.publish(topic, Message("0", key="k"))
            request = await caught(proxy, member, b"XREADGROUP")
            await bus.publish(topic, Message("1", key="k"))
            proxy.deliver(request)
            await bus.publish(topic, Message("2", key="k"))
            [(_, [(left, _)])] = client.xreadgroup("g", "dead:ordered", {topic: ">"})
            client.xclaim(topic, "g", "dead:ordered", 0, [left], idle=10**9)
            assert (await fetched(member))[0].payload == b"1"


async def test_what_a_late_claim_took_is_not_overtaken(bus, proxy, topic):
    async def make_due(payload):
        await bus.publish(topic, Message(payload, key="k"))
        [message] = await fetched(member)
        await member.hand_back([HandBack(message, "k", 0.0, 1, None)])

    async with joined(bus, topic) as member:
        await make_due("0")
        request = await caught(proxy, member, b"EVALSHA")
        await make_due("1")
        proxy.deliver(request)
        await bus.publish(topic, Message("2", key="k"))
        assert (await fetched(member))[0].payload == b"1"
