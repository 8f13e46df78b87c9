"""Order across replicas, leases and delivery counts, on RabbitMQ and NATS."""

import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest

from headrace import ArgumentError, Backoff, Message, Requester, Router, consume
from headrace.jobs import JobQueue
from headrace.middlewares import Reply
from tests.support.messages import numbered
from tests.support.waiting import drained, until

pytestmark = [pytest.mark.anyio, pytest.mark.broker]


def replica(bus, topic, function, **options):
    router = Router("replica", bus, close_pubsubs=False)
    router.add_handler("work", function, topic=topic, group="g", **options)
    return router


async def test_deploys_keep_each_key_in_order_and_repeat_nothing(bus, topic):
    calls, counts, running, most = defaultdict(list), set(), 0, 0

    async def work(message: Message):
        nonlocal running, most
        most = max(most, running := running + 1)
        await anyio.sleep(0.002)
        running -= 1
        calls[message.key].append(int(message.payload))
        counts.add(message.deliveries)

    await bus.publish(topic, *numbered(1500, keys=10))
    for stop_at in (200, 500, 800, 1500):
        async with replica(bus, topic, work, concurrency=10):
            await until(lambda: sum(map(len, calls.values())) >= stop_at)  # noqa: B023

    assert calls == {f"k{k}": list(range(k, 1500, 10)) for k in range(10)}
    assert most > 5
    assert max(counts) <= 2


@pytest.mark.parametrize("fault", ["stall", "cut"])
async def test_a_standby_takes_over_in_order_after_the_calls_are_cancelled(
    bus, brief_bus, distant_bus, proxy, topic, fault
):
    events = []

    async def hang(message: Message):
        events.append("began")
        try:
            await anyio.sleep_forever()
        finally:
            events.append("cancelled")

    async def work(number: int):
        events.append(number)

    await bus.publish(topic, *numbered(50, keys=1))
    async with replica(distant_bus, topic, hang, prefetch=10):
        await until(lambda: events)
        async with replica(brief_bus, topic, work):
            await anyio.sleep(0.3)
            assert events == ["began"]
            proxy.stall()
            if fault == "cut":
                proxy.cut()
            await until(lambda: 49 in events)
        proxy.resume()

    assert events[:52] == ["began", "cancelled", *range(50)]


async def test_without_order_all_replicas_share_a_backlog(bus, topic):
    handled = Counter()

    def work_as(name):
        async def work(_: bytes):
            await anyio.sleep(0.05)
            handled[name] += 1

        return work

    await bus.publish(topic, *numbered(90, keys=1))
    async with AsyncExitStack() as replicas:
        for name in "abc":
            await replicas.enter_async_context(replica(bus, topic, work_as(name), order_by=None))
        await until(lambda: handled.total() >= 90)

    assert handled.total() == 90
    assert min(handled[name] for name in "abc") >= 10


async def test_a_group_can_change_its_order_by_and_keep_its_messages(bus, topic):
    await bus.publish(topic, *numbered(30, keys=30))
    seen = []
    for options in ({"order_by": None}, {}, {"order_by": None}):
        async with consume(bus, topic, group="g", **options) as messages:
            for _ in range(10):
                (message := await anext(messages)).ack()
                seen.append(int(message.payload))
    assert sorted(seen) == list(range(30))


async def test_a_call_may_outlast_the_lease_and_the_consumer_timeout(bus, brief_bus, topic):
    calls = []

    async def work(message: Message):
        await anyio.sleep(0 if calls else 4.5)
        calls.append((int(message.payload), message.deliveries))

    await bus.publish(topic, *numbered(3, keys=1))
    async with replica(brief_bus, topic, work), replica(brief_bus, topic, work):
        await until(lambda: len(calls) >= 3)
        await drained(bus, topic, "g")
    assert calls == [(0, 1), (1, 1), (2, 1)]


async def test_a_failing_key_holds_up_no_other_and_goes_on_in_order(bus, topic):
    calls = []

    async def work(message: Message):
        if message.payload == b"0" and message.attempt == 1:
            raise RuntimeError("not yet")
        calls.append(int(message.payload))

    await bus.publish(topic, *numbered(100, keys=2))
    async with replica(bus, topic, work, redelivery=Backoff(1.5, 1.5)):
        await until(lambda: len(calls) >= 100)
    assert calls == [*range(1, 100, 2), *range(0, 100, 2)]


async def test_clean_stops_neither_delete_a_message_nor_count_against_it(bus, topic):
    await bus.publish(topic, Message("survivor"))
    for _ in range(25):  # RabbitMQ's default limit is 20.
        async with bus.subscribe(topic, group="g") as member:
            with anyio.fail_after(20):
                [message] = await member.fetch(1)
        assert (message.payload, message.deliveries) == (b"survivor", 1)


async def test_only_the_message_that_kills_the_process_is_poisoned(server, bus, topic):
    others = [str(n) for n in range(60)]
    await bus.publish(topic, *(Message(text, key="k") for text in ["crash", *others, "stop"]))
    command = [sys.executable, Path(__file__).with_name("crasher.py"), server.url, topic]
    runs = []
    while not runs or runs[-1].returncode == 9:
        assert len(runs) < 5
        with anyio.fail_after(60):
            runs.append(await anyio.run_process(command, check=False, stderr=subprocess.STDOUT))

    assert [run.returncode for run in runs] == [9, 9, 0], runs[-1].stdout
    assert [line for line in runs[-1].stdout.decode().splitlines() if line.isdigit()] == others
    async with bus.subscribe(f"{topic}.poison", group="operator") as poisoned:
        with anyio.fail_after(20):
            assert [message.payload for message in await poisoned.fetch(100)] == [b"crash"]


async def test_a_private_reader_misses_nothing_while_it_is_cut_off(bus, distant_bus, proxy, topic):
    seen = {}
    with anyio.fail_after(30):
        async with consume(distant_bus, topic) as messages:
            for start in (0, 20):
                proxy.stall()
                await bus.publish(topic, *numbered(40, keys=1)[start : start + 20])
                proxy.cut()
                proxy.resume()
                while len(seen) < start + 20:
                    (message := await anext(messages)).ack()
                    seen[int(message.payload)] = None
    assert list(seen) == list(range(40))


async def test_jobs_need_a_store_and_then_take_what_is_published(bus, topic, sqlite_url):
    done = []

    async def work(number: int):
        done.append(number)

    with pytest.raises(ArgumentError, match="store="):
        JobQueue(topic, bus)
    router = Router("jobs", bus, close_pubsubs=False)
    async with JobQueue(topic, bus, store=sqlite_url) as jobs:
        jobs.worker(router)(work)
        async with router:
            await bus.publish(topic, Message.of(7))
            await until(lambda: done == [7])


async def test_a_request_gets_its_reply(bus, topic):
    async def double(number: int) -> int:
        return 2 * number

    async with replica(bus, topic, double, middlewares=[Reply()]), Requester(bus) as requester:
        assert await requester.request(topic, 21, reply=int, timeout=20) == 42
