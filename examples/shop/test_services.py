"""The services' unit tests. They need no server, and pass under either plugin.

pytest examples/shop -o anyio_mode=auto
pytest examples/shop -p no:anyio -p asyncio -o asyncio_mode=auto
"""

from unittest.mock import AsyncMock

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from headrace import Message, Requester
from headrace.pubsub.memory import MemoryPubSub

from .app import services
from .database import Order, prepared
from .events import OrderPaid, OrderPlaced, PaymentDue, PaymentOffered, Stock
from .mail import Mailer
from .payment import Bank


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def bank():
    return AsyncMock(Bank)


@pytest.fixture
def mailer():
    return AsyncMock(Mailer)


@pytest.fixture
async def db(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_DATABASE", f"sqlite+aiosqlite:///{tmp_path}/shop.db")
    async with prepared() as engine, AsyncSession(engine) as db:
        db.add(Order(id=1, item="tea", count=2, email="ada@example.com"))
        await db.commit()
        yield db


@pytest.fixture
async def bus(db, bank, mailer):
    router = services(bus := MemoryPubSub())
    router.overrides[Bank] = lambda: bank
    router.overrides[Mailer] = lambda: mailer
    async with router:
        yield bus


@pytest.mark.parametrize(("accepted", "state"), [(True, "paid"), (False, "cancelled")])
async def test_an_order_is_cancelled_unless_it_is_paid_in_time(bus, db, bank, accepted, state):
    bank.charge.return_value = accepted
    await bus.publish("orders", Message.of(PaymentDue(1), delay=1800))
    await bus.publish("orders", Message.of(PaymentOffered(1, "a card")))
    await bus.advance(1800)
    await bus.join()
    assert (await db.get_one(Order, 1)).state == state


async def test_a_cancelled_order_is_not_charged(bus, bank):
    await bus.publish("orders", Message.of(PaymentDue(1)), Message.of(PaymentOffered(1, "a card")))
    await bus.join()
    bank.charge.assert_not_called()


async def test_an_order_that_arrives_twice_is_taken_from_stock_once(bus):
    placed = Message.of(OrderPlaced(1, "tea", 2))
    await bus.publish("orders", placed, placed.copy())
    await bus.join()
    async with Requester(bus) as requester:
        assert await requester.request("stock.check", "tea", reply=Stock) == Stock(8)


async def test_the_customer_is_told_of_a_payment(bus, mailer):
    await bus.publish("orders", Message.of(OrderPaid(1, "ada@example.com")))
    await bus.join()
    mailer.send.assert_awaited_once_with("ada@example.com", "Order 1 is paid.")
