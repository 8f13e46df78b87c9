"""Moving the memory backend's clock, as users' tests do."""

from datetime import timedelta

import anyio
import pytest

from headrace import Backoff, Message, RetryLater, Router, consume
from headrace.pubsub import from_url
from tests.support.messages import numbers

pytestmark = pytest.mark.anyio


async def test_join_skips_a_delayed_message_until_the_clock_reaches_it(memory, topic, reader):
    async with reader(memory) as router:
        await memory.publish(topic, Message("1", delay=timedelta(minutes=30)))
        await memory.advance(timedelta(minutes=29))
        await memory.join()
        assert router.got == []
        await memory.advance(60)
        await memory.join()
        assert numbers(router.got) == [1]


async def test_the_clock_stops_at_each_retry_and_each_knock_on_delay(memory):
    calls = []

    async def pay(message: Message):
        calls.append(message.attempt)
        if len(calls) == 1:
            raise RetryLater(600)
        if message.attempt < 3:
            raise ValueError
        return Message(delay=100)

    router = Router("app", memory)
    router.add_handler("h", pay, topic="in", publish_to="out", redelivery=Backoff(60, 600, 10, 0))
    async with router:
        await memory.publish("in", Message())
        await memory.advance(600 + 60 + 590)
        assert calls == [1, 1, 2]
        await memory.advance(10 + 100)
        await memory.join()
    assert (calls, len(memory.messages("out"))) == ([1, 1, 2, 3], 1)


async def test_join_still_waits_for_a_long_retry(memory):
    async def put_off(_: bytes):
        raise RetryLater(3600)

    router = Router("app", memory)
    router.add_handler("h", put_off, topic="in")
    async with router:
        await memory.publish("in", Message())
        with anyio.move_on_after(0.1) as waiting:
            await memory.join()
    assert waiting.cancelled_caught


@pytest.mark.slow
async def test_the_clock_goes_on_without_a_reader_that_does_not_ack(memory):
    async with consume(memory, "t", group="g") as messages:
        await memory.publish("t", Message("1", delay=10), Message("2", delay=20))
        await memory.advance(20)
        assert numbers([await anext(messages), await anext(messages)]) == [1, 2]


async def test_a_full_topic_keeps_what_is_due_until_it_has_room(topic, reader, logs):
    bus = from_url("memory://", capacity=2)
    async with reader(bus) as router:
        await bus.publish(topic, *(Message(str(n), delay=60) for n in range(20)))
        await bus.advance(60)
        await bus.join()
    assert numbers(router.got) == list(range(20))


@pytest.mark.slow
async def test_the_clock_goes_on_without_a_message_that_keeps_failing(memory):
    async def fail(_: bytes):
        raise ValueError

    router = Router("app", memory)
    router.add_handler("h", fail, topic="in", redelivery=Backoff(0.2, 0.2))
    async with router:
        await memory.publish("in", Message())
        with anyio.fail_after(6):
            await memory.advance(60)


@pytest.mark.slow
async def test_the_clock_waits_only_once_for_a_reader_that_is_stuck(memory, topic, reader):
    async with memory.subscribe("stuck", group="g"), reader(memory) as router:
        await memory.publish("stuck", Message())
        await memory.publish(topic, *(Message(str(n), delay=60 * n) for n in range(50)))
        with anyio.fail_after(6):
            await memory.advance(3600)
    assert numbers(router.got) == list(range(50))


async def test_the_clock_never_goes_back_when_two_tasks_move_it(memory):
    await memory.publish("t", Message(delay=1000))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(memory.advance, 1000)
        tasks.start_soon(memory.advance, 1)
    assert len(memory.messages("t")) == 1
