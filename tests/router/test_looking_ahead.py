"""A call may handle the messages that wait behind its own."""

import pytest

from headrace import Backoff, Message, Router
from headrace.lowlevel import delivery_of
from headrace.middlewares import PoisonQueue
from headrace.pubsub import from_url
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


async def test_included_messages_are_acked_with_the_one_that_was_called_and_not_before():
    router, calls = Router("test", bus := from_url("memory://")), []

    @router.handler("threes", topic="t", group="g", concurrency=4, redelivery=Backoff(initial=0))
    async def in_threes(message: Message) -> None:
        delivery = delivery_of(message)
        await until(lambda: len(delivery.behind()) >= 2)
        calls.append(b"".join(each.payload for each in [message, *delivery.behind()[:2]]))
        delivery.includes = 2
        if len(calls) == 1:
            raise ConnectionError

    async with router:
        await bus.publish("t", *(Message(letter, key="k") for letter in "abcdef"))
        await drained(bus, "t", "g")
    assert calls == [b"abc", b"abc", b"def"]
    assert router.handlers["threes"].stats().acked == 6


@pytest.mark.parametrize("ends_by", ["poison", "a later call"])
async def test_a_failed_call_includes_nothing(ends_by):
    router, alone = Router("test", bus := from_url("memory://")), []
    router.add_middleware(PoisonQueue("poison", max_attempts=1 if ends_by == "poison" else 5))
    await bus.publish("t", *(Message(letter, key="k") for letter in "abc"))

    @router.handler("work", topic="t", group="g", concurrency=4, redelivery=Backoff(initial=0))
    async def work(message: Message) -> None:
        if message.payload == b"a" and message.attempt == 1:
            await until(lambda: len(delivery_of(message).behind()) == 2)
            delivery_of(message).includes = 2
            raise ConnectionError
        alone.append(message.payload)

    async with router:
        await drained(bus, "t", "g")
    assert alone[-2:] == [b"b", b"c"]
