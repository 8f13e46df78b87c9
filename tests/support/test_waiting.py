import pytest

from headrace import Message
from headrace.pubsub.memory import MemoryPubSub
from tests.support.waiting import drained, wait_until


def test_a_wait_that_times_out_shows_its_condition_and_what_that_read():
    seen = ["one"]
    with pytest.raises(TimeoutError, match=r"(?s)len\(seen\) == 2.*seen = \['one'\]"):
        wait_until(lambda: len(seen) == 2, 0.01)


@pytest.mark.anyio
async def test_a_group_that_does_not_drain_shows_what_is_left():
    async with MemoryPubSub() as bus, bus.subscribe("orders", group="billing"):
        await bus.publish("orders", Message())
        with pytest.raises(TimeoutError, match=r"(?s)waiting=1.*billing"):
            await drained(bus, "orders", "billing", 0.05)


def test_a_wait_outlasts_its_timeout_while_what_it_reads_grows():
    seen = []
    assert wait_until(lambda: seen.append(0) or len(seen) == 10, 0.3)


def test_endless_progress_ends_a_wait_too():
    with pytest.raises(TimeoutError):
        wait_until(lambda: False, 0.02, progress=object)
