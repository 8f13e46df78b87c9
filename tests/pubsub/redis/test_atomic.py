import anyio
import pytest

from headrace import Backoff, HeadraceError, Message, PublishError, Router
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.redis import RedisPubSub
from tests.support.messages import QUICKLY, numbered
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


async def stored(client, topic):
    return [int(fields[b"payload"]) for _, fields in await client.xrange(topic)]


async def relay(number: int):
    return number


async def test_outputs_for_several_topics_are_stored_with_the_ack(bus, client, topic, service):
    async def func(message):
        if message.payload == b"7":
            message.ack()
        return [Message(message.payload), Message(message.payload, to=f"{topic}.audit")]

    await bus.publish(topic, *numbered(2000, keys=50))
    async with service(bus, func, publish_to=f"{topic}.out", atomic=True):
        await drained(bus, topic, "g")
    for name in ("out", "audit"):
        assert sorted(await stored(client, f"{topic}.{name}")) == list(range(2000))


async def test_a_call_that_lost_its_lease_adds_no_second_output(bus, client, topic, service):
    finish = anyio.Event()

    async def slow(number: int):
        await finish.wait()
        return number

    await bus.publish(topic, Message("1"))
    options = {"publish_to": f"{topic}.out", "atomic": True}
    async with service(bus, slow, **options) as first:
        await until(lambda: first.handlers["h"].stats().running)
        await client.xclaim(topic, "g", "thief", 0, [(await client.xrange(topic))[0][0]], time=1)
        async with service(bus, relay, **options):
            await drained(bus, topic, "g")
        finish.set()
    assert await stored(client, f"{topic}.out") == [1]


async def test_a_lost_reply_adds_no_second_output(proxy, own_redis, topic, service):
    async with RedisPubSub(proxy.url) as bus, RedisPubSub(own_redis.url) as direct:
        async with service(bus, relay, publish_to="outputs", atomic=True, redelivery=QUICKLY):
            await direct.publish(topic, Message("0"))
            await drained(direct, topic, "g")
            dropped = proxy.drop_reply_to(b"outputs")
            await direct.publish(topic, *numbered(9, 1))
            await drained(direct, topic, "g")
        assert dropped.is_set()
        async with direct.subscribe("outputs", start="earliest") as outputs:
            assert sorted(int(m.payload) for m in await outputs.fetch(100)) == list(range(10))


async def test_an_output_that_cannot_be_stored_leaves_its_input_unacked_and_adds_nothing(
    redis_url, client, topic, service, logs
):
    errors = []

    async def func(number: int, message: Message):
        errors.append(message.last_error)
        return [Message(str(number)), Message(bytes(200 if number == 5 else 0), to=f"{topic}.b")]

    await client.set(f"{topic}.b", "not a stream")
    async with RedisPubSub(redis_url, max_size=100) as bus:
        await bus.publish(topic, *numbered(10))
        async with service(bus, func, publish_to=f"{topic}.a", atomic=True) as router:
            await until(lambda: any("WRONGTYPE" in line.get("error", "") for line in logs))
            assert await stored(client, f"{topic}.a") == []
            await client.delete(f"{topic}.b")
            await until(lambda: router.handlers["h"].stats().acked == 9)
            await until(lambda: any(isinstance(error, PublishError) for error in errors))
    assert sorted(await stored(client, f"{topic}.a")) == [0, 1, 2, 3, 4, 6, 7, 8, 9]


@pytest.mark.parametrize("pair", ["from memory", "to memory", "to another Redis", "no group"])
async def test_other_pairs_refuse_it_at_start(bus, own_redis, topic, pair):
    options = {
        "from memory": {"subscriber": MemoryPubSub()},
        "to memory": {"publisher": MemoryPubSub()},
        "to another Redis": {"publisher": RedisPubSub(own_redis.url)},
        "no group": {"group": None},
    }[pair]
    router = Router("r", bus)
    router.add_handler("h", relay, topic=topic, publish_to="out", atomic=True, **options)
    with pytest.raises(HeadraceError, match="cannot be atomic"):
        await router.run()


async def test_an_input_that_was_trimmed_in_mid_call_still_has_its_output(
    bus, client, topic, service
):
    async def func(number: int):
        ((entry_id, _),) = await client.xrange(topic)
        await client.xtrim(topic, maxlen=0, approximate=False)
        await client.xclaim(topic, "g", "anyone", 0, [entry_id])
        return number

    await bus.publish(topic, Message("1"))
    async with service(bus, func, publish_to=f"{topic}.out", atomic=True) as router:
        await until(lambda: router.handlers["h"].stats().acked)
    assert await stored(client, f"{topic}.out") == [1]


async def test_a_topic_that_refuses_writes_fails_only_the_inputs_that_use_it(
    bus, client, topic, service
):
    async def func(number: int):
        return Message(str(number), to=f"{topic}.{'good' if number % 10 else 'bad'}")

    await client.set(f"{topic}.bad", "not a stream")
    await bus.publish(topic, *numbered(200))
    async with service(bus, func, atomic=True, redelivery=Backoff(600, 600)) as router:
        stats = router.handlers["h"].stats
        await until(lambda: (stats().acked, stats().nacked) == (180, 20))
