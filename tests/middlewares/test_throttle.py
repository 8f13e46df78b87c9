from time import monotonic

import anyio
import pytest

from headrace.middlewares import Throttle
from tests.middlewares.functions import Flaky
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def where(state, topic):
    return state | {"name": topic}


async def test_two_handlers_share_one_budget(service, where):
    starts = []

    async def note(message):
        starts.append(monotonic())

    service.router.add_middleware(Throttle(10, 0.2, **where))
    service.add(note, name="a", concurrency=8)
    service.add(note, name="b", concurrency=8)
    began = monotonic()
    await service.run(*"x" * 11)
    # Load can only make a call later.
    assert len(starts) == 22
    assert starts[10] - began >= 0.2
    assert starts[20] - began >= 0.4


async def test_a_close_does_not_wait_for_the_line(service, where):
    func = Flaky(0)
    handler = service.add(func, Throttle(1, 3600, **where), concurrency=4)
    async with service.router:
        await service.send(*"abcde")
        await until(lambda: func.calls and handler.stats().running == 4)
    assert (len(func.calls), handler.stats().acked) == (1, 1)


async def test_a_higher_priority_passes_the_whole_line(service, where):
    func, throttle = Flaky(0), Throttle(50, **where)
    bulk = service.add(func, throttle.priority(-1), name="bulk", topic="bulk", concurrency=50)
    service.add(func, throttle, name="live", concurrency=10)
    async with service.router:
        await service.send(*["bulk"] * 500, topic="bulk")
        await until(lambda: bulk.stats().running == 50)
        await service.send(*["live"] * 10)
        await until(lambda: func.payloads.count("live") == 10)
        done = len(func.calls)
        await until(lambda: len(func.calls) > done)
    first = func.payloads.index("live")
    assert func.payloads[first : first + 11].count("live") == 10


async def test_while_its_redis_is_down_messages_wait(service, own_redis, logs):
    func = Flaky(0)
    handler = service.add(func, Throttle(1000, redis=own_redis.url))
    own_redis.kill()
    async with service.router:
        await service.send("a", "b")
        await until(lambda: lines(logs, "Throttle is waiting for its Redis"))
        assert not func.calls
        await anyio.to_thread.run_sync(own_redis.start)
        await service.settle()
    assert func.payloads == ["a", "b"]
    assert handler.stats().nacked == 0


async def test_a_message_withdrawn_while_it_waits_is_not_started(service):
    def withdraw_one(handle):
        async def withdrawing(message):
            if message.payload == b"lost":
                message.withdraw()
            return await handle(message)

        return withdrawing

    handler = service.add(func := Flaky(0), withdraw_one, Throttle(1000))
    async with service.router:
        await service.send("lost", "kept")
        await until(lambda: handler.stats().acked)
    assert func.payloads == ["kept"]
