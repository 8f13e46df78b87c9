"""An order is cancelled unless it is paid within two hours.

A payment that fails is tried again after a minute, ten minutes and an hour. All that waits is in
the broker, so it lasts through restarts. Here that is in memory, and its clock is moved by hand.

python examples/unpaid_orders.py
"""

from collections.abc import Awaitable, Callable
from datetime import timedelta

import anyio

from headrace import Backoff, Message, Router
from headrace.middlewares import PoisonQueue
from headrace.pubsub.memory import MemoryPubSub


def shop(bus, charge: Callable[[str], Awaitable[None]], orders: dict[str, str]) -> Router:
    router = Router("shop", bus)

    @router.handler("place", topic="orders")
    async def place(order: str) -> list[Message]:
        orders.setdefault(order, "placed")
        return [
            Message(order, to="deadlines", uuid=order, delay=timedelta(hours=2)),
            Message(order, to="payments"),
        ]

    @router.handler(
        "pay",
        topic="payments",
        redelivery=Backoff(60, 3600, 10, jitter=0),
        middlewares=[PoisonQueue("payments.failed", max_attempts=4)],
    )
    async def pay(order: str) -> None:
        if orders[order] == "placed":
            await charge(order)
            orders[order] = "paid"
        await bus.cancel_delayed("deadlines", order)

    @router.handler("cancel", topic="deadlines")
    async def cancel(order: str) -> None:
        if orders[order] == "placed":  # A payment may have come just too late to cancel this.
            orders[order] = "cancelled"

    return router


async def main() -> None:
    bus, orders = MemoryPubSub(), {}
    refusals = {"good card": 0, "empty account": 2, "expired card": 99}

    async def charge(order: str) -> None:
        refusals[order] -= 1
        if refusals[order] >= 0:
            raise ConnectionRefusedError("the bank declined")

    async with shop(bus, charge, orders):
        await bus.publish("orders", *map(Message, refusals))
        for minutes in (5, 10, 110):
            await bus.advance(timedelta(minutes=minutes))
            print(f"{minutes} minutes later: {orders}")


if __name__ == "__main__":
    anyio.run(main)
