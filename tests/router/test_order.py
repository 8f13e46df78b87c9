"""Concurrency, order by key and the window."""

import random
from collections import defaultdict

import anyio
import pytest

from headrace import Backoff, Message
from tests.support.messages import QUICKLY, numbered
from tests.support.spy import SpyPubSub
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def bus():
    return SpyPubSub()


async def test_exactly_concurrency_calls_run_at_once(router, bus):
    full, peak = anyio.Event(), 0

    async def func(message):
        nonlocal peak
        peak = max(peak, handler.stats().running)
        if peak == 20:
            full.set()
        await full.wait()
        await anyio.sleep(0.001)

    handler = router.add_handler("h", func, topic="in", concurrency=20)
    await bus.publish("in", *numbered(200))
    async with router:
        await bus.join()
    assert peak == 20


async def test_one_worker_takes_messages_in_the_order_they_were_published(router, bus):
    seen, dice = [], random.Random(1)

    async def func(number: int):
        seen.append(number)

    router.add_handler("h", func, topic="in")
    await bus.publish("in", *(Message(str(n), key=dice.choice("abc")) for n in range(500)))
    async with router:
        await bus.join()
    assert seen == list(range(500))


@pytest.mark.parametrize("keys_each", [1, 2])
async def test_keys_keep_their_order_through_failures_and_never_overlap(router, bus, keys_each):
    dice, done, busy, overlaps = random.Random(7), defaultdict(list), set(), []
    keys = [dice.sample("abcdefghijkl", keys_each) for _ in range(300)]

    async def func(number: int):
        overlaps.extend(busy.intersection(keys[number]))
        busy.update(keys[number])
        await anyio.sleep(dice.random() / 1000)
        busy.difference_update(keys[number])
        if dice.random() < 0.2:
            raise ValueError("bad luck")
        for key in keys[number]:
            done[key].append(number)

    def order_by(message):
        return keys[int(message.payload)] * 2  # A key given twice counts once.

    router.add_handler("h", func, topic="in", concurrency=8, order_by=order_by, redelivery=QUICKLY)
    await bus.publish("in", *numbered(300))
    async with router:
        await bus.join(max_failures=100)
    assert not overlaps
    assert done == {key: [n for n in range(300) if key in keys[n]] for key in "abcdefghijkl"}


@pytest.mark.parametrize("order_by", [None, lambda _: None, lambda _: [None]])
async def test_ordering_can_be_turned_off(router, bus, order_by):
    finish = anyio.Event()

    async def func(message):
        await finish.wait()

    handler = router.add_handler("h", func, topic="in", concurrency=3, order_by=order_by)
    await bus.publish("in", *numbered(3, keys=1))
    async with router:
        await until(lambda: handler.stats().running == 3)
        finish.set()


async def test_an_order_by_that_raises_stops_nothing(router, bus, logs):
    router.add_handler("h", lambda _: None, topic="in", order_by=lambda m: m.json()["customer"])
    await bus.publish("in", Message("junk"), Message.of({"customer": 1}))
    async with router:
        await bus.join()
    assert len(lines(logs, "order_by failed")) == 1


async def test_other_keys_flow_past_one_that_backs_off(router, bus):
    done, broken = [], True

    async def func(number: int):
        if number == 0 and broken:
            raise ValueError("not yet")
        done.append(number)

    router.add_handler("h", func, topic="in", redelivery=QUICKLY)
    await bus.publish("in", *numbered(600, keys=2))
    async with router:
        await until(lambda: len(done) == 300)
        broken = False
        await bus.join(max_failures=10**6)
    assert done == [*range(1, 600, 2), *range(0, 600, 2)]


async def test_a_full_window_with_nothing_runnable_is_stalled_and_names_the_key(router, bus, logs):
    broken = True

    async def func(message):
        if broken:
            raise ValueError("not yet")

    redelivery = Backoff(initial=0.05, maximum=0.05)
    handler = router.add_handler("h", func, topic="in", prefetch=10, redelivery=redelivery)
    await bus.publish("in", *numbered(50, keys=1))
    async with router:
        await until(lambda: handler.state == "stalled")
        assert (handler.stats().received, handler.stats().waiting) == (10, 10)
        assert lines(logs, "stalled")[0]["key"] == "k0"
        broken = False
        await bus.join(max_failures=10**6)
        assert handler.state == "running"


async def test_a_quick_function_gets_big_batches(router, bus):
    async def func(message): ...

    router.add_handler("h", func, topic="in")
    await bus.publish("in", *numbered(10_000))
    async with router:
        await bus.join()
    assert 300 < max(bus.limits) <= 1000


async def test_a_slow_function_leaves_the_backlog_to_others(router, bus):
    async def func(message):
        await anyio.sleep(0.11)

    handler = router.add_handler("h", func, topic="in", concurrency=2)
    await bus.publish("in", *numbered(100))
    async with router:
        await until(lambda: handler.stats().acked >= 4)
        assert handler.stats().received - handler.stats().acked <= 3


async def test_large_payloads_are_held_to_about_64_mib(router, bus):
    async def func(message):
        raise ValueError("never")

    handler = router.add_handler("h", func, topic="in")
    payload = bytes(2**20)
    await bus.publish("in", *(Message(payload) for _ in range(200)))
    async with router:
        await until(lambda: handler.state == "stalled")
        assert 64 <= handler.stats().received <= 66


async def test_acks_that_cannot_be_committed_are_capped(router, bus):
    release = anyio.Event()
    bus.before["commit"] = lambda _: release.wait()

    async def func(message): ...

    handler = router.add_handler("h", func, topic="in", prefetch=10)
    await bus.publish("in", *numbered(100))
    async with router:
        await until(lambda: handler.stats().acked >= 10)
        await anyio.wait_all_tasks_blocked()
        assert handler.stats().received <= 20
        release.set()
        await bus.join()
