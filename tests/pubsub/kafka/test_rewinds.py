"""Offsets that come to stand for other records: a topic that is made again, or a truncated log."""

import shutil

import anyio
import pytest
from aiokafka import TopicPartition

from headrace import Router
from headrace.backend import retry
from headrace.pubsub import from_url
from tests.support.kafka_messages import fetch, numbered, numbers
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio


async def fetch_through_errors(subscription, count):
    messages = []
    while len(messages) < count:
        messages += await retry(lambda: fetch(subscription, 1), lambda *_: None)
    return messages


@pytest.mark.parametrize(("start", "refill"), [(None, 2000), ("latest", 2000), (None, 500)])
async def test_a_commit_for_a_deleted_topic_skips_nothing_of_the_new_one(
    bus, others, topic, group, start, refill
):
    await bus.publish(topic, *numbered(600))
    async with bus.subscribe(topic, group=group) as subscription:
        await subscription.commit((await fetch(subscription, 600))[:500])
    late_commit = await others.admin.list_consumer_group_offsets(group)
    await others.make_again(topic)
    await bus.publish(topic, *numbered(refill, 1000))
    async with others.consumer(group_id=group) as late:
        late.assign([TopicPartition(topic, 0)])
        await late.commit(late_commit)
    assert (await bus.backlog(topic, group)).waiting == refill
    async with bus.subscribe(topic, group=group, start=start) as subscription:
        assert numbers(await fetch(subscription, refill)) == list(range(1000, 1000 + refill))


async def test_a_busy_member_that_stops_just_after_its_topic_is_made_again_loses_nothing(
    connect, others, topic, group
):
    def replica(pause):
        async def handle(number: int) -> None:
            await anyio.sleep(pause)
            seen.add(number)

        router = Router("r", bus, close_pubsubs=False)
        router.add_handler("h", handle, topic=topic, group=group, concurrency=8)
        return router

    seen = set()
    await others.create(topic)
    async with connect(create_topics=False) as bus:
        await bus.publish(topic, *numbered(3000))
        async with replica(0.02):
            await until(lambda: len(seen) > 200)
            await others.make_again(topic)
            await anyio.sleep(0.2)
        await bus.publish(topic, *numbered(2000, 10_000))
        async with replica(0):
            await drained(bus, topic, group)
    assert seen >= set(range(10_000, 12_000))


@pytest.mark.parametrize(("private", "refill"), [(False, 20), (True, 20), (False, 5)])
async def test_a_reader_gets_all_of_a_topic_that_is_made_again_and_refilled_at_once(
    bus, others, topic, group, private, refill
):
    await bus.publish(topic, *numbered(5))
    async with bus.subscribe(topic, group=None if private else group, start="earliest") as reader:
        old = await fetch(reader, 5)
        await anyio.sleep(0.1)
        await others.make_again(topic)
        await bus.publish(topic, *numbered(refill, 100))
        assert numbers(await fetch_through_errors(reader, refill)) == list(range(100, 100 + refill))
        await reader.commit(old)
    assert private or (await bus.backlog(topic, group)).waiting == refill


async def test_a_log_that_is_truncated_and_refilled_is_read_again_and_its_neighbour_is_not(
    own_kafka, topic, group, logs, tmp_path
):
    def restart(change):
        own_kafka.kill()
        change()
        own_kafka.start()

    log, intact = own_kafka.directory / "data" / f"{topic}-0", f"{topic}.intact"
    async with from_url(own_kafka.url, create_topics=True, timeout=30) as bus:
        await bus.publish(topic, *numbered(5))
        shutil.copytree(log, tmp_path / "backup")
        await bus.publish(topic, *numbered(5, 5))
        await bus.publish(intact, *numbered(10))
        for name in (topic, intact):
            async with bus.subscribe(name, group=group) as subscription:
                await subscription.commit(await fetch(subscription, 10))

    def restore():
        shutil.rmtree(log)
        shutil.copytree(tmp_path / "backup", log)

    await anyio.to_thread.run_sync(restart, restore)
    async with from_url(own_kafka.url, timeout=30) as bus:
        await bus.publish(topic, *numbered(8, 100))
        await bus.publish(intact, *numbered(1, 10))
        async with bus.subscribe(topic, group=group) as subscription:
            again = await fetch_through_errors(subscription, 13)
        async with bus.subscribe(intact, group=group) as subscription:
            assert numbers(await fetch_through_errors(subscription, 1)) == [10]
    assert numbers(again) == [*range(5), *range(100, 108)]
    assert len(lines(logs, "made again or truncated")) == 1
