"""What is committed, what comes back, and how partitions share a reader."""

import logging
from collections import Counter

import anyio
import pytest
from aiokafka import TopicPartition
from aiokafka.admin import NewPartitions, RecordsToDelete

from headrace import BrokerError, Message, PublishError, Router, consume
from headrace.backend import retry
from headrace.middlewares import PoisonQueue
from tests.support.kafka_messages import fetch, numbered, numbers
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio


async def test_the_commit_stops_at_an_unfinished_record_and_only_that_comes_back(
    bus, others, topic, group
):
    await bus.publish(topic, *numbered(11))
    async with bus.subscribe(topic, group=group) as subscription:
        messages = await fetch(subscription, 10)
        await subscription.commit(messages[:5] + messages[6:])
        assert await others.committed(topic, group) == 5
    async with bus.subscribe(topic, group=group) as subscription:
        messages = await fetch(subscription, 2)
        assert numbers(messages) == [5, 10]
        await subscription.commit(messages)
    assert await others.committed(topic, group) == 11


async def test_only_a_new_group_is_said_to_read_its_topics_history(bus, topic, group, logs):
    await bus.publish(topic, *numbered(3))
    for _ in range(2):
        async with bus.subscribe(topic, group=group):
            pass
    assert [line["messages"] for line in lines(logs, "history")] == [3]


async def test_a_group_that_starts_at_the_end_says_how_much_it_skips(bus, topic, group, logs):
    for _ in range(2):
        await bus.publish(topic, *numbered(3))
        for _ in range(2):
            async with bus.subscribe(topic, group=group, start="latest"):
                pass
        await bus.delete_group(topic, group)  # as Kafka does after offsets.retention.minutes
    assert [line["skipped"] for line in lines(logs, "starts at the end")] == [3, 6]


async def test_an_idle_member_asks_less_and_less_often_and_still_gets_a_record(
    bus, topic, group, caplog
):
    caplog.set_level(logging.DEBUG, "aiokafka.conn")
    async with bus.subscribe(topic, group=group) as subscription:
        await until(lambda: "max_wait_time=1600" in caplog.text)
        assert caplog.text.count("FetchRequest") < 12
        await bus.publish(topic, *numbered(1))
        assert numbers(await fetch(subscription, 1)) == [0]


async def test_a_poison_topic_is_made_to_keep_its_entries_or_is_said_not_to(
    bus, others, topic, logs
):
    await bus.publish(f"{topic}.a", Message(metadata={"topic_poisoned": topic}))
    await bus.publish(f"{topic}.a.resolved", Message())
    await others.create(f"{topic}.expiring", config={"retention.ms": "60000"})
    for name in ("a", "a.resolved", "missing", "expiring"):
        await bus.check_topic(f"{topic}.{name}")
    assert [line["topic"] for line in lines(logs, "will delete")] == [f"{topic}.expiring"]


async def test_the_keys_of_one_partition_run_side_by_side_each_in_order(bus, topic, group):
    await bus.publish(topic, *numbered(200, keys=20))
    router, started, all_are_running = Router("r", bus, close_pubsubs=False), [], anyio.Event()

    @router.handler("h", topic=topic, group=group, concurrency=20)
    async def handle(number: int) -> None:
        started.append(number)
        if len(started) == 20:
            all_are_running.set()
        await all_are_running.wait()

    async with router:
        await drained(bus, topic, group)
    for key in range(20):
        assert [n for n in started if n % 20 == key] == list(range(key, 200, 20))


async def test_a_graceful_restart_repeats_nothing_though_one_key_was_stuck(bus, topic, group):
    await bus.publish(topic, *numbered(100, keys=10))
    async with consume(bus, topic, group=group) as messages:
        for _ in range(91):
            if (message := await anext(messages)).key != "key-0":
                message.ack()
    backlog = await bus.backlog(topic, group)
    assert (backlog.waiting, backlog.pending) == (10, 0)
    async with bus.subscribe(topic, group=group) as subscription:
        assert numbers(await fetch(subscription, 10)) == list(range(0, 100, 10))


async def test_a_busy_partition_does_not_starve_a_quiet_one(bus, others, topic, group):
    await others.create(topic, 2)
    async with others.producer() as producer:
        for _ in range(5000):
            await producer.send(topic, b"busy", b"one key", partition=0)
        router, seen = Router("r", bus), []

        @router.handler("h", topic=topic, group=group, concurrency=2)
        async def handle(text: str) -> None:
            seen.append(text)
            await anyio.sleep(0.02)

        async with router:
            await until(lambda: router.handlers["h"].stats().received >= 600)
            await producer.send_and_wait(topic, b"quiet", partition=1)
            await until(lambda: "quiet" in seen)
    assert seen.index("quiet") < 500


@pytest.mark.parametrize(("private", "prefetch"), [(False, None), (False, 10), (True, None)])
async def test_a_stuck_key_leaves_room_in_the_window_for_other_partitions(
    bus, others, topic, group, logs, private, prefetch
):
    await others.create(topic, 2)
    router, seen, release = Router("r", bus), Counter(), anyio.Event()

    async def handle(text: str) -> None:
        if text == "stuck":
            await release.wait()
        seen[text] += 1

    # A group would set the key aside, unless it is ordered by something that only the router knows.
    options = {"group": None if private else group, "start": "earliest", "prefetch": prefetch}
    options["order_by"] = lambda message: message.payload
    router.add_handler("h", handle, topic=topic, concurrency=2, **options)
    async with others.producer() as producer, router:
        for _ in range(1500):
            await producer.send(topic, b"stuck", b"one key", partition=0)
        await until(lambda: lines(logs, "partition stalled"))
        for _ in range(100):
            await producer.send(topic, b"later", partition=1)
        await until(lambda: seen["later"] == 100)
        release.set()
        await until(lambda: seen["stuck"] == 1500)


async def test_backlog_tells_waiting_from_pending_and_gives_the_oldest_age(
    bus, others, topic, group
):
    await others.create(topic, 2)
    async with others.producer() as producer:
        for number in range(10):
            await producer.send(topic, b"", partition=number % 2, timestamp_ms=1000)
    async with bus.subscribe(topic, group=group) as subscription:
        await subscription.commit((await fetch(subscription, 4))[:1])
        backlog = await bus.backlog(topic, group)
    assert (backlog.waiting, backlog.pending) == (6, 3)
    assert backlog.oldest_age > 10**9


async def test_records_deleted_before_they_were_read_are_reported(bus, others, topic, group, logs):
    async with bus.subscribe(topic, group=group):
        pass
    await bus.publish(topic, *numbered(10))
    await others.admin.delete_records({TopicPartition(topic, 0): RecordsToDelete(6)})
    assert (await bus.backlog(topic, group)).waiting == 4
    async with bus.subscribe(topic, group=group) as subscription:
        assert numbers(await fetch(subscription, 4)) == [6, 7, 8, 9]
    assert lines(logs, "deleted before they were read")


async def test_a_new_partition_is_read_from_its_start(bus, others, topic, group):
    async with (
        bus.subscribe(topic, group=group, start="latest") as member,
        bus.subscribe(topic) as private,
    ):
        await others.admin.create_partitions({topic: NewPartitions(2)})

        async def has_two_partitions():
            return len((await others.admin.describe_topics([topic]))[0]["partitions"]) == 2

        await until(has_two_partitions)
        async with others.producer() as producer:
            await producer.send_and_wait(topic, b"1", partition=1)
        assert numbers(await fetch(member, 1)) == numbers(await fetch(private, 1)) == [1]


async def test_a_missing_topic_is_named(connect, others, topic, group):
    async with connect(create_topics=False) as bus:
        with pytest.raises(PublishError, match=f"no topic '{topic}'.*create_topics") as raised:
            await bus.publish(topic, Message())
        assert not raised.value.permanent
        router = Router("r", bus)
        router.add_handler("h", lambda message: None, topic=topic, group=group)
        with pytest.raises(BrokerError, match=f"no topic '{topic}'"):
            await router.run()
    assert topic not in await others.admin.list_topics()


async def test_a_topic_that_cannot_be_created_gives_the_brokers_reason(bus, topic):
    await bus.publish(f"{topic}.a", Message())
    with pytest.raises(PublishError, match="collides"):
        await bus.publish(f"{topic}_a", Message())


async def test_a_deleted_topic_is_a_visible_wait_and_is_then_read_from_its_start(
    connect, others, topic, group, logs
):
    await others.create(topic)
    async with connect(create_topics=False) as bus:
        router, seen = Router("r", bus), []

        @router.handler("h", topic=topic, group=group)
        async def handle(number: int) -> None:
            seen.append(number)

        async with router:
            await bus.publish(topic, *numbered(3))
            await drained(bus, topic, group)
            await others.admin.delete_topics([topic])
            await until(lambda: router.handlers["h"].state == "reconnecting")
            assert any(topic in line["error"] for line in lines(logs, "fetch failed"))
            await others.create(topic)
            await bus.publish(topic, *numbered(5, 3))
            await until(lambda: len(seen) == 8)
            await drained(bus, topic, group)
    assert seen == list(range(8))


async def test_a_topic_that_is_made_again_and_refilled_under_a_slow_reader_is_all_read(
    bus, others, topic, group, logs
):
    await bus.publish(topic, *(Message(bytes(10_000)) for _ in range(1000)))
    async with bus.subscribe(topic, group=group) as subscription:
        await subscription.commit(await fetch(subscription, 300))
        await others.admin.delete_topics([topic])
        await others.create(topic)
        await until(lambda: lines(logs, "topic was deleted") or lines(logs, "made again"))
        await bus.publish(topic, *numbered(4000))
        first = await retry(lambda: fetch(subscription, 1), lambda *_: None)
        assert numbers(first + await fetch(subscription, 3999)) == list(range(4000))


async def test_a_missing_poison_topic_fails_the_start(connect, others, topic, group):
    await others.create(topic)
    router = Router("r", connect(create_topics=False))
    router.add_middleware(PoisonQueue(f"{topic}.posion", max_attempts=3))
    router.add_handler("h", lambda message: None, topic=topic, group=group)
    with pytest.raises(BrokerError, match=f"no topic '{topic}.posion'"):
        await router.run()


async def test_a_member_that_rebalanced_while_its_topic_was_gone_gets_it_back(
    connect, others, topic, group, logs
):
    await others.create(topic)
    async with connect(create_topics=False) as bus:
        await others.create(other := f"{topic}.other")
        router, seen = Router("r", bus), []

        async def handle(number: int) -> None:
            seen.append(number)

        async with bus.subscribe(other, group=group):  # The first to join leads the group.
            handler = router.add_handler("h", handle, topic=topic, group=group)
            async with router:
                await others.admin.delete_topics([topic])
                await until(lambda: handler.state == "reconnecting")
                async with bus.subscribe(other, group=group):
                    await others.create(topic)
                    await bus.publish(topic, *numbered(3))
                    await until(lambda: seen == [0, 1, 2])


@pytest.mark.parametrize(("offset", "keeps_note"), [(2, True), (7, True), (5, False)])
async def test_resetting_a_groups_offsets_repeats_what_was_finished(
    bus, others, topic, group, offset, keeps_note
):
    await bus.publish(topic, *numbered(10))
    async with bus.subscribe(topic, group=group) as subscription:
        await subscription.commit([m for m in await fetch(subscription, 10) if m.payload != b"5"])
    [(partition, mark)] = (await others.admin.list_consumer_group_offsets(group)).items()
    assert mark.metadata.startswith("headrace/3 5 ")
    async with others.consumer(group_id=group) as operator:
        operator.assign([partition])
        await operator.commit({partition: (offset, mark.metadata if keeps_note else "")})
    async with bus.subscribe(topic, group=group) as subscription:
        assert numbers(await fetch(subscription, 10 - offset)) == list(range(offset, 10))


async def test_an_offset_past_the_end_goes_back_to_the_start(bus, others, topic, group, logs):
    await bus.publish(topic, *numbered(3))
    async with others.consumer(group_id=group) as operator:
        operator.assign([partition := TopicPartition(topic, 0)])
        await operator.commit({partition: 100})
    async with bus.subscribe(topic, group=group) as subscription:
        await subscription.commit(await fetch(subscription, 3))
    assert await others.committed(topic, group) == 3
    assert lines(logs, "made again or truncated")


async def test_deleting_a_group_spares_its_other_topics_and_needs_it_stopped(bus, topic, group):
    other = f"{topic}.other"
    async with bus.subscribe(topic, group=group), bus.subscribe(other, group=group):
        with pytest.raises(BrokerError, match="stop its members first"):
            await bus.delete_group(topic, group)
    await bus.delete_group(topic, group)
    groups = await bus.topics()
    assert (groups[topic], groups[other]) == ([], [group])
    assert "__consumer_offsets" not in groups
