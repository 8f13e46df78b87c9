"""The notes that release 0.1 committed, in versions 1 and 2."""

import json
from pathlib import Path

import pytest
from aiokafka import TopicPartition

from headrace import Message
from headrace.pubsub import from_url
from tests.support.kafka_clients import OtherClients
from tests.support.kafka_messages import fetch, numbers

pytestmark = pytest.mark.anyio

STORED = json.loads(Path(__file__).with_name("kafka_notes.json").read_text())


@pytest.fixture
async def restore(kafka_url, topic):
    async def restore(name):
        keys = enumerate(STORED["keys"])
        await bus.publish(topic, *(Message(str(number), key=key) for number, key in keys))
        async with OtherClients(kafka_url) as others, others.consumer(group_id=topic) as release:
            release.assign([partition := TopicPartition(topic, 0)])
            await release.commit({partition: tuple(STORED[name])})
        return bus

    async with from_url(kafka_url, create_topics=True) as bus:
        yield restore


async def test_what_was_finished_above_the_offset_stays_finished(restore, topic):
    bus = await restore("finished")
    for _ in range(2):  # The first reader rewrites the note.
        assert (await bus.backlog(topic, topic)).waiting == 4
        async with bus.subscribe(topic, group=topic) as subscription:
            assert numbers(await fetch(subscription, 4)) == [2, 5, 6, 9]


async def test_keys_that_waited_keep_their_attempts_due_times_and_errors(restore, topic):
    bus = await restore("waiting")
    for _ in range(2):
        stuck = {each.position: each for each in await bus.stuck(topic, topic)}
        assert {at: (s.key, s.attempts, s.error, s.behind) for at, s in stuck.items()} == {
            "0-1": ("b", 1, "ValueError: нет 100%", 2),
            "0-2": (None, 0, None, 0),
        }
        assert all(each.due_in > 10**8 for each in stuck.values())
        async with bus.subscribe(topic, group=topic):
            pass
    assert await bus.retry_now(topic, topic, "0-1")
    async with bus.subscribe(topic, group=topic) as subscription:
        for expected in ([1], [5, 9]):
            await subscription.commit(messages := await fetch(subscription, len(expected)))
            assert numbers(messages) == expected
