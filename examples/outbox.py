"""An order and its event are stored in one transaction, and another service applies it once.

    shop: POST /orders -> its database -> "forward" -> the broker -> warehouse -> its database

export HEADRACE_URL=redis://localhost           # or kafka://...
uvicorn outbox:shop --factory                   # SQLite, or the database in $SHOP_DATABASE
headrace run outbox:warehouse                   # likewise, $WAREHOUSE_DATABASE
curl localhost:8000/orders --json '{"id": 1, "item": "tea", "count": 2}'
"""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel
from sqlalchemy import create_engine, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from headrace import Message, Router, blocking
from headrace.pubsub import from_url


class Order(BaseModel):
    id: int
    item: str
    count: int


class Table(DeclarativeBase):
    pass


class OrderRow(Table):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]
    count: Mapped[int]


def shop() -> FastAPI:
    url = os.environ.get("SHOP_DATABASE", "sqlite+aiosqlite:///shop.db")
    sessions = async_sessionmaker(engine := create_async_engine(url))
    router = Router("shop", database := from_url(url))
    broker = from_url(os.environ["HEADRACE_URL"])

    @router.handler("forward", topic="orders", publisher=broker, publish_to="orders")
    async def forward(message: Message) -> Message:
        return message.copy()  # A crash may send it twice, but with the same uuid.

    @asynccontextmanager
    async def lifespan(_: FastAPI):
        async with engine.begin() as connection:
            await connection.run_sync(Table.metadata.create_all)
        async with router:
            yield
        await engine.dispose()

    app = FastAPI(lifespan=lifespan)

    @app.post("/orders", status_code=201)
    async def place(order: Order) -> None:
        try:
            async with sessions.begin() as session:
                await database.publish_in(session, "orders", Message.of(order, key=order.item))
                session.add(OrderRow(**order.model_dump()))
        except IntegrityError:  # The event is rolled back with the order.
            raise HTTPException(409, "That order has been placed already.") from None

    return app


def warehouse() -> Router:
    url = os.environ.get("WAREHOUSE_DATABASE", "sqlite:///warehouse.db")
    engine, database = create_engine(url), blocking(from_url(url))
    router = Router("warehouse", from_url(os.environ["HEADRACE_URL"]))
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE IF NOT EXISTS picks (item text, count integer)"))

    @router.handler("pick", topic="orders")
    def pick(order: Order, message: Message) -> None:
        with engine.begin() as connection:
            database.mark_handled(connection, message)  # A repeat ends here, and is acked.
            connection.execute(text("INSERT INTO picks VALUES (:item, :count)"), order.model_dump())

    return router
