"""Tells the customer. No transaction covers an email, so a crash may send one twice."""

from typing import Annotated

from headrace import Blueprint, Depends

from .events import OrderCancelled, OrderPaid

mail = Blueprint()


class Mailer:
    """Stands in for a mail server."""

    async def send(self, to: str, text: str) -> None:
        print(f"To {to}: {text}", flush=True)


@mail.handler("mail", topic="orders")
async def tell(
    order: OrderPaid | OrderCancelled, mailer: Annotated[Mailer, Depends(Mailer, scope="router")]
) -> None:
    outcome = "paid" if isinstance(order, OrderPaid) else "cancelled"
    await mailer.send(order.email, f"Order {order.order_id} is {outcome}.")
