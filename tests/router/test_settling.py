"""Acks, nacks, errors and redelivery."""

import asyncio
import gc
import io
import threading
import weakref

import anyio
import pytest
import structlog

from headrace import (
    Backoff,
    BrokerError,
    Message,
    PublishError,
    Reject,
    RetryLater,
    Router,
    in_batches,
)
from tests.support.messages import QUICKLY, numbered, numbers
from tests.support.spy import SpyPubSub
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio

NEVER = Backoff(initial=600, maximum=600)


@pytest.fixture
def bus():
    return SpyPubSub()


async def handle_all(router, bus, func, *inputs, **options):
    handler = router.add_handler("h", func, **{"topic": "in", "redelivery": QUICKLY} | options)
    if inputs:
        await bus.publish("in", *inputs)
    async with router:
        await bus.join(max_failures=100)
    return handler.stats()


async def test_an_input_is_committed_only_after_its_outputs_and_callbacks(router, bus):
    async def note(acked):
        await anyio.sleep(0.01)
        bus.events.append(("settled", acked))

    async def func(message):
        message.on_settled(note)
        return "output"

    await handle_all(router, bus, func, Message("input"), publish_to="out")
    assert [event for event in bus.events if event[0] in ("publish", "settled", "commit")][1:] == [
        ("publish", "out", [b"output"]),
        ("settled", True),
        ("commit", "in", [b"input"]),
    ]


async def test_a_failed_message_returns_as_a_fresh_object_that_knows_why(router, bus):
    seen, verdicts, error = [], [], ValueError("not yet")

    async def func(message):
        seen.append((message.attempt, message.last_error, message.payload, dict(message.metadata)))
        message.on_settled(verdicts.append)
        message.payload, message.metadata["a"] = b"changed", "changed"
        if message.attempt < 3:
            raise error

    stats = await handle_all(router, bus, func, Message("x", metadata={"a": "1"}))
    assert seen == [(n, None if n == 1 else error, b"x", {"a": "1"}) for n in (1, 2, 3)]
    assert verdicts == [False, False, True]
    assert (stats.received, stats.acked, stats.nacked) == (1, 1, 2)


async def test_a_stray_cancellation_is_a_failure_like_any_other(router, bus):
    async def func(message):
        if message.attempt == 1:
            await anyio.sleep(0)
            raise asyncio.CancelledError

    stats = await handle_all(router, bus, func, *numbered(3))
    assert (stats.acked, stats.nacked) == (3, 3)


async def test_retry_later_uses_its_own_delay_and_spends_no_attempt(router, bus, logs):
    attempts = []

    async def func(message):
        attempts.append(message.attempt)
        if len(attempts) < 4:
            raise RetryLater(0)

    await handle_all(router, bus, func, Message(), redelivery=NEVER)
    assert attempts == [1, 1, 1, 1]
    assert not lines(logs, "failed")


async def test_a_nack_drops_the_outputs_and_waits_for_the_call_to_end(router, bus):
    events = []

    async def func(message):
        events.append("start")
        if message.attempt == 1:
            message.nack(0)
            await anyio.sleep(0.03)
        events.append("end")
        return message.attempt

    await handle_all(
        router, bus, func, Message(), publish_to="out", concurrency=2, redelivery=NEVER
    )
    assert events == ["start", "end", "start", "end"]
    assert numbers(bus.messages("out")) == [2]


@pytest.mark.parametrize("in_thread", [False, True])
async def test_an_ack_in_mid_call_is_committed_and_frees_the_key(router, bus, logs, in_thread):
    finish = threading.Event()

    def plain(message):
        if message.payload == b"0":
            message.ack()
            finish.wait(20)
            raise ValueError("too late to matter")

    async def waiting(message):
        if message.payload == b"0":
            message.ack()
            await until(finish.is_set)
            raise ValueError("too late to matter")

    handler = router.add_handler("h", plain if in_thread else waiting, topic="in", concurrency=2)
    await bus.publish("in", *numbered(2, keys=1))
    async with router:
        await bus.join()
        assert handler.stats().running == 1
        finish.set()
    assert (handler.stats().acked, handler.stats().nacked) == (2, 0)
    assert len(lines(logs, "failed after its ack")) == 1


async def test_a_callback_that_fails_is_logged_and_the_ack_stands(router, bus, logs):
    stats = await handle_all(router, bus, lambda m: m.on_settled(lambda _: 1 / 0), Message())
    assert (stats.acked, stats.nacked) == (1, 0)
    assert "ZeroDivisionError" in lines(logs, "on_settled")[0]["error"]


async def test_endless_failure_backs_off_and_the_log_says_how_to_end_it(router, bus, logs):
    async def func(message):
        secret = "hunter" + "2"  # noqa: F841
        raise ValueError("always")

    redelivery = Backoff(initial=0.001, factor=4, jitter=0)
    handler = router.add_handler("h", func, topic="in", redelivery=redelivery)
    await bus.publish("in", Message())
    async with router:
        await until(lambda: handler.stats().nacked == 4)
        await bus.publish("in", *numbered(200))
        await until(lambda: handler.stats().nacked > 400)
    failures = lines(logs, "message failed")
    assert [line["retry_in"] for line in failures[:4]] == [0.001, 0.004, 0.016, 0.064]
    assert len(failures) <= 7
    assert "PoisonQueue" in failures[0]["hint"]
    assert "in func" in failures[0]["exception"]
    assert "exc_info" not in failures[0]
    assert (await bus.backlog("in", "test.h")).waiting == 201


async def test_a_rejected_message_is_kept_at_the_longest_back_off(router, bus, logs):
    async def func(number: int): ...

    router.add_handler("h", func, topic="in")
    await bus.publish("in", Message("not a number"), Message("1"))
    async with router:
        await until(lambda: router.handlers["h"].stats().acked == 1)
        with pytest.raises(Reject, match="not JSON for int"):
            await bus.join()
    assert [line["retry_in"] for line in lines(logs, "message failed")] == [30]
    assert (await bus.backlog("in", "test.h")).waiting == 1


async def test_a_failed_publish_repeats_only_what_it_left_unsent_and_no_call(router, bus):
    calls, refused = [], []

    async def refuse_odd_ones_once(topic, messages):
        odd = [m for m in messages if int(m.payload) % 2 and m.uuid not in refused]
        if topic == "out" and odd:
            refused.extend(m.uuid for m in odd)
            await super(SpyPubSub, bus).publish(topic, *(m for m in messages if m not in odd))
            raise PublishError("no luck", unsent=odd)

    async def func(number: int):
        calls.append(number)
        return number

    bus.before["publish"] = refuse_odd_ones_once
    await handle_all(router, bus, func, *numbered(100), publish_to="out")
    assert (len(calls), len(refused)) == (100, 50)
    assert sorted(numbers(bus.messages("out"))) == list(range(100))


async def test_any_other_error_means_that_nothing_was_published(router, bus):
    def fail_once(topic, messages):
        if topic == "out":
            del bus.before["publish"]
            raise OSError("down")

    bus.before["publish"] = fail_once
    stats = await handle_all(router, bus, lambda m: m.payload, *numbered(5), publish_to="out")
    assert stats.nacked >= 1
    assert sorted(numbers(bus.messages("out"))) == list(range(5))


async def test_one_output_that_is_too_large_fails_only_its_own_input(router, bus):
    def refuse_large(topic, messages):
        if any(len(message.payload) > 100 for message in messages):
            raise PublishError("too large", unsent=messages, permanent=True)

    async def func(number: int):
        return "x" * 1000 if number == 50 else number

    bus.before["publish"] = refuse_large
    handler = router.add_handler("h", func, topic="in", publish_to="out")
    await bus.publish("in", *numbered(100))
    async with router:
        await until(lambda: handler.stats().acked == 99)
        with pytest.raises(PublishError, match="too large"):
            await bus.join()
    assert handler.stats().nacked == 2
    assert sorted(numbers(bus.messages("out"))) == [n for n in range(100) if n != 50]


@pytest.mark.parametrize("merges", [True, False])
async def test_outputs_share_a_call_only_if_the_publisher_merges(router, bus, merges):
    async def func(message):
        return [Message("a"), Message("b")]

    bus.merges_publishes = merges
    await handle_all(router, bus, func, *numbered(200), publish_to="out")
    sizes = [len(event[2]) for event in bus.events if event[:2] == ("publish", "out")]
    assert sum(sizes) == 400
    assert (max(sizes) > 2) == merges


async def test_a_message_waiting_for_its_publish_holds_no_worker(router, bus):
    release = anyio.Event()
    bus.before["publish"] = lambda topic, _: release.wait() if topic == "slow" else None

    async def func(number: int):
        return Message(to="slow" if number == 0 else "quick")

    handler = router.add_handler("h", func, topic="in")
    await bus.publish("in", *numbered(10))
    async with router:
        await until(lambda: handler.stats().acked == 9)
        release.set()
        await bus.join()


@pytest.mark.parametrize("action", ["fetch", "commit"])
async def test_an_outage_shows_in_the_state_and_is_ridden_out(router, bus, logs, action):
    def fail(*_):
        raise BrokerError("down")

    bus.before[action] = fail
    handler = router.add_handler("h", lambda _: None, topic="in")
    await bus.publish("in", *numbered(3))
    async with router:
        await until(lambda: handler.state == "reconnecting")
        bus.before.clear()
        await bus.join()
        assert handler.state == "running"
    assert lines(logs, f"{action} failed")
    assert handler.stats().acked == 3


@pytest.mark.parametrize("action", ["fetch", "commit"])
async def test_a_permanent_error_is_raised_by_run_as_itself(bus, action):
    def fail(*_):
        raise BrokerError("the token was revoked", permanent=True)

    bus.before[action] = fail
    router = Router("test", bus)
    handler = router.add_handler("h", lambda _: None, topic="in")
    await bus.publish("in", Message())
    with pytest.raises(BrokerError, match="revoked"):
        await router.run()
    assert (handler.state, router.is_closed, bus.names[-1]) == ("failed", True, "close")


async def test_a_withdrawn_message_is_not_started_retried_published_or_committed(router, bus):
    started, finish = [], anyio.Event()

    async def func(number: int):
        started.append(number)
        if number == 1:
            raise ValueError("backs off")
        await finish.wait()
        return number

    handler = router.add_handler(
        "h", func, topic="in", publish_to="out", concurrency=2, redelivery=NEVER
    )
    await bus.publish("in", *numbered(6, keys=2))
    async with router:
        await until(lambda: len(bus.fetched) == 6 and handler.stats().nacked)
        running, backing_off, queued = bus.fetched[:3]
        assert not running.withdraw(unless_started=True)
        assert backing_off.withdraw(unless_started=True)
        assert queued.withdraw(unless_started=True)
        assert running.withdraw()
        await until(lambda: 3 in started)
        assert 4 not in started
        finish.set()
        await until(lambda: handler.stats().acked == 3)
    assert sorted(started) == [0, 1, 3, 4, 5]
    assert sorted(numbers(bus.messages("out"))) == [3, 4, 5]
    assert (await bus.backlog("in", "test.h")).waiting == 3


async def test_a_message_requeued_for_one_group_is_passed_over_by_the_others(router, bus):
    seen = []

    async def func(message):
        seen.append(message.metadata)

    router.add_handler("failed", func, topic="in")
    router.add_handler("succeeded", func, topic="in")
    await bus.publish("in", Message(metadata={"_headrace_requeued_for": "test.failed", "a": "1"}))
    async with router:
        await drained(bus, "in", "test.succeeded")
        await bus.join()
    assert seen == [{"a": "1"}]


@pytest.mark.parametrize("place", ["publish", "fetch", "commit", "callback", "batch"])
async def test_a_stray_cancellation_anywhere_else_stops_nothing(router, bus, place):
    strays = [asyncio.CancelledError()]

    def stray(*_):
        if strays:
            raise strays.pop()

    async def func(message):
        message.on_settled(stray if place == "callback" else lambda _: None)
        return "output"

    async def batched(messages):
        stray()

    await bus.publish("in", *numbered(3))
    bus.before[place] = stray
    chosen = in_batches(batched, wait=0) if place == "batch" else func
    stats = await handle_all(router, bus, chosen, publish_to="out", topic="in")
    assert (strays, stats.acked) == ([], 3)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_the_task_of_an_earlier_call_stops_nothing(router, bus):
    tasks = []

    async def func(message):
        tasks.append(asyncio.current_task())

    handler = router.add_handler("h", func, topic="in")
    async with router:
        for _ in range(3):
            await bus.publish("in", Message())
            await bus.join()
            tasks[-1].cancel()
            await anyio.wait_all_tasks_blocked()
        assert (handler.state, handler.stats().acked) == ("running", 3)


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("error", [ValueError("caf\udce9"), Unspeakable()])
async def test_an_error_that_is_hard_to_print_is_logged_all_the_same(bus, error):
    async def func(message):
        if message.attempt == 1:
            raise error

    strict = io.TextIOWrapper(io.BytesIO(), encoding="utf-8")
    logger = structlog.wrap_logger(structlog.PrintLogger(strict))
    await handle_all(Router("test", bus, logger=logger), bus, func, Message())
    assert b"message failed" in strict.buffer.getvalue()


async def test_endless_failure_holds_no_endless_chain_of_errors(router, bus):
    class Local: ...

    alive = weakref.WeakSet()

    async def func(message):
        alive.add(local := Local())  # noqa: F841
        raise ValueError("always")

    handler = router.add_handler("h", func, topic="in", redelivery=Backoff(0, 0))
    await bus.publish("in", Message())
    async with router:
        await until(lambda: handler.stats().nacked > 60)
        gc.collect()
        assert len(alive) <= 10


async def test_acking_first_does_not_let_outputs_pile_up(router, bus):
    async def func(message):
        message.ack()
        return "output"

    release = anyio.Event()
    handler = router.add_handler("h", func, topic="in", publish_to="out", prefetch=10)
    await bus.publish("in", *numbered(100))
    bus.before["publish"] = lambda *_: release.wait()
    async with router:
        await until(lambda: handler.stats().acked >= 10)
        await anyio.wait_all_tasks_blocked()
        assert handler.stats().acked <= 20
        release.set()
        await until(lambda: len(bus.messages("out")) == 100)


async def test_a_fetch_that_is_too_big_to_succeed_is_tried_smaller(router, bus):
    def refuse_big():
        if bus.limits[-1] > 50:
            raise BrokerError("timed out")

    async def func(message): ...

    bus.before["fetch"] = refuse_big
    assert (await handle_all(router, bus, func, *numbered(200))).acked == 200
