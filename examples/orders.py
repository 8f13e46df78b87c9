"""Orders go in and invoices come out, though the tax service fails once on the way.

python examples/orders.py                       # in memory
python examples/orders.py redis://localhost     # the same on a broker
"""

import os
import sys
from dataclasses import dataclass

import anyio

from headrace import Message, Router
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url


@dataclass
class Order:
    id: int
    customer: str
    cents: int


@dataclass
class Invoice:
    order_id: int
    customer: str
    cents_with_tax: int


async def invoice(order: Order, message: Message) -> Invoice:
    if order.id == 2 and message.attempt == 1:
        # The order comes back. Meanwhile this customer's later orders wait, and others' do not.
        raise ConnectionError("the tax service did not answer")
    await anyio.sleep(0.01)
    return Invoice(order.id, order.customer, order.cents * 120 // 100)


def billing(bus) -> Router:
    router = Router("billing", bus)
    router.add_plugin(SignalsHandler())
    router.add_handler("invoice", invoice, topic="orders", publish_to="invoices", concurrency=32)
    return router


def service() -> Router:
    """For `headrace run orders:service`, on the broker that $HEADRACE_URL names."""
    return billing(from_url(os.environ.get("HEADRACE_URL", "memory://")))


async def main(url: str = "memory://") -> None:
    bus = from_url(url)
    router = billing(bus)
    orders = [Order(n, ["ada", "bob", "cyd"][n % 3], 1000 * n) for n in range(1, 7)]
    unbilled = {order.id for order in orders}

    @router.handler("show", topic="invoices", group=None)
    async def show(invoice: Invoice) -> None:
        print(invoice)
        unbilled.discard(invoice.order_id)
        if not unbilled:
            print(f"All {len(orders)} orders are invoiced.")
            await router.close()

    async with router:
        await bus.publish("orders", *(Message.of(order, key=order.customer) for order in orders))
        await router.handlers["show"].wait_stopped()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
