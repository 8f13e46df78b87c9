"""The tables, and the dependencies that give a handler access to them."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from headrace import Depends
from headrace.pubsub import from_url
from headrace.pubsub.sql import PostgresPubSub, SqlitePubSub


class Table(DeclarativeBase):
    pass


class Order(Table):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]
    count: Mapped[int]
    email: Mapped[str]
    state: Mapped[str] = mapped_column(default="placed")


class Shelf(Table):
    __tablename__ = "shelves"

    item: Mapped[str] = mapped_column(primary_key=True)
    count: Mapped[int]


def database_url() -> str:
    return os.environ.get("SHOP_DATABASE", "sqlite+aiosqlite:///shop.db")


async def engine() -> AsyncIterator[AsyncEngine]:
    yield (opened := create_async_engine(database_url()))
    await opened.dispose()


async def session(
    engine: Annotated[AsyncEngine, Depends(engine, scope="router")],
) -> AsyncIterator[AsyncSession]:
    """One transaction for each call. It commits before the ack, unless the call raises."""
    async with AsyncSession(engine) as opened, opened.begin():
        yield opened


async def boxes():
    """The outbox and the inbox, which are tables in the same database."""
    async with from_url(database_url()) as opened:
        yield opened


Session = Annotated[AsyncSession, Depends(session)]
Boxes = Annotated[SqlitePubSub | PostgresPubSub, Depends(boxes, scope="router")]


@asynccontextmanager
async def prepared() -> AsyncIterator[AsyncEngine]:
    """An engine on tables that exist and have some tea. A real shop has migrations for this."""
    async with asynccontextmanager(engine)() as opened:
        async with opened.begin() as connection:
            await connection.run_sync(Table.metadata.create_all)
        async with AsyncSession(opened) as db, db.begin():
            if await db.get(Shelf, "tea") is None:
                db.add(Shelf(item="tea", count=10))
        yield opened
