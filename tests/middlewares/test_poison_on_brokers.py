import random

import anyio
import pytest

from headrace import Message, Router, consume
from headrace.middlewares import PoisonQueue
from headrace.pubsub import from_url
from tests.middlewares.functions import AT_ONCE
from tests.support.waiting import drained, lines

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("broker", ["redis", "kafka"])
async def test_the_entry_is_stored_whole_and_its_key_moves_on(broker, request, topic, logs):
    options = {"create_topics": True} if broker == "kafka" else {}
    bus = from_url(request.getfixturevalue(f"{broker}_url"), **options)
    router, poison, handled = Router(topic, bus), f"{topic}.poison", []
    router.add_middleware(PoisonQueue(poison, max_attempts=2, max_deliveries=3))

    @router.handler("work", topic=topic, redelivery=AT_ONCE)
    async def work(payload: bytes) -> None:
        handled.append(payload.decode())

    bad = Message(b"\xff", uuid="u", key="k", metadata={"a": "b"})
    async with router:
        await bus.publish(topic, bad, Message("good", key="k"))
        await drained(bus, topic, f"{topic}.work", timeout=60)
        async with consume(bus, poison, start="earliest") as entries:
            with anyio.fail_after(60):
                entry = await anext(entries)

    assert handled == ["good"]
    assert (entry.payload, entry.uuid, entry.key) == (b"\xff", "u", "k")
    expected = {"a": "b", "attempts_poisoned": "2", "group_poisoned": f"{topic}.work"}
    assert expected.items() <= entry.metadata.items()
    assert bool(lines(logs, "max_deliveries has no effect")) is (broker == "kafka")


async def test_a_message_near_the_size_limit_is_poisoned_without_its_traceback(kafka_url, topic):
    bus = from_url(kafka_url, create_topics=True)
    router, poison = Router(topic, bus), f"{topic}.poison"
    router.add_middleware(PoisonQueue(poison, max_attempts=1))

    @router.handler("work", topic=topic)
    async def work(payload: bytes) -> None:
        raise ValueError("why " * 1000)

    payload = random.Random(1).randbytes(2**20 - 1000)
    async with router, consume(bus, poison, start="earliest") as entries:
        await bus.publish(topic, Message(payload))
        with anyio.fail_after(60):
            entry = await anext(entries)

    assert entry.payload == payload
    assert entry.metadata["reason_poisoned"] == ("ValueError: " + "why " * 22)
    assert "traceback_poisoned" not in entry.metadata
