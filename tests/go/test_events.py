from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from headrace import Message, Router, by_type, event
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


@event("main.OrderPlaced", key="order_id")
@dataclass
class OrderPlaced:
    order_id: str
    at: datetime
    items: list[str] | None  # Go writes a nil slice as null.
    receipt: bytes


@event("main.OrderPaid", key="order_id")
@dataclass
class OrderPaid:
    order_id: str
    cents: int


@event("main.OrderShipped")
@dataclass
class OrderShipped:
    order_id: str


NOON = datetime(2030, 1, 2, 12, 0, 0, 123456, UTC)
PLACED = OrderPlaced("é<7>", NOON, ["tea"], b"\xff\xfe")
PAID = OrderPaid("é<7>", 2**63 - 1)
PLACED_IN_GO = {
    "order_id": "é<7>",
    "at": "2030-01-02T12:00:00.123456Z",
    "items": ["tea"],
    "receipt": "//4=",
}
PAID_IN_GO = {"order_id": "é<7>", "cents": 2**63 - 1}


async def test_events_from_go_reach_the_function_for_their_type(bus, go, topic):
    placed, paid = [], []

    async def on_placed(order: OrderPlaced):
        placed.append(order)

    async def on_paid(order: OrderPaid):
        paid.append(order)

    very_go = PLACED_IN_GO | {"at": "2030-01-02T13:00:00.123456001+01:00", "items": None}
    inputs = [{"placed": PLACED_IN_GO}, {"placed": very_go}, {"paid": PAID_IN_GO}]
    await go("publish-events", topic, inputs=inputs).finished()
    router = Router("python", bus)
    router.add_handler("orders", by_type(on_placed, on_paid), topic=topic)
    async with router:
        await until(lambda: len(placed + paid) == 3, 60)

    assert placed == [PLACED, OrderPlaced("é<7>", NOON, None, b"\xff\xfe")]
    assert paid == [PAID]


async def test_events_reach_the_go_handler_for_their_type(bus, go, topic):
    await bus.publish(topic, *map(Message.of, [PLACED, OrderShipped("unknown to Go"), PAID]))

    printed = await go("print-events", topic).printed(2)

    assert printed == [{"placed": PLACED_IN_GO}, {"paid": PAID_IN_GO}]
