"""One key at a time across replicas, and no key that holds up the rest."""

import random
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack

import anyio
import pytest

from headrace import (
    Backoff,
    EarlierError,
    Message,
    PublishError,
    Reject,
    RetryLater,
    Router,
    consume,
)
from headrace.lowlevel import REQUEUED_FOR
from headrace.middlewares import CircuitBreaker, PoisonQueue, Timeout
from headrace.pubsub import from_url
from tests.support.messages import QUICKLY, numbered
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio

HOUR = Backoff(3600, 3600)
SECOND = Backoff(1, 1, jitter=0)

# Kafka shares whole partitions, and sets aside 100 keys in each: see kafka/test_waiting_keys.py.
not_on_kafka = pytest.mark.parametrize(
    "bus", ["memory", "redis", "sqlite", "postgres"], indirect=True
)


@pytest.fixture(params=["memory", "redis", "sqlite", "postgres", "kafka"])
async def bus(request, logs):
    if request.param == "memory":
        bus = from_url("memory://", capacity=200_000)
    elif request.param == "kafka":
        bus = from_url(request.getfixturevalue("kafka_url"), create_topics=True, session_timeout=3)
    else:
        bus = from_url(request.getfixturevalue(f"{request.param}_url"))
    async with bus:
        yield bus


@pytest.fixture
def replica(bus, topic):
    def make(func, **options):
        router = Router("test", bus, close_pubsubs=False, close_timeout=5)
        router.work = router.add_handler("h", func, topic=topic, group="g", **options)
        return router

    return make


@pytest.fixture
def set_aside(bus, topic):
    """Waits until the backend has so many messages set aside."""

    async def wait(count):
        backlog = None

        async def reached():
            nonlocal backlog  # so that its progress counts
            return (backlog := await bus.backlog(topic, "g")).set_aside == count

        await until(reached)

    return wait


def in_order(calls):
    by_key = defaultdict(list)
    for key, number in calls:
        by_key[key].append(number)
    return all(numbers == sorted(set(numbers)) for numbers in by_key.values())


@not_on_kafka
@pytest.mark.parametrize(("keys", "concurrency"), [(100, 32), (4, 1)])
async def test_replicas_share_a_backlog_and_keep_each_key_in_order(
    bus, topic, replica, keys, concurrency
):
    calls, running, dice = [], set(), random.Random(1)

    async def work(number: int, message: Message):
        assert message.key not in running
        running.add(message.key)
        await anyio.sleep(dice.uniform(0, 0.02))
        running.remove(message.key)
        calls.append((message.key, number))

    count = 80 * concurrency + 820
    replicas = [replica(work, concurrency=concurrency) for _ in range(3)]
    async with AsyncExitStack() as stack:
        for router in replicas:
            await stack.enter_async_context(router)
        await bus.publish(topic, *numbered(count, keys=keys))
        await drained(bus, topic, "g", 60)
    assert len(calls) == count
    assert in_order(calls)
    assert [router.work.stats().nacked for router in replicas] == [0, 0, 0]
    # A free key goes to whoever asks first, so a few keys are shared unevenly.
    least = count / 10 if keys > 10 else 0
    assert min(router.work.stats().acked for router in replicas) > least


async def test_order_holds_through_failures_and_restarts(bus, topic, replica):
    calls, dice = [], random.Random(2)

    async def work(number: int, message: Message):
        await anyio.sleep(dice.uniform(0, 0.002))
        if dice.random() < 0.05:
            raise ValueError
        calls.append((message.key, number))

    def start():
        return replica(work, concurrency=4, prefetch=16, redelivery=QUICKLY)

    await bus.publish(topic, *numbered(1500, keys=10))
    async with start():
        while len(calls) < 1500:
            async with start():
                await anyio.sleep(0.1)
    assert len(calls) == 1500
    assert in_order(calls)


@pytest.mark.parametrize("concurrency", [1, 32])
@pytest.mark.parametrize("redelivery", [Backoff(), Backoff(0.05, 0.05)])
async def test_a_failing_key_holds_up_no_other_and_drains_in_order(
    bus, topic, replica, concurrency, redelivery
):
    calls, broken = [], True

    async def work(number: int, message: Message):
        if broken and message.key == "k0":
            raise ValueError
        calls.append((message.key, number))

    await bus.publish(topic, *numbered(12_000, keys=4))
    async with replica(work, concurrency=concurrency, redelivery=redelivery) as router:
        await until(lambda: len(calls) == 9000)
        backlog = await bus.backlog(topic, "g")
        assert backlog.waiting + backlog.pending >= 3000
        assert router.work.state == "running"
        broken = False
        await drained(bus, topic, "g", 60)
    assert len(calls) == 12_000
    assert in_order(calls)


async def test_a_short_wait_that_nearly_fills_the_window_makes_room(bus, topic, replica):
    async def work(number: int, message: Message):
        if message.key == "k0":
            errors.append(message.last_error)
            raise ValueError

    errors = []
    await bus.publish(topic, *numbered(98, keys=1), *numbered(500))
    async with replica(work, prefetch=100, redelivery=Backoff(0.5, 0.5)):
        await until(lambda: len(errors) > 1)
    assert isinstance(errors[1], EarlierError)


async def test_a_call_that_hangs_holds_up_no_other_key(bus, topic, replica):
    calls, go_on = [], anyio.Event()

    async def work(number: int, message: Message):
        if message.key == "k0":
            await go_on.wait()
        calls.append((message.key, number))

    await bus.publish(topic, *numbered(5000, keys=1), *numbered(3000, 5000, keys=3))
    async with replica(work, concurrency=2):
        await until(lambda: len(calls) == 2000)
        go_on.set()
        await drained(bus, topic, "g")
    assert in_order(calls)


async def test_a_key_whose_output_is_refused_stays_but_holds_up_no_other(bus, topic, replica):
    class Picky:
        async def publish(self, topic, *messages):
            if messages[0].key == "k0":
                refused.append(messages[0].payload)
                raise PublishError("no")

        async def aclose(self):
            pass

    refused = []

    async def relay(message: Message):
        return message.payload

    await bus.publish(topic, *numbered(400, keys=2))
    options = {"publisher": Picky(), "publish_to": "out", "prefetch": 20, "redelivery": SECOND}
    async with replica(relay, **options) as router:
        await until(lambda: router.work.stats().acked == 200 and refused.count(b"0") > 1)


@not_on_kafka
@pytest.mark.parametrize(("count", "keys"), [(3000, 3000), (100_000, 0)])
async def test_planned_waits_take_no_room_and_a_restart_keeps_them(
    bus, topic, replica, set_aside, count, keys
):
    calls = Counter()

    async def work(number: int):
        calls[number] += 1
        if number < count:
            raise RetryLater(3600)

    await bus.publish(topic, *numbered(count, keys=keys))
    for number in (count, count + 1):
        async with replica(work) as router:
            await bus.publish(topic, Message(str(number)))
            await until(lambda: calls[number], 120)  # noqa: B023
            await set_aside(count)
            await until(lambda: not router.work.stats().waiting)
            assert router.work.state == "running"
    assert calls == Counter(range(count + 2))


async def test_the_attempt_the_error_and_the_due_time_pass_to_another_replica(
    bus, topic, replica, set_aside
):
    seen = []

    async def work(message: Message):
        seen.append((time.monotonic(), message))
        if len(seen) < 3:
            raise ValueError("not \udcff yet") if len(seen) == 1 else Reject("never")

    await bus.publish(topic, Message(key="k"))
    for count in (1, 2):
        async with replica(work, redelivery=SECOND):
            await until(lambda: len(seen) == count)  # noqa: B023
            await set_aside(1)
    async with replica(work):
        await drained(bus, topic, "g")
    times, messages = zip(*seen, strict=True)
    assert [(m.attempt, m.deliveries or 1) for m in messages] == [(1, 1), (2, 1), (3, 1)]
    assert [
        (type(m.last_error), str(m.last_error), m.last_error.hopeless) for m in messages[1:]
    ] == [
        (EarlierError, "ValueError: not \\udcff yet", False),
        (EarlierError, "Reject: never", True),
    ]
    assert min(times[1] - times[0], times[2] - times[1]) > 0.99


@not_on_kafka  # where a first publish outlasts this timeout
@pytest.mark.parametrize("where", ["inside", "outside", "nack"])
async def test_a_poison_queue_decides_by_a_fresh_call_and_frees_the_key(bus, topic, replica, where):
    calls = []

    async def work(number: int, message: Message):
        calls.append(number)
        if number == 0 and where == "nack":
            message.nack()
        elif number == 0:
            await anyio.sleep_forever()

    chain = [PoisonQueue(f"{topic}.poison", max_attempts=2), Timeout(1)]
    await bus.publish(topic, *numbered(2, keys=1))
    middlewares = chain[::-1] if where == "outside" else chain
    async with replica(work, redelivery=SECOND, middlewares=middlewares):
        await drained(bus, topic, "g")
    assert calls == [0, 0, 1]
    [[entry]] = [batch async for batch in bus.history(f"{topic}.poison")]
    assert entry.metadata["attempts_poisoned"] == "2"
    assert "EarlierError" not in entry.metadata["reason_poisoned"]


@not_on_kafka
@pytest.mark.parametrize("keys", [0, 5000])
@pytest.mark.parametrize("error", [ValueError(), RetryLater(30)])
async def test_an_outage_does_not_run_through_the_backlog_and_ends_at_a_success(
    bus, topic, replica, keys, error
):
    tried, handled, broken = set(), set(), True

    async def work(number: int):
        tried.add(number)
        if broken:
            raise error.with_traceback(None)
        handled.add(number)

    await bus.publish(topic, *numbered(5000, keys=keys))
    async with replica(work, prefetch=100, redelivery=Backoff(30, 30)) as router:
        await until(lambda: router.work.state == "stalled")
        before = len(tried)
        await until(lambda: len(tried) > before)
        assert len(tried) < 210
        assert router.work.state == "stalled"
        broken = False
        await until(lambda: len(handled) > 4750, 10)
        assert (router.work.state, router.work.stats().waiting < 50) == ("running", True)


async def test_an_open_breaker_hands_nothing_back(bus, topic, replica):
    async def fail(_: bytes):
        raise ValueError

    await bus.publish(topic, *numbered(1000))
    middlewares = [CircuitBreaker(failures=1, reset_after=600)]
    async with replica(fail, prefetch=50, middlewares=middlewares, redelivery=QUICKLY) as router:
        await until(lambda: router.work.state == "stalled")
        assert router.work.stats().received == 50


async def test_without_order_a_waiting_message_holds_up_nothing_of_its_key(bus, topic, replica):
    async def work(number: int):
        if number == 0:
            raise ValueError

    await bus.publish(topic, *numbered(100, keys=1))
    async with replica(work, order_by=None, redelivery=HOUR) as router:
        await until(lambda: router.work.stats().acked == 99)


async def test_an_order_by_that_gives_the_key_is_handed_back_by_it(bus, topic, replica):
    async def work(message: Message):
        if message.key == "k0":
            raise ValueError

    await bus.publish(topic, *numbered(20, keys=2))
    async with replica(work, order_by=lambda m: m.key, prefetch=4, redelivery=HOUR) as router:
        await until(lambda: router.work.stats().acked == 10)


async def test_any_other_order_by_keeps_its_messages_in_the_process(bus, topic, replica):
    async def fail(_: bytes):
        raise ValueError

    await bus.publish(topic, *numbered(20, keys=2))
    async with replica(fail, order_by=lambda _: "all", concurrency=2, redelivery=HOUR) as router:
        await until(lambda: router.work.stats().waiting == 20)
        assert (await bus.backlog(topic, "g")).set_aside == 0


@not_on_kafka
async def test_an_idle_replica_is_woken_when_a_key_is_left_to_it(bus, topic, replica, set_aside):
    finish, calls = anyio.Event(), []

    async def work(number: int):
        calls.append(number)
        await finish.wait()

    async with replica(work) as first:
        await bus.publish(topic, *numbered(1, keys=1))
        await until(lambda: calls)
        async with replica(work) as second:
            await bus.publish(topic, *numbered(1, 1, keys=1))
            await set_aside(1)
            first.work.stop()
            finish.set()
            await until(lambda: second.work.stats().acked)
    assert calls == [0, 1]


async def test_any_other_order_by_holds_through_a_restart(bus, topic, replica):
    calls = []

    async def work(number: int):
        await anyio.sleep(0.002)
        calls.append((number % 3, number))

    await bus.publish(topic, *numbered(600, keys=600))
    for count in (100, 200, 600):
        async with replica(work, order_by=lambda m: int(m.payload) % 3, concurrency=8):
            await until(lambda: len(calls) >= count)  # noqa: B023
    assert in_order(calls)


async def test_a_busy_key_does_not_cost_a_second_key_its_order(bus, topic, replica):
    calls = []

    async def work(number: int):
        await anyio.sleep(0.001)
        calls.append((number % 7, number))

    await bus.publish(topic, *(Message(str(n), key=f"dm{n}" if n % 4 else "a") for n in range(600)))
    async with replica(work, order_by=lambda m: (m.key, int(m.payload) % 7), concurrency=32):
        await until(lambda: len(calls) == 600)
    assert in_order(calls)


async def test_messages_requeued_for_another_group_cost_no_order(bus, topic, replica):
    calls = []

    async def work(number: int, message: Message):
        await anyio.sleep(0.003)
        calls.append((message.key, number))

    messages = numbered(900, keys=7)
    for message in messages[::3]:
        message.metadata[REQUEUED_FOR] = "other"
    async with AsyncExitStack() as stack:
        for _ in range(3):
            await stack.enter_async_context(replica(work, concurrency=4, prefetch=12))
        await bus.publish(topic, *messages)
        await drained(bus, topic, "g")
    assert (len(calls), in_order(calls)) == (600, True)


@pytest.mark.parametrize("how", ["large messages", "its own order_by", "a second key"])
async def test_a_hanging_key_that_fills_the_window_holds_up_no_other(bus, topic, replica, how):
    calls, go_on = [], anyio.Event()

    async def work(message: Message):
        if message.key == "hangs":
            await go_on.wait()
        calls.append((message.key, int(message.uuid)))

    size, count = (10**6, 80) if how == "large messages" else (1, 1500)
    orders = {"its own order_by": lambda m: m.key, "a second key": lambda m: (m.key, m.uuid)}
    options = {"order_by": orders[how]} if how in orders else {}
    for number in range(count):
        small = [Message(uuid=str(20 * number + n), key="goes") for n in range(20 * (size > 1))]
        await bus.publish(topic, Message(b"x" * size, uuid=str(number), key="hangs"), *small)
    await bus.publish(topic, Message(uuid="-1", key="last"))
    async with replica(work, concurrency=2, **options):
        await until(lambda: ("last", -1) in calls)
        go_on.set()
        await drained(bus, topic, "g")
    assert in_order(calls)


async def test_a_failing_key_with_second_keys_holds_up_those_alone(bus, topic, replica):
    calls, is_failing = [], True

    async def work(message: Message):
        if message.key == "group" and is_failing:
            raise ValueError
        calls.append(message.uuid)

    chat = [Message(uuid=str(n), key="group", metadata={"user": f"u{n}"}) for n in range(2500)]
    await bus.publish(topic, *chat)
    for user in ("u0", "u2499", "stranger"):
        await bus.publish(topic, Message(uuid=user, key=user, metadata={"user": user}))
    async with replica(work, order_by=lambda m: (m.key, m.metadata["user"]), redelivery=SECOND):
        await until(lambda: calls)
        assert calls == ["stranger"]
        is_failing = False
        await drained(bus, topic, "g")
    assert [call for call in calls if call.isdigit()] == [str(n) for n in range(2500)]
    assert calls.index("0") < calls.index("u0")
    assert calls.index("2499") < calls.index("u2499")


async def test_a_message_that_a_loop_leaves_unsettled_holds_up_no_other_key(bus, topic):
    await bus.publish(topic, *numbered(3000, keys=1), Message(key="other"))
    with anyio.fail_after(120):
        async with consume(bus, topic, group="g") as messages:
            assert [(await anext(messages)).key for _ in range(2)] == ["k0", "other"]


async def test_a_restart_in_an_outage_keeps_the_due_times(bus, topic, replica, set_aside):
    calls = Counter()

    async def put_off(number: int):
        calls[number] += 1
        raise RetryLater(60)

    await bus.publish(topic, *numbered(300))
    for _ in range(2):
        async with replica(put_off, prefetch=50) as router:
            await until(lambda: router.work.state == "stalled")
    assert set(calls.values()) == {1}
