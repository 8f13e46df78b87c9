"""Keys that wait while their partition is read on, and the limits of that."""

import subprocess
import sys
from collections import Counter

import anyio
import pytest

from headrace import Backoff, Message, RetryLater, Router, consume
from tests.support.kafka_messages import numbered
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


@pytest.fixture
def replica(bus, topic, group):
    def make(func, **options):
        router = Router("r", bus, close_pubsubs=False, close_timeout=5)
        router.work = router.add_handler("h", func, topic=topic, group=group, **options)
        return router

    return make


@pytest.fixture
def in_a_process(kafka_url, topic, group):
    async def run(*arguments):
        command = [sys.executable, "-m", "tests.support.kafka_hungry", kafka_url, topic, group]
        result = await anyio.run_process([*command, *arguments], stderr=subprocess.DEVNULL)
        print(output := result.stdout.decode().splitlines()[-1])
        return [int(word) for word in output.split()]

    return run


@on_linux
async def test_a_quarter_of_a_partition_waits_in_flat_memory_and_a_restart_repeats_nothing(
    bus, in_a_process, topic, group
):
    for start in range(0, 200_000, 10_000):
        numbers = range(start, start + 10_000)
        keys = ["broken" if n % 4 == 0 else f"key-{n % 1000}" for n in numbers]
        await bus.publish(
            topic, *(Message(f"{n:1000}", key=k) for n, k in zip(numbers, keys, strict=True))
        )
    handled, peak = await in_a_process("broken")
    assert (handled, peak < 120) == (150_000, True)
    backlog = await bus.backlog(topic, group)
    assert (backlog.waiting, backlog.set_aside) == (50_000, 50_000)
    handled, peak = await in_a_process("mended")
    assert (handled, peak < 120) == (50_000, True)


@on_linux
async def test_many_partitions_of_batches_that_unpack_to_a_megabyte_fit_in_memory(
    connect, in_a_process, topic
):
    options = {"partitions": 200, "compression": "zstd", "max_batch_size": 10**6, "timeout": 60}
    async with connect(**options) as bus:
        for _ in range(3):
            await bus.publish(topic, *(Message(b"0".ljust(49_000)) for _ in range(4000)))
    handled, peak = await in_a_process("mended")
    assert (handled, peak < 256) == (12_000, True)


@pytest.mark.parametrize("keys", [0, 100])
async def test_a_hundred_planned_waits_take_no_room_and_a_restart_keeps_them(
    bus, replica, topic, group, keys
):
    calls = Counter()

    async def work(number: int):
        calls[number] += 1
        if number < 100:
            raise RetryLater(3600)

    await bus.publish(topic, *numbered(100, keys=keys))
    for number in (100, 101):
        async with replica(work, prefetch=10) as router:
            await bus.publish(topic, Message(str(number)))
            await until(lambda: calls[number])  # noqa: B023
            assert router.work.state == "running"
        backlog = await bus.backlog(topic, group)
        assert (backlog.waiting, backlog.set_aside) == (100, 100)
    assert calls == Counter(range(102))


@pytest.mark.parametrize("partitions", [1, 2])
async def test_further_keys_wait_in_the_window_which_shows_as_a_stall(
    bus, others, replica, topic, group, partitions
):
    handled, broken = set(), True

    async def work(number: int):
        if broken:
            raise RetryLater(3600 if router.work.stats().nacked < 50 else 1.5)
        handled.add(number)

    await others.create(topic, partitions)
    await bus.publish(topic, *numbered(1500))
    async with replica(work, prefetch=300) as router:
        await until(lambda: router.work.state == "stalled")
        broken = False
        await until(lambda: len(handled) >= 1400 and router.work.state == "running")


async def test_a_handler_whose_partitions_are_all_stuck_is_stalled(
    bus, others, replica, topic, group
):
    async def work(message: Message):
        await release.wait()

    await others.create(topic, 2)
    await bus.publish(topic, *numbered(2000))
    release = anyio.Event()
    settings = {"concurrency": 5, "prefetch": 1000, "order_by": lambda m: m.receipt.partition}
    async with replica(work, **settings) as router:
        await until(lambda: router.work.state == "stalled")
        assert router.work.stats().received < 1000
        release.set()
        await drained(bus, topic, group)
        assert router.work.state == "running"


async def test_a_default_window_grows_past_other_keys_that_wait_in_several_partitions(
    bus, others, replica, topic, group, logs
):
    async def work(number: int):
        if number == 3000:
            release.set()
        await release.wait()

    await others.create(topic, 2)
    await bus.publish(topic, *(Message(str(n)) for n in range(3001)))
    release = anyio.Event()
    async with replica(work, concurrency=2, order_by=lambda m: str(m.json() // 3000)) as router:
        await drained(bus, topic, group)
    assert router.work.stats().acked == 3001
    # Each stall doubles the window, so none comes after only a few more messages.
    held = sorted({line["held"] for line in lines(logs, "partition stalled")})
    assert len(held) < 8, held


async def test_a_graceful_restart_repeats_nothing_though_a_slow_key_is_every_11th_record(
    bus, replica, topic, group
):
    calls = []

    async def work(number: int):
        if number % 11 == 0 and len(calls) < 10_000:
            await anyio.sleep(0.5)
        calls.append(number)

    keys = ["slow" if n % 11 == 0 else f"key-{n}" for n in range(11_000)]
    await bus.publish(topic, *(Message(str(n), key=key) for n, key in enumerate(keys)))
    async with replica(work, concurrency=2):
        await until(lambda: len(calls) >= 10_000)
    async with replica(work):
        await drained(bus, topic, group)
    assert sorted(calls) == list(range(11_000))
    assert [n for n in calls if n % 11 == 0] == list(range(0, 11_000, 11))


async def test_keys_that_wait_in_several_partitions_all_catch_up_in_order(connect, topic, group):
    calls = []
    async with connect(partitions=4) as bus:
        await bus.publish(topic, *(Message(f"{n:2000}", key=f"k{n % 40}") for n in range(12_000)))
        async with consume(bus, topic, group=group, redelivery=Backoff(1, 3)) as messages:
            with anyio.fail_after(60):
                while len(calls) < 12_000:
                    number = int((message := await anext(messages)).payload)
                    if (number % 1999 == 0 or number < 30) and message.attempt < 3:
                        message.nack()
                        continue
                    calls.append(number)
                    message.ack()
    for key in range(40):
        assert [n for n in calls if n % 40 == key] == list(range(key, 12_000, 40))


@pytest.mark.parametrize(("failing", "every"), [(150, 2), (400, 5), (150, 40)])
async def test_a_graceful_restart_repeats_nothing_though_more_keys_fail_than_can_step_aside(
    bus, replica, topic, group, logs, failing, every
):
    def key_of(number):
        return f"bad-{number // every % failing}" if number % every == 0 else f"ok-{number % 997}"

    async def work(number: int):
        if broken and number % every == 0:
            raise RetryLater(2)
        done.append(number)

    def is_held_up():
        return (
            lines(logs, "paused") or lines(logs, "stalled") or len(done) == count - count // every
        )

    done, broken, count = [], True, 12_000
    await bus.publish(topic, *(Message(str(n), key=key_of(n)) for n in range(count)))
    async with replica(work, concurrency=20):
        await until(is_held_up)
    broken = False
    async with replica(work, concurrency=20):
        await drained(bus, topic, group)
    assert sorted(done, key=key_of) == sorted(range(count), key=key_of)
