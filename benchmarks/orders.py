"""The typed payload, and the handlers that people write for it."""

import asyncio

from pydantic import BaseModel


class Line(BaseModel):
    sku: str
    quantity: int
    price: float


class Order(BaseModel):
    id: int
    customer: str
    address: str
    lines: list[Line]


class Invoice(BaseModel):
    order: int
    customer: str


ORDER = Order(
    id=1_000_001,
    customer="Ada Lovelace",
    address="12 St James's Square, London",
    lines=[Line(sku=f"sku-{number:08}", quantity=number, price=19.99) for number in (1, 2, 3)],
)
ORDER_JSON = ORDER.model_dump_json().encode()


async def never_awaits(order: Order) -> None:
    pass


async def awaits_once(order: Order) -> None:
    await asyncio.sleep(0)


async def returns_a_result(order: Order) -> Invoice:
    await asyncio.sleep(0)
    return Invoice(order=order.id, customer=order.customer)


async def sleeps(order: Order) -> None:
    await asyncio.sleep(0.01)


def plain_def(order: Order) -> None:
    pass


async def takes_a_batch(orders: list[Order]) -> None:
    await asyncio.sleep(0)
