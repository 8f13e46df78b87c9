import sys
from contextlib import ExitStack
from subprocess import PIPE, Popen
from time import monotonic

import anyio
import pytest

from headrace import BrokerError, HeadraceError, Message
from headrace.middlewares import Throttle
from headrace.pubsub import from_url
from headrace.pubsub.memory import MemoryPubSub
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
        await until(lambda: lines(logs, "Throttle is waiting for its store"))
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


@pytest.mark.parametrize("has_keys", [True, False], ids=["ordered", "unordered"])
async def test_a_user_who_is_over_the_limit_delays_no_other(service, where, has_keys):
    def message(user):
        return Message(user, key=user if has_keys else None)

    func, throttle = Flaky(0), Throttle(3, 3600, key=lambda m: m.payload or None, **where)
    service.add(func, throttle, concurrency=1, prefetch=10)
    async with service.router:
        await service.send(*map(message, ["greedy"] * 100 + ["ada", "bob"] + [""] * 5))
        await until(lambda: len(func.calls) == 10)
    assert sorted(func.payloads) == [""] * 5 + ["ada", "bob"] + ["greedy"] * 3


async def test_a_message_over_its_keys_limit_comes_later_in_order_and_spends_no_attempt(service):
    func, throttle = Flaky(0), Throttle(2, 60, key=lambda m: m.key, store=service.bus)
    service.add(func, throttle)
    async with service.router:
        await service.send(*(Message(text, key="ada") for text in "abcde"))
        await service.bus.advance(30)
        assert func.payloads == list("ab")
        await service.bus.advance(100)
        await service.bus.join()
    assert (func.payloads, {call.attempt for call in func.calls}) == (list("abcde"), {1})


async def test_a_store_is_closed_only_if_it_was_given_as_a_url(service, sqlite_url):
    async with from_url(sqlite_url) as bus:
        by_url = Throttle(1000, store=sqlite_url)
        opened = by_url._store.link.get()
        service.add(Flaky(0), Throttle(1000, store=bus), by_url)
        await service.run("x")
        await bus.check_connection()
        with pytest.raises(BrokerError, match="closed"):
            await opened.check_connection()


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"store": "kafka://127.0.0.1:1"}, "store= must be .* cannot keep records"),
        ({"store": MemoryPubSub}, "store= must be"),
        ({"store": "memory://", "redis": "redis://127.0.0.1:1"}, "not both"),
        ({"burst": 11}, "at most the count"),
        ({"key": "user"}, "must be callable"),
    ],
)
def test_a_wrong_option_is_refused(options, advice):
    with pytest.raises(HeadraceError, match=advice):
        Throttle(10, **options)


SPENDER = """
import sys, time, anyio
from headrace import BrokerError, HeadraceError, Message
from headrace.pubsub import from_url
from headrace.pubsub.memory import MemoryPubSub
from headrace.middlewares import Throttle

async def main():
    throttle = Throttle(10, 0.5, 5, store=sys.argv[1], name=sys.argv[2])
    async with throttle.lifespan():
        print(flush=True)
        input()
        for _ in range(15):
            asked = time.time()
            await throttle.acquire()
            print(asked, time.time())

anyio.run(main)
"""


@pytest.mark.parametrize("backend", ["sqlite", "postgres", "redis"])
def test_three_processes_keep_to_one_throttle(request, topic, backend):
    command = [sys.executable, "-c", SPENDER, request.getfixturevalue(f"{backend}_url"), topic]
    with ExitStack() as stack:
        spenders = [Popen(command, stdin=PIPE, stdout=PIPE, text=True) for _ in range(3)]
        for spender in spenders:
            stack.enter_context(spender).stdout.readline()
        for spender in spenders:
            print(file=spender.stdin, flush=True)
        calls = [tuple(map(float, line.split())) for each in spenders for line in each.stdout]
    assert len(calls) == 45
    # Each turn came between two readings of the clock, so load cannot make this fail.
    for start, _ in calls:
        assert sum(start <= asked and had < start + 0.5 for asked, had in calls) <= 10
    assert max(had for _, had in calls) - min(calls)[0] >= 2
