import asyncio

import anyio
import pytest

from headrace import BrokerError, consume
from tests.support.messages import numbered, numbers
from tests.support.spy import SpyPubSub

pytestmark = pytest.mark.anyio


async def test_messages_can_be_collected_and_acked_together(bus):
    await bus.publish("in", *numbered(50))
    async with consume(bus, "in", group="g") as messages:
        batch = [await anext(messages) for _ in range(50)]
        for message in batch:
            await anyio.to_thread.run_sync(message.ack)
        await bus.join()
    assert numbers(batch) == list(range(50))


@pytest.mark.parametrize("ending", ["break", "error", "cancel"])
async def test_however_the_block_ends_acks_are_committed(bus, no_task_survives, ending):
    check = no_task_survives()
    await bus.publish("in", *numbered(10))
    try:
        with anyio.CancelScope() as scope:
            async with consume(bus, "in", group="g") as messages:
                for _ in range(3):
                    (await anext(messages)).ack()
                unsettled = await anext(messages)
                if ending == "error":
                    raise KeyError
                if ending == "cancel":
                    scope.cancel()
                    await anyio.sleep_forever()
    except KeyError:
        assert ending == "error"
    unsettled.ack()
    backlog = await bus.backlog("in", "g")
    assert (backlog.waiting, backlog.pending) == (7, 0)
    check()


async def test_the_loop_ends_when_the_backend_closes(bus):
    seen = []
    async with consume(bus, "in") as messages:
        await bus.publish("in", *numbered(1))
        async for message in messages:
            seen.append(message)
            message.ack()
            await bus.aclose()
    assert numbers(seen) == [0]


@pytest.mark.parametrize("action", ["subscribe", "fetch"])
async def test_a_permanent_error_is_raised_as_itself(action):
    def fail(*_):
        raise BrokerError("gone", permanent=True)

    bus = SpyPubSub()
    bus.before[action] = fail
    with pytest.raises(BrokerError, match="gone"):
        async with consume(bus, "in") as messages:
            await anext(messages)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_bare_event_loop_callback_can_settle_a_message(bus):
    await bus.publish("in", *numbered(1))
    async with consume(bus, "in", group="g") as messages:
        asyncio.get_running_loop().call_soon((await anext(messages)).nack, 0)
        assert (await anext(messages)).attempt == 2
