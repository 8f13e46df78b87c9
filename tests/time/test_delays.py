"""Delayed messages, on every backend that can delay."""

import math
import random
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta, timezone

import anyio
import pytest

from headrace import ArgumentError, ArgumentTypeError, Message, Router, blocking, in_processes
from headrace.backend import PublisherWrapper
from headrace.middlewares import CorrelationId, PoisonQueue
from headrace.pubsub import from_url
from tests.support.messages import numbered, numbers
from tests.support.process_functions import put_off
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


def in_seconds(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"delay": -1}, ArgumentError),
        ({"delay": timedelta(seconds=-1)}, ArgumentError),
        ({"delay": math.inf}, ArgumentError),
        ({"delay": math.nan}, ArgumentError),
        ({"delay": 1e300}, ArgumentError),
        ({"delay": "60"}, ArgumentTypeError),
        ({"deliver_at": datetime(2030, 1, 1)}, ArgumentError),
        ({"deliver_at": datetime.max.replace(tzinfo=UTC)}, ArgumentError),
        ({"deliver_at": 1e9}, ArgumentTypeError),
        ({"delay": 1, "deliver_at": datetime(2030, 1, 1, tzinfo=UTC)}, ArgumentError),
    ],
)
async def test_a_bad_delay_fails_at_the_call_that_gave_it(memory, options, error):
    with pytest.raises(error, match=r"delay|deliver_at"):
        Message.of(1, **options)
    message = Message()
    for name, value in options.items():
        setattr(message, name, value)
    with pytest.raises(error, match=r"delay|deliver_at"):
        await memory.publish("t", message)


def test_a_copy_keeps_its_delay():
    assert Message(delay=timedelta(minutes=1)).copy().delay == 60
    assert Message(deliver_at=(at := in_seconds(5))).copy().deliver_at == at


@pytest.mark.parametrize("group", ["g", None])
async def test_it_joins_when_due_and_holds_up_no_key_meanwhile(bus, topic, reader, group):
    async with reader(bus, group=group) as router:
        await bus.publish(topic, Message("9", delay=3600))
        began, at = time.time(), in_seconds(0.3).astimezone(timezone(timedelta(hours=5)))
        sent = [Message("2", key="k", delay=0.6, metadata={"a": "b"}), Message("0", key="k")]
        await bus.publish(topic, *sent, Message("1", key="k", deliver_at=at))
        await until(lambda: len(router.got) == 3, 2.5)  # sooner than any read ends by itself
    _, first, second = router.got
    assert numbers(router.got) == [0, 1, 2]
    assert first.published_at >= at.timestamp()
    assert second.published_at >= began + 0.6
    assert (second.uuid, second.key, second.delay, first.deliver_at) == (
        sent[0].uuid,
        "k",
        None,
        None,
    )
    until_text = second.metadata.pop("_watermill_delayed_until")
    assert 0.6 <= datetime.fromisoformat(until_text).timestamp() - began < 2.6
    assert second.metadata == {"a": "b", "_watermill_delayed_for": "0.6s"}
    assert sent[0].metadata == {"a": "b"}
    assert await bus.count_delayed(topic) == 1


async def test_replicas_move_each_once_by_due_time_and_then_in_order(bus, topic, reader):
    messages = numbered(1500)
    async with AsyncExitStack() as stack:
        routers = [await stack.enter_async_context(reader(bus)) for _ in range(3)]
        start, dice = in_seconds(2), random.Random(1)  # All must be stored before one is due.
        for message in messages:
            message.deliver_at = start + timedelta(seconds=dice.randrange(5) / 10)
        await bus.publish(topic, *messages)
        await until(lambda: sum(len(router.got) for router in routers) >= 1500)
    stored = [message async for batch in bus.history(topic) for message in batch]
    assert [m.uuid for m in stored] == [
        m.uuid for m in sorted(messages, key=lambda m: m.deliver_at)
    ]


async def test_it_outlives_its_publisher_and_waits_for_a_reader(url, bus, topic, reader):
    publisher = bus if url == "memory://" else from_url(url)
    await anyio.to_thread.run_sync(blocking(publisher).publish, topic, Message("1", delay=0.2))
    if publisher is not bus:
        await publisher.aclose()
    assert topic in await bus.topics()
    await anyio.sleep(0.3)
    async with reader(bus) as router:
        await until(lambda: router.got)


async def test_a_time_in_the_past_and_the_delay_keys_alone_delay_nothing(bus, topic, reader):
    keys = {"_watermill_delayed_until": "2100-01-01T00:00:00Z", "_watermill_delayed_for": "9h"}
    long_ago = datetime.min.replace(tzinfo=UTC)
    await bus.publish(topic, Message(metadata=keys), Message(deliver_at=long_ago), Message(delay=0))
    async with reader(bus) as router:
        await until(lambda: len(router.got) == 3)


async def test_a_delayed_uuid_is_replaced(bus, topic, reader):
    await bus.publish(
        topic, Message("1", uuid="sooner", delay=60), Message("2", uuid="later", delay=1)
    )
    await bus.publish(topic, Message("3", uuid="later", delay=60))
    await bus.publish(
        topic, Message("4", uuid="sooner", delay=9), Message("5", uuid="sooner", delay=1)
    )
    async with reader(bus) as router:
        await until(lambda: router.got)
        await drained(bus, topic, f"{topic}.read")
    assert (numbers(router.got), await bus.count_delayed(topic)) == ([5], 1)


async def test_cancelling_is_exact_while_messages_fall_due(bus, topic, reader):
    messages = [Message(str(n), uuid=f"{n}\0\udcff'", delay=0.3) for n in range(200)]
    cancelled = []
    async with reader(bus) as router, reader(bus, group="other"):
        await bus.publish(topic, *messages)
        assert await bus.cancel_delayed(topic, messages[0].uuid)
        for message in messages:
            cancelled.append(await bus.cancel_delayed(topic, message.uuid))
            await anyio.sleep(0.003)
        await drained(bus, topic, f"{topic}.read")
    assert numbers(router.got) == [n for n in range(1, 200) if not cancelled[n]]
    assert (cancelled[0], cancelled[-1], await bus.count_delayed(topic)) == (False, False, 0)


@pytest.mark.parametrize("atomic", [False, True])
async def test_a_handler_may_return_one(url, bus, topic, reader, atomic):
    if atomic and url == "memory://":
        pytest.skip("memory has no atomic outputs")

    async def remind(number: int):
        return [Message("2", delay=0.4), Message("1"), Message("3", delay=60, to=f"{topic}.other")]

    router = reader(PublisherWrapper(bus), subscriber=bus)
    options = {"subscriber": bus, "atomic": atomic, "middlewares": [CorrelationId()]}
    router.add_handler("remind", remind, topic=f"{topic}.in", publish_to=topic, **options)
    async with router:
        began = time.time()
        await bus.publish(f"{topic}.in", Message("0", key="k"))
        await until(lambda: len(router.got) == 2)
    assert [(int(m.payload), m.key) for m in router.got] == [(1, "k"), (2, "k")]
    assert router.got[1].published_at >= began + 0.4
    assert await bus.count_delayed(f"{topic}.other") == 1


@pytest.mark.slow
async def test_a_worker_process_may_return_one(memory):
    router = Router("app", memory, close_pubsubs=False)
    router.add_handler("h", in_processes(put_off, workers=1), topic="in", publish_to="out")
    async with router:
        await memory.publish("in", Message("1"))
        await memory.join()
    assert (memory.messages("out"), await memory.count_delayed("out")) == ([], 1)


async def test_the_router_refuses_for_a_publisher_that_cannot_delay(memory):
    class Foreign:
        async def publish(self, topic, *messages):
            published.extend(messages)

        async def aclose(self):
            pass

    async def remind(_: bytes):
        return Message(delay=60)

    published, router = [], Router("app", memory)
    options = {"publisher": Foreign(), "middlewares": [PoisonQueue("poison", max_attempts=5)]}
    router.add_handler("h", remind, topic="in", publish_to="out", **options)
    async with router:
        await memory.publish("in", Message())
        await until(lambda: memory.messages("poison"))
    assert published == []
    assert "have a handler copy" in memory.messages("poison")[0].metadata["reason_poisoned"]


async def test_kafka_refuses_and_is_served_by_a_copying_handler(
    kafka_url, redis_url, topic, reader
):
    async def copy(message: Message):
        return message.copy()

    async with from_url(kafka_url, create_topics=True) as kafka, from_url(redis_url) as redis:
        with pytest.raises(ArgumentError, match="have a handler copy"):
            await kafka.publish(topic, Message(delay=60))
        router = reader(kafka)
        router.add_handler("copy", copy, topic=topic, subscriber=redis, publish_to=topic)
        async with router:
            began = time.time()
            await redis.publish(topic, Message("1", delay=0.5))
            await until(lambda: router.got, 60)
    assert numbers(router.got) == [1]
    assert router.got[0].published_at >= began + 0.499
