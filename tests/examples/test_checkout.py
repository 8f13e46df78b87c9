from contextlib import asynccontextmanager

import anyio
import pytest
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError

from examples.checkout import Checkout, Payment, main
from tests.support.waiting import drained, until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    driver = {"sqlite": "sqlite+aiosqlite", "postgres": "postgresql+asyncpg"}[request.param]
    return f"{driver}:{request.getfixturevalue(f'{request.param}_url').partition(':')[2]}"


@asynccontextmanager
async def running(url):
    """A shop, and the charges that its provider has refunded."""

    async def refund(charge: str) -> str:
        refunds.append(charge)
        return f"refund of {charge}"

    shop, refunds = Checkout(url, refund), []
    try:
        await shop.create_table()
        async with shop.router:
            yield shop, refunds
    finally:
        await shop.engine.dispose()


async def published(shop, topic):
    return [message async for batch in shop.bus.history(topic) for message in batch]


async def settled(shop):
    """Each order's state, once nothing is left to do."""

    async def no_timer_waits():
        return not await shop.bus.count_delayed("deadlines")

    await until(no_timer_waits)
    for topic, handler in [("deadlines", "expire"), ("payments", "settle"), ("refunds", "refund")]:
        await drained(shop.bus, topic, f"checkout.{handler}")
    async with shop.engine.connect() as connection:
        return dict((await connection.execute(text("SELECT id, state FROM orders"))).all())


async def test_a_payment_in_time_cancels_the_deadline_and_ships_once(url):
    async with running(url) as (shop, refunds):
        await shop.place("tea", pay_within=3600)
        for _ in range(3):
            await shop.webhook(Payment("tea", "first"))
        assert await settled(shop) == {"tea": "paid"}
        await shop.webhook(Payment("tea", "second"))
        await shop.webhook(Payment("no such order", "third"))
        await settled(shop)
        assert (len(await published(shop, "shipments")), sorted(refunds)) == (
            1,
            ["second", "third"],
        )


async def test_a_late_payment_is_refunded_once_though_recording_that_fails(url, monkeypatch, logs):
    async def publish_in(connection, topic, message):
        if topic == "refunded" and failures:
            raise failures.pop()
        await publish(connection, topic, message)

    async with running(url) as (shop, refunds):
        await shop.place("tea", pay_within=0.05)
        assert await settled(shop) == {"tea": "expired"}
        publish, failures = shop.bus.publish_in, [ConnectionError(), ConnectionError()]
        monkeypatch.setattr(shop.bus, "publish_in", publish_in)
        for _ in range(3):
            await shop.webhook(Payment("tea", "late"))
        assert await settled(shop) == {"tea": "expired"}
        assert [each.payload for each in await published(shop, "refunded")] == [b"refund of late"]
        assert (refunds, failures, await published(shop, "shipments")) == (["late"], [], [])


async def test_an_order_that_is_rolled_back_moves_no_deadline(url):
    async with running(url) as (shop, _):
        await shop.place("tea", pay_within=0.5)
        with pytest.raises(IntegrityError):
            await shop.place("tea", pay_within=3600)
        assert await settled(shop) == {"tea": "expired"}


async def test_payments_that_race_their_deadlines_on_two_replicas_ship_or_are_refunded(url):
    async def buy(order):
        await shop.place(order, pay_within=0.3)
        await anyio.sleep(int(order) / 50)
        await shop.webhook(Payment(order, order))

    async with running(url) as (shop, refunds), running(url) as (_, other_refunds):
        async with anyio.create_task_group() as buyers:
            for number in range(30):
                buyers.start_soon(buy, str(number))
        states = await settled(shop)
        shipped = [each.json(Payment).order for each in await published(shop, "shipments")]
    outcomes = [(order, "paid") for order in shipped]
    outcomes += [(order, "expired") for order in refunds + other_refunds]
    assert (sorted(outcomes), len(states)) == (sorted(states.items()), 30)


async def test_it_runs(capsys, logs):
    await main()
    assert capsys.readouterr().out.splitlines()[1:] == [
        "expired: cake",
        "refunded: refund of charge 2",
    ]
