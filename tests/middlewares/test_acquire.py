"""`Throttle.acquire`: a limit around one call."""

from itertools import cycle, islice
from time import monotonic

import anyio
import pytest

from headrace import BrokerError, HeadraceError, blocking
from headrace.lowlevel import background
from headrace.middlewares import Throttle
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


async def test_the_released_hash_is_obeyed_and_keeps_its_form(own_redis):
    client, key = client_of(own_redis), "headrace:throttle:v1:mail"
    began, (seconds, microseconds) = monotonic(), client.time()
    client.hset(key, "next", seconds * 1_000_000 + microseconds + 300_000)
    await Throttle(10, 600, redis=own_redis.url, name="mail").acquire(3)
    assert monotonic() - began >= 0.3
    assert client.hlen(key) == 1
    assert int(client.hget(key, "next")) > (seconds + 179) * 1_000_000
    assert all(client.ttl(name) > 100 for name in client.scan_iter())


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
