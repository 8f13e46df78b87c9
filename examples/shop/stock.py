"""Counts what is on the shelves. A check reserves nothing, so a count below 0 is a back order."""

from sqlalchemy import update

from headrace import Blueprint, Message
from headrace.middlewares import Reply

from .database import Boxes, Session, Shelf
from .events import OrderCancelled, OrderPlaced, Stock

stock = Blueprint()


@stock.handler("check", topic="stock.check", middlewares=[Reply()])
async def check(item: str, db: Session) -> Stock:
    shelf = await db.get(Shelf, item)
    return Stock(max(shelf.count, 0) if shelf else 0)


@stock.handler("count", topic="orders")
async def count(
    order: OrderPlaced | OrderCancelled, message: Message, db: Session, boxes: Boxes
) -> None:
    await boxes.mark_handled(db, message)  # A repeat ends here, and is acked.
    change = -order.count if isinstance(order, OrderPlaced) else order.count
    await db.execute(update(Shelf).filter_by(item=order.item).values(count=Shelf.count + change))
