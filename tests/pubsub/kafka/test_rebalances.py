"""Members that come and go, in one process."""

import time
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest
from aiokafka.admin import NewPartitions
from aiokafka.coordinator.assignors.range import RangePartitionAssignor

from headrace import BrokerError, Message, RetryLater, Router
from tests.support.kafka_messages import fetch, numbered
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def member(connect, topic, group):
    @asynccontextmanager
    async def run(handle, *, concurrency=1, prefetch=None, close_timeout=30, **options):
        router = Router("r", connect(**options), close_timeout=close_timeout)
        handler = router.add_handler(
            "h", handle, topic=topic, group=group, concurrency=concurrency, prefetch=prefetch
        )
        async with router:
            yield handler

    return run


async def test_members_that_join_and_leave_under_load_lose_and_repeat_nothing(
    bus, others, member, topic, group
):
    await others.create(topic, 6)
    calls, finished, sent = [], Counter(), 0

    async def handle(message: Message) -> None:
        calls.append((int(message.payload), finished[message.key]))
        await anyio.sleep(0.01)
        finished[message.key] += 1

    async def keep_publishing():
        nonlocal sent
        while not enough.is_set():
            await bus.publish(topic, *numbered(50, sent, keys=50))
            sent += 50
            await until(lambda: sent - len(calls) < 500)  # noqa: B023

    # A session that a busy machine could outlast would rightly have messages repeated.
    replica = partial(member, handle, session_timeout=60, heartbeat_interval_ms=300)
    enough = anyio.Event()
    async with replica(concurrency=16):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_publishing)
            for _ in range(2):
                async with replica(concurrency=16) as one, replica() as other:
                    await until(lambda: one.stats().acked > 100 and other.stats().acked > 5)
            enough.set()
        await drained(bus, topic, group)
    # Each message began once, when all the earlier ones of its key had finished.
    assert sorted(calls) == [(number, number // 50) for number in range(sent)]


async def test_no_buffered_record_starts_once_its_partition_is_revoked(
    bus, member, topic, group, logs
):
    await bus.publish(topic, *numbered(10, keys=1))
    started, release = [], anyio.Event()

    async def handle(number: int) -> None:
        started.append((number, len(lines(logs, "partitions assigned"))))
        await release.wait()

    async def join():
        async with member(handle):
            await drained(bus, topic, group)

    async with member(handle, concurrency=2) as first, anyio.create_task_group() as tasks:
        await until(lambda: first.stats().waiting == 9)
        tasks.start_soon(join)
        await until(lambda: first.stats().waiting == 0)
        release.set()
    assert [number for number, _ in started] == list(range(10))
    assert all(assignments > 1 for _, assignments in started[1:])


async def test_the_ack_of_a_call_that_outlasted_a_rebalance_is_ignored(
    bus, others, member, topic, group, logs
):
    await bus.publish(topic, *numbered(3))
    calls, releases = [], [anyio.Event(), anyio.Event()]

    async def handle(number: int) -> None:
        calls.append(number)
        if number == 0:
            await releases[calls.count(0) - 1].wait()

    async with member(handle, concurrency=4, rebalance_grace=0.05) as handler:
        await until(lambda: len(calls) == 3)
        async with bus.subscribe(topic, group=group):
            pass
        await until(lambda: calls.count(0) == 2)
        assert lines(logs, "outlasted a rebalance")
        releases[0].set()
        await until(lambda: handler.stats().running == 1)
        await bus.publish(topic, *numbered(1, 3))
        await until(lambda: 3 in calls)
        assert await others.committed(topic, group) == 0
        releases[1].set()
        await drained(bus, topic, group)
    assert Counter(calls) == {0: 2, 1: 1, 2: 1, 3: 1}


async def test_a_call_is_cancelled_before_its_key_goes_on_with_another_member(
    bus, member, topic, group
):
    await bus.publish(topic, *numbered(2, keys=1))
    events = []

    async def hang(number: int) -> None:
        events.append(f"began {number}")
        try:
            await (anyio.sleep_forever() if len(events) == 1 else anyio.sleep(0))
        finally:
            events.append(f"ended {number}")

    async with member(hang, rebalance_grace=0.1) as first:
        await until(lambda: events)
        async with member(hang):
            await drained(bus, topic, group)
        assert first.stats().nacked == 0
    assert events == ["began 0", "ended 0", "began 0", "ended 0", "began 1", "ended 1"]


async def test_a_blocked_event_loop_keeps_its_partitions(bus, member, topic, group, logs):
    calls = []

    async def block(number: int) -> None:
        calls.append(number)
        time.sleep(0 if number else 6)

    async with member(block, session_timeout=2.0):
        await bus.publish(topic, *numbered(3, keys=1))
        await drained(bus, topic, group)
    assert (calls, len(lines(logs, "partitions assigned"))) == ([0, 1, 2], 1)


async def test_a_static_member_restarts_without_a_rebalance_and_sees_new_partitions(
    bus, others, member, topic, group, logs
):
    async def handle(message: Message) -> None:
        pass

    def assigned():
        return [line["partitions"] for line in lines(logs, "partitions assigned")]

    await others.create(topic, 2)
    options = {"session_timeout": 30, "heartbeat_interval_ms": 100}
    async with member(handle, group_instance_id="a", **options) as leader:
        async with member(handle, group_instance_id="b", **options):
            await until(lambda: len(assigned()) == 3)
            leader.stop()
            await leader.wait_stopped()
            async with member(handle, group_instance_id="a", **options):
                await bus.publish(topic, *numbered(2))
                await drained(bus, topic, group)
                assert assigned()[3:] == [[0]]
                await others.admin.create_partitions({topic: NewPartitions(4)})
                await until(lambda: sorted(assigned()[-2:]) == [[0, 1], [2, 3]])


async def test_a_member_that_stops_in_the_middle_of_a_rebalance_leaves_the_group(
    bus, connect, others, member, topic, group
):
    async def members():
        [answer] = await others.admin.describe_consumer_groups([group])
        return len(answer.to_object()["groups"][0]["members"])

    async def has_two_members():
        return await members() == 2

    async def hang(message: Message) -> None:
        await release.wait()

    await bus.publish(topic, Message())
    release = anyio.Event()
    async with member(hang) as first:
        await until(lambda: first.stats().running)
        async with connect(session_timeout=300) as second:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(second.subscribe(topic, group=group).__aenter__)
                await until(has_two_members)
                tasks.cancel_scope.cancel()
            release.set()
        assert await members() == 1


async def test_a_call_that_lasts_three_sessions_with_the_window_full_keeps_its_partition(
    bus, member, topic, group, logs
):
    calls = []

    async def handle(number: int) -> None:
        calls.append(number)
        if number == 0:
            await anyio.sleep(4.5)

    options = {"prefetch": 2, "session_timeout": 1.5}
    async with member(handle, **options), member(handle, **options):
        await until(lambda: len(lines(logs, "partitions assigned")) == 3)
        await bus.publish(topic, *numbered(10, keys=1))
        await drained(bus, topic, group)
        assert len(lines(logs, "partitions assigned")) == 3
    assert calls == list(range(10))


async def test_a_member_without_a_partition_takes_over_when_the_other_stops(
    bus, member, topic, group
):
    async def handle(message: Message) -> None:
        pass

    async with member(handle) as one, member(handle) as other:
        await bus.publish(topic, *numbered(5))
        await drained(bus, topic, group)
        active, standby = (one, other) if one.stats().acked else (other, one)
        assert standby.stats().received == 0
        active.stop()
        await active.wait_stopped()
        await bus.publish(topic, *numbered(5))
        await until(lambda: standby.stats().acked == 5)


@pytest.mark.parametrize("leader", ["ours", "theirs"])
async def test_a_group_can_be_shared_with_another_client(bus, others, topic, group, leader):
    await others.create(topic, 2)
    ours = bus.subscribe(topic, group=group)
    theirs = others.consumer(
        topic,
        group_id=group,
        partition_assignment_strategy=[RangePartitionAssignor],
        heartbeat_interval_ms=100,
    )
    first, second = (ours, theirs) if leader == "ours" else (theirs, ours)
    async with first as one, second as other:
        await until(lambda: len(theirs.assignment()) == 1)
        await bus.publish(topic, *numbered(2))
        [message] = await fetch(one if leader == "ours" else other, 1)
        assert {message.receipt.partition, (await theirs.getone()).partition} == {0, 1}


async def test_a_session_timeout_that_the_broker_forbids_fails_the_start(connect, topic, group):
    async with connect(session_timeout=0.01) as bus:
        with pytest.raises(BrokerError, match="set session_timeout between"):
            async with bus.subscribe(topic, group=group):
                pass


async def test_a_rebalance_waits_for_a_call_for_as_long_as_a_close_would(bus, member, topic, group):
    await bus.publish(topic, *numbered(2, keys=1))
    events = []

    def handle(number: int) -> None:
        events.append(f"began {number}")
        time.sleep(11.5 if len(events) == 1 else 0)
        events.append(f"ended {number}")

    async with member(handle, close_timeout=60):
        await until(lambda: events)
        async with member(handle):
            await drained(bus, topic, group)
    assert events == ["began 0", "ended 0", "began 1", "ended 1"]


@pytest.mark.parametrize(("keys", "fails"), [(40, False), (0, False), (40, True)])
async def test_calls_that_are_put_off_during_a_rebalance_keep_their_due_times(
    bus, others, member, topic, group, keys, fails
):
    await bus.publish(topic, *numbered(40, keys=keys))
    calls, revoked = Counter(), anyio.Event()

    async def handle(number: int, message: Message) -> None:
        calls[number] += 1
        if number < 40:
            await revoked.wait()
            await anyio.sleep(number / 500)
            if not fails:
                raise RetryLater(3600)
            message.nack(3600)

    async def join():
        async with member(handle):
            await bus.publish(topic, Message("100"))
            await until(lambda: calls[100])

    async def is_rebalancing():
        [answer] = await others.admin.describe_consumer_groups([group])
        return answer.to_object()["groups"][0]["state"] == "PreparingRebalance"

    async with member(handle, concurrency=40), anyio.create_task_group() as tasks:
        await until(lambda: len(calls) == 40)
        tasks.start_soon(join)
        await until(is_rebalancing)
        await anyio.sleep(0.7)  # for two heartbeats
        revoked.set()
    assert max(calls.values()) == 1
    assert len(await bus.stuck(topic, group)) == 40
