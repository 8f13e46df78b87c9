"""`Throttle.acquire`: a limit around one call."""

import asyncio
import tracemalloc
from datetime import timedelta
from itertools import cycle, islice
from time import monotonic

import anyio
import pytest

from headrace import BrokerError, HeadraceError, Limited, blocking
from headrace.lowlevel import background
from headrace.middlewares import Throttle
from headrace.pubsub.memory import MemoryPubSub
from tests.middlewares.functions import Flaky
from tests.support.redis_cluster import client_of
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


@pytest.fixture
def where(state, topic):
    return state | {"name": topic}


@pytest.mark.parametrize("costs", [[1], [6], [1, 1, 1, 1, 1, 1, 10], [10, 1, 4]], ids=str)
async def test_no_period_holds_more_than_the_count(where, costs):
    throttle, calls = Throttle(10, 0.1, **where), []
    for cost in islice(cycle(costs), 14):
        asked = monotonic()
        await throttle.acquire(cost)
        calls.append((asked, monotonic(), cost))
    # Each turn came between two readings of the clock, so load cannot make this fail.
    for first, (asked, _, _) in enumerate(calls):
        assert sum(cost for _, had, cost in calls[first:] if had < asked + 0.1) <= 10


async def test_it_shares_the_budget_with_the_middleware(service, where):
    throttle = Throttle(10, 0.3, **where)
    service.add(Flaky(0), throttle)
    began = monotonic()
    await throttle.acquire(10)
    await service.run("x")
    assert monotonic() - began >= 0.3


async def test_it_works_in_async_and_plain_handlers_at_once(service, where):
    throttle = Throttle(10, 0.1, **where)

    async def in_a_task(message):
        await throttle.acquire(2)

    def in_a_thread(message):
        blocking(throttle).acquire(2)

    handlers = [service.add(f, name=f.__name__, concurrency=4) for f in (in_a_task, in_a_thread)]
    began = monotonic()
    await service.run(*"x" * 8)
    assert monotonic() - began >= 0.3
    assert [(each.stats().acked, each.stats().nacked) for each in handlers] == [(8, 0)] * 2


async def test_a_higher_priority_goes_first_and_equals_in_order(where):
    throttle, order = Throttle(2, 0.05, **where), []

    async def call(name, priority):
        await throttle.acquire(2, priority)
        order.append(name)

    async with anyio.create_task_group() as tasks:
        for name, priority in zip("abcdEF", [-1, -1, -1, -1, 0, 1], strict=True):
            tasks.start_soon(call, name, priority)
    assert "".join(order).replace("a", "") == "FEbcd"


async def test_a_cancelled_wait_holds_up_nobody(where):
    throttle = Throttle(36_000, 3600, **where)
    await throttle.acquire()
    with anyio.move_on_after(0.2) as waiting:
        await throttle.acquire(36_000, priority=1)
    assert waiting.cancelled_caught
    with anyio.fail_after(30):
        await throttle.acquire()


@pytest.mark.parametrize(("busy_cost", "cost"), [(1, 50), (2, 50), (60, 1)])
async def test_another_process_cannot_starve_a_call_of_another_cost(
    redis_url, topic, busy_cost, cost
):
    busy, other = (Throttle(100, 0.2, redis=redis_url, name=topic) for _ in range(2))
    spent = []

    async def keep_busy():
        while True:
            await busy.acquire(busy_cost)
            spent.append(busy_cost)

    async with background(keep_busy):
        await until(lambda: sum(spent) > 100)
        with anyio.fail_after(30):
            await other.acquire(cost)


async def test_a_close_lets_a_call_that_waits_finish(service):
    throttle, waiting = Throttle(1, 0.2), anyio.Event()

    async def twice(message):
        await throttle.acquire()
        waiting.set()
        await throttle.acquire()

    handler = service.add(twice)
    async with service.router:
        await service.send("x")
        await waiting.wait()
    assert handler.stats().acked == 1


async def is_allowed(throttle, cost=1, **options):
    try:
        await throttle.acquire(cost, max_wait=0, **options)
    except Limited:
        return False
    return True


@pytest.mark.parametrize(("large", "small"), [(30_000, 10), (60_000, 1), (2000, 500)])
async def test_a_small_call_does_not_wait_while_the_budget_is_unused(where, large, small):
    tokens = Throttle(90_000, 3600, **where)
    await tokens.acquire(large)
    assert await is_allowed(tokens, small)
    assert not await is_allowed(tokens, large)


async def test_a_small_call_passes_a_large_one_that_waits_for_its_spacing(where):
    tokens = Throttle(90_000, 3600, **where)
    await tokens.acquire(30_000)
    async with background(lambda: tokens.acquire(30_000)):
        await anyio.sleep(0.05)
        with anyio.fail_after(30):
            await tokens.acquire(10)


@pytest.mark.parametrize(("burst", "at_once"), [(None, 1), (1, 1), (4, 4), (10, 10)])
async def test_a_burst_is_how_much_may_be_used_at_once(where, burst, at_once):
    throttle = Throttle(10, timedelta(hours=1), burst, **where)
    assert sum([await is_allowed(throttle) for _ in range(12)]) == at_once


async def test_max_wait_says_at_once_when_to_come_back_and_spends_nothing(where):
    throttle = Throttle(10, 3600, burst=10, **where)
    await throttle.acquire(8)
    with anyio.fail_after(30), pytest.raises(Limited) as caught:
        await throttle.acquire(3, max_wait=timedelta(minutes=30))
    assert 3500 < caught.value.retry_after <= 3600
    assert await is_allowed(throttle, 2)


async def test_max_wait_holds_behind_another_waiter(where):
    throttle = Throttle(1, 3600, **where)
    await throttle.acquire()
    async with background(throttle.acquire):
        await anyio.sleep(0)
        with anyio.fail_after(30), pytest.raises(Limited):
            await throttle.acquire(max_wait=60)


async def test_concurrent_calls_that_cannot_wait_are_refused_only_over_the_limit(where):
    throttle = Throttle(10, 3600, burst=10, **where)
    assert sum(await asyncio.gather(*(is_allowed(throttle) for _ in range(25)))) == 10


@pytest.mark.parametrize(("actual", "left"), [(0, 100), (10, 90), (60, 40), (95, 5), (500, 0)])
async def test_a_grant_is_settled_at_its_actual_cost(where, actual, left):
    throttle = Throttle(100, 3600, burst=100, **where)
    grant = await throttle.acquire(60)
    await grant.settle(actual)
    await grant.settle(actual)
    assert not left or await is_allowed(throttle, left)
    assert not await is_allowed(throttle)


async def test_what_is_given_back_goes_to_a_call_that_waits(where):
    throttle = Throttle(100, 3600, **where)
    grant = await throttle.acquire(100)
    with anyio.fail_after(30):
        await asyncio.gather(throttle.acquire(100), grant.settle(0))


async def test_each_key_has_a_limit_of_its_own(where):
    throttle = Throttle(2, 3600, **where)
    keys = ["ada", "ada", "ada", 7, "\udcff" * 5000, b"\xff", 7, 7, None]
    allowed = [await is_allowed(throttle, key=key) for key in keys]
    assert allowed == [True, True, False, True, True, True, True, False, True]


async def test_keys_take_little_memory_and_give_it_back_when_they_expire(monkeypatch):
    async def use(keys):
        for key in keys:
            await throttle.acquire(key=f"{key:0500}")
        return tracemalloc.get_traced_memory()[0]

    throttle, now = Throttle(5, 60), 1000.0
    monkeypatch.setattr("headrace.backend._local_limits.monotonic", lambda: now)
    tracemalloc.start()
    try:
        full = await use(range(10_000))
        now += 61
        later = await use(range(-300, 0))
    finally:
        tracemalloc.stop()
    assert full < 10_000 * 400  # less than the keys themselves
    assert later < full / 4


async def test_every_key_in_redis_expires(own_redis):
    throttle, client = Throttle(5, 600, redis=own_redis.url), client_of(own_redis)
    await asyncio.gather(throttle.acquire(), *(throttle.acquire(key=n) for n in range(50)))
    assert {round(client.ttl(name), -2) for name in client.scan_iter()} == {600}


async def test_async_with_limits_each_pass_of_a_loop(where):
    throttle, began = Throttle(2, 0.1, **where), monotonic()
    for _ in range(5):
        async with throttle:
            pass
    assert monotonic() - began >= 0.2


async def test_a_clock_that_is_set_back_lengthens_no_wait():
    throttle = Throttle(1, 60, store=(bus := MemoryPubSub()))
    await bus.advance(timedelta(days=365))
    await throttle.acquire()
    bus._clock.skipped = 0
    with pytest.raises(Limited) as caught:
        await throttle.acquire(max_wait=0)
    assert caught.value.retry_after <= 60.001


async def test_max_wait_ends_a_wait_for_a_store_that_is_down(own_redis, logs):
    own_redis.kill()
    with anyio.fail_after(30), pytest.raises(BrokerError, match="cannot be reached"):
        await Throttle(1, store=own_redis.url).acquire(max_wait=0.1)


async def test_a_wrong_password_is_raised_though_nothing_entered_it(own_redis):
    client_of(own_redis).config_set("requirepass", "right")
    with anyio.fail_after(30), pytest.raises(BrokerError, match=r"Throttle.*refused the login"):
        await Throttle(1, redis=own_redis.url).acquire()


async def test_a_cost_of_nothing_never_waits():
    throttle = Throttle(1, 3600)
    with anyio.fail_after(30):
        await throttle.acquire()
        await throttle.acquire(0)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [((11,), "can never fit"), ((-1,), "0 or more"), ((0.5,), "whole"), ((1, "high"), "whole")],
)
async def test_a_wrong_argument_is_refused(arguments, advice):
    with pytest.raises(HeadraceError, match=advice):
        await Throttle(10).acquire(*arguments)
