"""Delayed messages in SQL, where they pass through the outbox."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from headrace import Message
from tests.support.databases import connect, stored
from tests.support.messages import numbered, numbers

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


async def commit(url, bus, topic, *messages):
    with closing(connect(url)) as connection:
        connection.execute("BEGIN")
        await bus.publish_in(connection, topic, *messages)
        connection.execute("COMMIT")


async def test_a_replacement_counts_though_it_is_far_back_in_the_outbox(url, bus, topic):
    due = datetime.now(UTC) + timedelta(seconds=2)
    await bus.publish(topic, Message(uuid="moved", deliver_at=due))
    await commit(url, bus, topic, *numbered(2500), Message(uuid="moved", delay=3600))
    await anyio.sleep((due - datetime.now(UTC)).total_seconds() + 0.01)
    assert "moved" not in [message.uuid for message in await stored(bus, topic)]
    assert await bus.count_delayed(topic) == 1


async def test_a_long_outbox_joins_in_order_of_due_time(url, bus, topic):
    due, messages = datetime.now(UTC) + timedelta(seconds=2), numbered(2500)
    for number, message in enumerate(messages):
        message.deliver_at = due - timedelta(microseconds=10 * number)
    await commit(url, bus, topic, *messages)
    await anyio.sleep((due - datetime.now(UTC)).total_seconds() + 0.01)
    assert numbers(await stored(bus, topic)) == list(reversed(range(2500)))


async def test_every_message_of_a_large_publish_is_replaced(bus, topic):
    for delay in (3600, 0):
        await bus.publish(topic, *(Message(str(n), uuid=str(n), delay=delay) for n in range(123)))
    assert numbers(await stored(bus, topic)) == list(range(123))
    assert await bus.count_delayed(topic) == 0
