"""Takes an order's payment, or cancels the order if none has come in time.

Both functions change only an order that is still `placed`, so a repeated message does nothing.
"""

from typing import Annotated

from headrace import Blueprint, Depends, Message, by_type

from .database import Boxes, Order, Session
from .events import OrderCancelled, OrderPaid, PaymentDue, PaymentOffered


class Bank:
    """Stands in for a payment provider."""

    async def charge(self, card: str, idempotency_key: str) -> bool:
        return card == "good"


async def charge(
    offer: PaymentOffered,
    message: Message,
    db: Session,
    boxes: Boxes,
    bank: Annotated[Bank, Depends(Bank, scope="router")],
) -> None:
    order = await db.get_one(Order, offer.order_id)
    # The bank is called before the first write, which on SQLite locks the file.
    if order.state == "placed" and await bank.charge(offer.card, idempotency_key=message.uuid):
        order.state = "paid"
        await boxes.publish_in(db, "orders", Message.of(OrderPaid(order.id, order.email)))


async def cancel_unpaid(due: PaymentDue, db: Session, boxes: Boxes) -> None:
    order = await db.get_one(Order, due.order_id)
    if order.state == "placed":
        order.state = "cancelled"
        cancelled = OrderCancelled(order.id, order.item, order.count, order.email)
        await boxes.publish_in(db, "orders", Message.of(cancelled))


payment = Blueprint()
# As one handler, they never run at once for one order: it cannot be both paid and cancelled.
payment.add_handler("payment", by_type(charge, cancel_unpaid), topic="orders")
