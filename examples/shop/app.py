"""The API and the three services in one process. Any blueprint could run in one of its own."""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI
from sqlalchemy.ext.asyncio import async_sessionmaker

from headrace import Message, Requester, Router
from headrace.pubsub import from_url

from .api import api
from .database import database_url, prepared
from .mail import mail
from .payment import payment
from .stock import stock


def services(bus) -> Router:
    router = Router("shop", bus)
    for blueprint in (payment, stock, mail):
        router.include(blueprint)
    return router


async def forward(message: Message) -> Message:
    return message.copy()


@asynccontextmanager
async def lifespan(_: FastAPI):
    boxes, broker_url = from_url(database_url()), os.environ.get("HEADRACE_URL")
    router = services(bus := from_url(broker_url) if broker_url else boxes)
    if broker_url:  # Without a broker, the services read the outbox where it is.
        router.add_handler(
            "forward", forward, topic="orders", subscriber=boxes, publish_to="orders"
        )
    async with prepared() as engine, router, Requester(bus) as requester:
        yield {"sessions": async_sessionmaker(engine), "boxes": boxes, "requester": requester}


def create_app() -> FastAPI:
    app = FastAPI(lifespan=lifespan)
    app.include_router(api)
    return app
