"""A group keeps its place, and its running calls, where it could easily lose them."""

import anyio
import pytest
from aiokafka import TopicPartition

from headrace import Message, Router
from tests.support.kafka_messages import fetch, numbered, numbers
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def test_an_offset_beyond_an_open_transaction_is_not_taken_for_a_lost_log(
    bus, others, topic, group
):
    await bus.publish(topic, *numbered(10))
    async with others.producer(transactional_id=group) as producer:
        await producer.begin_transaction()
        await producer.send_and_wait(topic, b"10")
        # As does a reset to the latest offset, or a client that reads uncommitted records.
        async with others.consumer(group_id=group) as earlier:
            earlier.assign([partition := TopicPartition(topic, 0)])
            await earlier.commit({partition: 11})
        async with bus.subscribe(topic, group=group) as subscription:
            await anyio.sleep(2.5)  # for two probes
            await producer.commit_transaction()
            await bus.publish(topic, *numbered(1, 11))
            assert numbers(await fetch(subscription, 1)) == [11]


async def test_a_call_gets_all_of_a_long_grace_though_records_arrive_meanwhile(
    connect, topic, group
):
    started, ended = anyio.Event(), []

    async def work(message: Message):
        if message.payload == b"0":
            started.set()
            try:
                await anyio.sleep(9)
            finally:
                ended.append(anyio.current_time())

    async with connect(timeout=1.5, rebalance_grace=20) as bus:
        await bus.publish(topic, *numbered(1))
        router = Router("r", bus, close_pubsubs=False)
        router.add_handler("h", work, topic=topic, group=group)
        async with router:
            await started.wait()
            began = anyio.current_time()
            async with bus.subscribe(topic, group=group):
                await bus.publish(topic, *numbered(1, 1))
                await until(lambda: ended)
    assert ended[0] - began > 8.5


async def test_a_member_takes_over_more_notes_than_one_commit_can_hold(
    connect, others, topic, group
):
    await others.create(topic, 300)
    note = "headrace/1 0" + " 1+1" * 990
    async with others.consumer(group_id=group) as earlier:
        earlier.assign(partitions := [TopicPartition(topic, n) for n in range(300)])
        for start in range(0, 300, 100):
            await earlier.commit(dict.fromkeys(partitions[start : start + 100], (0, note)))
    async with connect(timeout=20) as bus:
        await bus.publish(topic, *numbered(1))
        async with bus.subscribe(topic, group=group) as subscription:
            assert numbers(await fetch(subscription, 1)) == [0]
