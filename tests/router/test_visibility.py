"""Nothing goes wrong in silence."""

import anyio
import pytest
import structlog

from headrace import CloseTimeoutError, Message, Router
from headrace.middlewares import IgnoreErrors
from headrace.pubsub.memory import MemoryPubSub
from tests.support.messages import QUICKLY, numbered
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


async def fail(_: bytes):
    raise ValueError("no")


async def ignore(_: bytes):
    pass


def accounted_for(logs):
    dropped = [line for line in logs if "ValueError" in line.get("error", "")]
    return sum(1 + line.get("similar_lines_suppressed", 0) for line in dropped)


async def test_every_dropped_message_is_counted_by_the_close(router, bus, logs):
    router.add_handler("h", fail, topic="in", middlewares=[IgnoreErrors(ValueError)])
    await bus.publish("in", *numbered(200))
    async with router:
        await bus.join()
    assert (accounted_for(logs), len(logs) < 12) == (200, True)


async def test_the_end_of_a_flood_is_counted_without_a_close(router, bus, logs, monkeypatch):
    monkeypatch.setattr("headrace._log._SECONDS_PER_LINE", 0.3)
    router.add_handler("h", fail, topic="in", middlewares=[IgnoreErrors(ValueError)])
    await bus.publish("in", *numbered(200))
    async with router:
        await until(lambda: accounted_for(logs) == 200)


async def test_a_stalled_handler_is_running_again_at_its_first_ack(router, bus, logs):
    healthy, states = False, []

    async def work(number: int):
        if not healthy:
            raise ValueError
        states.append(handler.state)

    # A private reader cannot hand its failing key back.
    handler = router.add_handler("h", work, topic="in", group=None, prefetch=20, redelivery=QUICKLY)
    async with router:
        await bus.publish("in", *numbered(40, keys=1))
        await until(lambda: handler.state == "stalled")
        healthy = True
        await bus.join(max_failures=10_000)
    assert states == ["stalled"] + ["running"] * 39


async def test_long_calls_and_waiting_keys_show_in_the_stats_and_are_no_stall(router, bus, logs):
    done = anyio.Event()

    async def work(message: Message):
        if message.key == "k0":
            raise ValueError
        await done.wait()

    handler = router.add_handler("h", work, topic="in", concurrency=2)
    await bus.publish("in", *numbered(2, keys=2))
    async with router:
        await until(lambda: handler.stats().longest_call > 0.05 and handler.stats().backing_off)
        assert handler.state == "running"
        done.set()


@pytest.mark.parametrize("middlewares", [[], [IgnoreErrors(ValueError)]])
async def test_a_cancelled_call_that_fails_in_its_clean_up_fails_the_close(bus, logs, middlewares):
    router, began = Router("test", bus, close_timeout=0.01), anyio.Event()

    async def hang(_: bytes):
        try:
            began.set()
            await anyio.sleep_forever()
        finally:
            raise ValueError("no rollback")

    router.add_handler("h", hang, topic="in", middlewares=middlewares)
    await bus.publish("in", Message(uuid="stuck"))
    with pytest.raises(CloseTimeoutError, match="stuck"):
        async with router:
            await began.wait()
    assert lines(logs, "clean-up")


async def test_two_handlers_that_split_a_group_are_named_at_start(router, logs):
    for name, group in [("a", "g"), ("b", "g"), ("c", "other"), ("d", None), ("e", None)]:
        router.add_handler(name, ignore, topic="in", group=group)
    router.add_handler("f", ignore, topic="in", group="g", subscriber=MemoryPubSub())
    async with router:
        pass
    assert [line["handlers"] for line in lines(logs, "share a topic")] == [["a", "b"]]


async def test_a_backend_writes_to_the_routers_logger(bus, logs):
    own = structlog.testing.LogCapture()
    router = Router("test", bus, logger=structlog.wrap_logger(None, processors=[own]))
    router.add_handler("h", ignore, topic="in")
    await bus.publish("in", Message())
    async with router:
        pass
    assert lines(own.entries, "history")
    assert logs == []
