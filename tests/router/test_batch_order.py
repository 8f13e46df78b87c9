"""A batch may hold many messages of one key, and keeps them in order."""

import random
import sys
import time
from collections import defaultdict

import anyio
import pytest

from headrace import BrokerError, Message, Reject, in_batches
from headrace.middlewares import Filter, PoisonQueue, Retry, Timeout
from tests.support.messages import QUICKLY, numbered, numbers
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


async def run(router, bus, func, messages, size=10, wait=0.02, **options):
    options = {"publish_to": "out", "redelivery": QUICKLY, **options}
    router.add_handler("h", in_batches(func, size, wait), topic="in", **options)
    await bus.publish("in", *messages)
    async with router:
        await drained(bus, "in", "test.h")


async def test_one_key_fills_whole_batches(router, bus):
    batches = []

    async def store(values: list[int]):
        batches.append(values)

    await run(router, bus, store, numbered(3000, keys=1), size=1000, wait=1, prefetch=2000)
    assert [value for batch in batches for value in batch] == list(range(3000))
    assert len(batches) < 10


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_keys_backlog_does_not_wait_for_batches_to_fill(router, bus, monkeypatch):
    batches = []

    async def store(values: list[int]):
        batches.append(values)

    monkeypatch.setattr("headrace._calling.batches.time", lambda: time.time() + 3600)
    await run(router, bus, store, numbered(95, keys=1), wait=600)
    assert [value for batch in batches for value in batch] == list(range(95))


@pytest.mark.parametrize("concurrency", [10, 30])
async def test_keys_stay_in_order_when_the_first_batch_fails(router, bus, concurrency):
    stored, calls = [], 0

    async def store(values: list[int]):
        nonlocal calls
        if (calls := calls + 1) == 1:
            await anyio.sleep(0.01)
            raise ConnectionError
        stored.extend(values)

    await run(router, bus, store, numbered(200, keys=4), concurrency=concurrency)
    assert sorted(stored, key=lambda n: n % 4) == sorted(range(200), key=lambda n: n % 4)


async def test_when_one_fails_its_keys_later_ones_are_not_acked_and_spend_nothing(router, bus):
    batches = []

    async def store(messages: list[Message]):
        batches.append([(int(m.payload), m.attempt) for m in messages])
        if len(batches) == 1:
            messages[4].ack()
        return [OSError() if (m.payload, m.attempt) == (b"2", 1) else m.payload for m in messages]

    await run(router, bus, store, numbered(6, keys=2), size=6, wait=1)
    assert batches == [[(n, 1) for n in range(6)], [(2, 2), (4, 1)]]
    assert [n for n in numbers(bus.messages("out")) if n % 2 == 0] == [0, 2, 4]


async def test_a_poisoned_message_repeats_none_of_its_key(router, bus):
    batches = []

    async def store(values: list[int]):
        batches.append(values)
        return [Reject() if value == 1 else None for value in values]

    poison = PoisonQueue("poison", max_attempts=3)
    await run(router, bus, store, numbered(5, keys=1), size=5, wait=60, middlewares=[poison])
    assert batches == [[0, 1, 2, 3, 4]]
    assert numbers(bus.messages("poison")) == [1]


async def test_a_filtered_message_does_not_end_its_keys_batch(router, bus):
    batches = []

    async def store(values: list[int]):
        batches.append(values)

    even = Filter(lambda message: int(message.payload) % 2 == 0)
    await run(router, bus, store, numbered(9, keys=1), size=5, wait=5, middlewares=[even],
              concurrency=10)  # fmt: skip
    assert batches == [[0, 2, 4, 6, 8]]


@pytest.mark.parametrize("seed", range(12))
async def test_whatever_fails_each_key_ends_in_order(router, bus, seed):
    chance, last_stored = random.Random(seed), {}

    async def store(values: list[int]):
        await anyio.sleep(chance.choice([0, 0, 0.002]))
        if chance.random() < 0.1:
            raise ConnectionError
        results = [OSError() if chance.random() < 0.04 else value for value in values]
        for value in (result for result in results if isinstance(result, int)):
            last_stored.pop(value, None)
            last_stored[value] = True
        return results

    def unreliable(handle):
        async def call(message):
            if chance.random() < 0.1:
                await anyio.sleep(0.001)
            if chance.random() < 0.02:
                raise OSError
            return await handle(message)

        return call

    choices = [Retry(1, backoff=QUICKLY), unreliable, Timeout(0.006), Filter(lambda m: m.key)]
    messages = numbered(150, keys=(keys := chance.choice([1, 3, 20])))
    await run(
        router, bus, store, messages, size=8, wait=0.003,
        middlewares=chance.sample(choices, seed % 5), concurrency=chance.choice([8, 24]),
    )  # fmt: skip
    for seen in (last_stored, numbers(bus.messages("out"))):
        by_key = defaultdict(list)
        for number in seen:
            by_key[number % keys].append(number)
        assert by_key == {key: list(range(key, 150, keys)) for key in range(keys)}


@pytest.mark.parametrize("change", [list.clear, list.pop, lambda values: values.append(0)])
async def test_a_function_may_change_its_list(router, bus, change):
    calls = []

    async def store(values: list[int]):
        calls.append(len(values))
        change(values)

    await run(router, bus, store, numbered(10), wait=60)
    assert calls == [10]


async def test_sys_exit_in_a_batch_is_a_failed_attempt(router, bus):
    attempts = []

    async def store(messages: list[Message]):
        attempts.append(messages[0].attempt)
        if len(attempts) == 1:
            sys.exit(0)

    await run(router, bus, store, numbered(1), size=1)
    assert attempts == [1, 2]


async def test_a_close_acks_a_whole_key_that_was_gathering(router, bus):
    stored = []

    async def store(values: list[int]):
        stored.extend(values)
        return values

    handler = router.add_handler("h", in_batches(store, 100, 60), topic="in", publish_to="out")
    await bus.publish("in", *numbered(50, keys=1))
    async with router:
        await until(lambda: handler.stats().running == 50)
    assert stored == numbers(bus.messages("out")) == list(range(50))
    assert handler.stats().acked == 50


async def test_middleware_that_hides_every_error_acks_no_message_that_missed_its_batch(router, bus):
    stored, called, missed = [], anyio.Event(), anyio.Event()

    def hide_errors(handle):
        async def call(message):
            if message.payload == b"1":
                await called.wait()
            try:
                return await handle(message)
            except Exception:
                missed.set()
                return ()

        return call

    async def store(values: list[int]):
        called.set()
        await missed.wait()
        stored.extend(values)

    await run(router, bus, store, numbered(3, keys=1), wait=0.2, middlewares=[hide_errors])
    assert stored == [0, 1, 2]


async def test_a_message_poisoned_out_of_turn_keeps_its_outputs_if_it_then_succeeds(router, bus):
    batches, publishes = [], []

    class FailsOnceForEach:
        async def publish(self, topic, *messages):
            publishes.append(messages[0].payload)
            if publishes.count(messages[0].payload) == 1:
                raise BrokerError("down")
            await bus.publish(topic, *messages)

    async def store(values: list[int]):
        batches.append(values)
        return [0, Reject()] if len(batches) == 1 else values

    await run(
        router, bus, store, numbered(2, keys=1), size=2, wait=0.2, publisher=FailsOnceForEach(),
        middlewares=[PoisonQueue("poison", max_attempts=5)],
    )  # fmt: skip
    assert numbers(bus.messages("out")) == [0, 1]


async def test_a_handler_may_call_a_batch_function_that_it_has_entered(router, bus):
    async def double(values: list[int]):
        return [2 * value for value in values]

    async def handle(message):
        return await batched(message)

    router.add_handler("h", handle, topic="in", publish_to="out", concurrency=5)
    await bus.publish("in", *numbered(3, keys=1))
    batched = in_batches(double, wait=0.01)
    async with batched, router:
        await drained(bus, "in", "test.h")
        assert await batched(Message("4")) == 8
    assert numbers(bus.messages("out")) == [0, 2, 4]
