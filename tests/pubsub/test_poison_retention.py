"""Retention keeps a poison entry until it is resolved, whichever process trims."""

import anyio
import pytest

from headrace import Message, Reject, Router
from headrace.middlewares import PoisonQueue
from headrace.pubsub import from_url
from tests.support.messages import numbered, numbers
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio

RETENTION = 0.05


@pytest.fixture(params=["redis", "sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def bus(url, logs):
    async with from_url(url) as bus:
        yield bus


async def stored(bus, topic):
    return [message async for batch in bus.history(topic) for message in batch]


def entries(count, start=0, topic="orders"):
    """As Go's Watermill writes them, with no `PoisonQueue` of ours that could tell the backend."""
    messages = numbered(count, start)
    for message in messages:
        message.metadata.update(topic_poisoned=topic, reason_poisoned="no")
    return messages


async def resolve(bus, topic, messages):
    for message in messages:
        at = round(message.published_at * 1000)
        mark = {"id": bus.position_of(message), "poisoned_at_ms": at, "action": "dropped"}
        await bus.publish(f"{topic}.resolved", Message.of(mark))


async def trim(bus, *topics):
    await anyio.sleep(RETENTION)
    for topic in topics:
        await bus.trim(topic, RETENTION / 2)


async def test_entries_outlast_retention_though_a_group_has_acked_them(url, bus, topic):
    async def refuse(_: bytes):
        raise Reject("no")

    async def only_entries_are_left():
        return numbers(await stored(bus, poison))[:3] == [0, 1, 2]

    poison = f"{topic}.dead"
    await bus.publish(poison, *numbered(2, 100))
    router = Router("test", from_url(url, retention=RETENTION))
    router.add_handler("h", refuse, topic=topic, middlewares=[PoisonQueue(poison, max_attempts=1)])
    router.add_handler("alert", lambda _: None, topic=poison, group="g")
    async with router:
        await bus.publish(topic, *numbered(3, keys=1))
        await until(lambda: router.handlers["alert"].stats().acked == 5)
        await drained(bus, poison, "g")
        await trim(bus, poison)
        assert await only_entries_are_left()


async def test_a_process_that_knows_no_poison_queue_spares_them(url, bus, topic):
    await bus.publish(topic, *entries(3))
    await anyio.sleep(2 * RETENTION)
    async with from_url(url, retention=RETENTION) as other:
        await other.publish(topic, Message("3"))
        await trim(other, topic)
    assert numbers(await stored(bus, topic)) == [0, 1, 2, 3]


async def test_resolved_entries_go_and_their_marks_last_as_long_as_they_do(bus, topic):
    marks = f"{topic}.resolved"
    for entry in entries(3):
        await bus.publish(topic, entry)
        await anyio.sleep(0.005)
    first, second, third = await stored(bus, topic)
    await resolve(bus, topic, [first, third])
    await trim(bus, marks, topic, marks)
    assert (numbers(await stored(bus, topic)), len(await stored(bus, marks))) == ([1, 2], 2)
    await resolve(bus, topic, [second])
    await trim(bus, marks, topic, marks)
    assert (await stored(bus, topic), await stored(bus, marks)) == ([], [])


async def test_an_entry_behind_many_other_messages_is_found(bus, topic):
    await bus.publish(topic, *numbered(4500))
    await anyio.sleep(0.005)
    await bus.publish(topic, *entries(1, 4500))
    await trim(bus, topic)
    assert numbers(await stored(bus, topic)) == [4500]


async def test_a_message_that_was_put_back_on_its_topic_is_trimmed(bus, topic):
    await bus.publish(topic, *entries(2, topic=topic))
    await trim(bus, topic)
    assert await stored(bus, topic) == []
