import pytest

from examples.unpaid_orders import main, shop
from headrace import Message
from headrace.pubsub.memory import MemoryPubSub

pytestmark = pytest.mark.anyio


async def test_it_tells_what_became_of_each_order(capsys, logs):
    await main()
    assert capsys.readouterr().out.splitlines()[-1] == (
        "110 minutes later: "
        "{'good card': 'paid', 'empty account': 'paid', 'expired card': 'cancelled'}"
    )


async def test_a_payment_is_retried_after_a_minute_ten_minutes_and_an_hour(logs):
    async def decline(order):
        charges.append(order)
        raise ConnectionRefusedError

    bus, orders, charges, counts = MemoryPubSub(), {}, [], []
    async with shop(bus, decline, orders):
        await bus.publish("orders", Message("7"))
        for seconds in (50, 20, 580, 20, 3580, 20):
            await bus.advance(seconds)
            counts.append(len(charges))
        assert (counts, orders) == ([1, 2, 2, 3, 3, 4], {"7": "placed"})
        await bus.advance(3600)
        await bus.join()
    assert (orders, len(bus.messages("payments.failed"))) == ({"7": "cancelled"}, 1)
