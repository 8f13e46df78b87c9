"""The HTTP API. app.py's lifespan puts what it needs in `request.state`."""

import os

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, PositiveInt
from sqlalchemy.exc import IntegrityError

from headrace import Message

from .database import Order
from .events import OrderPlaced, PaymentDue, PaymentOffered, Stock

api = APIRouter()


class NewOrder(BaseModel):
    id: int  # The client chooses it, so that a repeated request places no second order.
    item: str
    count: PositiveInt
    email: str


class Payment(BaseModel):
    card: str


@api.post("/orders", status_code=201)
async def place(order: NewOrder, request: Request) -> None:
    shop = request.state
    try:
        stock = await shop.requester.request("stock.check", order.item, reply=Stock)
    except TimeoutError:
        raise HTTPException(503, "Try again shortly.") from None
    if stock.available < order.count:
        raise HTTPException(409, f"Only {stock.available} left.")

    placed = Message.of(OrderPlaced(order.id, order.item, order.count))
    due = Message.of(PaymentDue(order.id), delay=float(os.environ.get("SHOP_PAY_WITHIN", 1800)))
    try:
        async with shop.sessions.begin() as db:  # All three are stored, or none.
            db.add(Order(**order.model_dump()))
            await shop.boxes.publish_in(db, "orders", placed, due)
    except IntegrityError:
        raise HTTPException(409, "That order has been placed already.") from None


@api.post("/orders/{order_id}/payment", status_code=202)
async def pay(order_id: int, payment: Payment, request: Request) -> None:
    await show(order_id, request)
    await request.state.boxes.publish("orders", Message.of(PaymentOffered(order_id, payment.card)))


@api.get("/orders/{order_id}")
async def show(order_id: int, request: Request) -> dict[str, str]:
    async with request.state.sessions() as db:
        if order := await db.get(Order, order_id):
            return {"state": order.state}
    raise HTTPException(404, "There is no such order.")
