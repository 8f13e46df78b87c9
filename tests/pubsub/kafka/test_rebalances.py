"""Members that come and go, in one process."""

from collections import Counter
from contextlib import asynccontextmanager

import anyio
import pytest
from aiokafka.coordinator.assignors.range import RangePartitionAssignor

from headrace import BrokerError, Message, Router
from tests.support.kafka_messages import fetch, numbered
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def member(connect, topic, group):
    @asynccontextmanager
    async def run(handle, *, concurrency=1, prefetch=None, **options):
        router = Router("r", connect(**options))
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

    enough = anyio.Event()
    async with member(handle, concurrency=16), anyio.create_task_group() as tasks:
        tasks.start_soon(keep_publishing)
        for _ in range(2):
            async with member(handle, concurrency=16) as one, member(handle) as other:
                await until(lambda: one.stats().acked > 100 and other.stats().acked > 5)
        enough.set()
        await until(lambda: len(calls) >= sent)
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
