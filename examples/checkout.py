"""A checkout with a deadline. A payment that comes too late, or on top of another, is refunded.

    place   -> a timer in "deadlines" -> expire
    webhook -> "payments" -> settle -> "shipments", or "refunds" -> refund

The order's row decides a race between the payment and the deadline: only one finds it "open".
Cancelling the timer is not enough, since one that has come due cannot be cancelled.

python examples/checkout.py
"""

import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from headrace import Message, Router, consume, step
from headrace.pubsub import from_url

ORDERS = text("CREATE TABLE IF NOT EXISTS orders (id text PRIMARY KEY, state text, charge text)")
OPEN = text("INSERT INTO orders VALUES (:order, 'open', NULL)")
PAY = text(
    "UPDATE orders SET state = 'paid', charge = :charge WHERE id = :order AND state = 'open'"
)
EXPIRE = text("UPDATE orders SET state = 'expired' WHERE id = :order AND state = 'open'")
PAID_BY = text("SELECT 1 FROM orders WHERE id = :order AND charge = :charge")


@dataclass
class Payment:
    order: str
    charge: str


class Checkout:
    """`url` is of SQLite or Postgres. `refund` takes a charge's id, and gives the refund's."""

    def __init__(self, url: str, refund: Callable[[str], Awaitable[str]]) -> None:
        self.engine, self.bus = create_async_engine(url), from_url(url)
        self._refund = refund
        self.router = router = Router("checkout", self.bus)
        router.add_handler("settle", self.settle, topic="payments", concurrency=8)
        router.add_handler("expire", self.expire, topic="deadlines", concurrency=8)
        router.add_handler("refund", self.refund, topic="refunds", concurrency=8)

    async def create_table(self) -> None:
        async with self.engine.begin() as connection:
            await connection.execute(ORDERS)

    async def place(self, order: str, pay_within: float) -> None:
        async with self.engine.begin() as connection:
            deadline = Message(order, delay=pay_within, timer=order)
            await self.bus.publish_in(connection, "deadlines", deadline)
            await connection.execute(OPEN, {"order": order})

    async def webhook(self, payment: Payment) -> None:
        """Call it from the web route, once that has checked the provider's signature."""
        await self.bus.publish("payments", Message.of(payment, uuid=payment.charge))

    async def settle(self, payment: Payment, message: Message) -> None:
        async with self.engine.begin() as connection:
            await self.bus.mark_handled(connection, message)  # A repeated webhook ends here.
            if (await connection.execute(PAY, vars(payment))).rowcount:
                await self.bus.cancel_delayed_in(connection, "deadlines", timer=payment.order)
                await self.bus.publish_in(connection, "shipments", Message.of(payment))
            elif not await connection.scalar(PAID_BY, vars(payment)):  # The inbox forgets in time.
                await self.bus.publish_in(connection, "refunds", Message.of(payment))

    async def expire(self, order: str) -> None:
        async with self.engine.begin() as connection:
            if (await connection.execute(EXPIRE, {"order": order})).rowcount:
                await self.bus.publish_in(connection, "expired", Message(order))

    async def refund(self, payment: Payment, message: Message) -> None:
        # A crash inside the step repeats it, so give the provider the charge as idempotency key.
        refund_id = await step("refund", self._refund, payment.charge)
        async with self.engine.begin() as connection:
            await self.bus.mark_handled(connection, message)
            await self.bus.publish_in(connection, "refunded", Message(refund_id, key=payment.order))


async def main() -> None:
    async def refund(charge: str) -> str:
        return f"refund of {charge}"

    async def show_first(topic: str) -> None:
        async with consume(shop.bus, topic, start="earliest") as messages:
            print(f"{topic}: {(await anext(messages)).payload.decode()}")

    with tempfile.TemporaryDirectory() as folder:
        shop = Checkout(f"sqlite+aiosqlite:///{folder}/shop.db", refund)
        await shop.create_table()
        async with shop.router:
            await shop.place("tea", pay_within=1800)
            await shop.webhook(Payment("tea", "charge 1"))
            await show_first("shipments")
            await shop.place("cake", pay_within=0.1)
            await show_first("expired")
            await shop.webhook(Payment("cake", "charge 2"))
            await show_first("refunded")
        await shop.engine.dispose()


if __name__ == "__main__":
    anyio.run(main)
