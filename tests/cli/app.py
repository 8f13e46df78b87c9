"""A service for `headrace run`. A message's payload tells its handler what to do."""

import asyncio
import contextlib
import logging
import os
import time
from pathlib import Path

import anyio
import structlog

from headrace import BrokerError, Router
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url
from headrace.pubsub.telegram import TelegramSubscriber

VERSION = "first"
TOPIC = os.environ.get("TOPIC", "topic")

log = structlog.get_logger()
router = Router(TOPIC, from_url(os.environ.get("URL", "memory://")))


@router.handler("obey", topic=TOPIC)
async def obey(order: str) -> None:
    loop = type(asyncio.get_running_loop()).__module__
    log.info("began", order=order, version=VERSION, loop=loop)
    if order == "wait":
        while not Path("go").exists():
            await anyio.sleep(0.01)
    elif order == "close":
        await router.close()
    elif order == "fail":
        secret = "hunter" + "2"
        logging.getLogger("library").warning("from the standard library")
        try:
            raise ValueError(len(secret))
        except ValueError:
            log.exception("caught")
    log.info("finished", order=order)


def plain() -> Router:
    return router


async def with_signals() -> Router:
    router.add_plugin(SignalsHandler())
    return router


def stuck() -> Router:
    def hang(_: str) -> None:
        log.info("began")
        time.sleep(600)

    impatient = Router(TOPIC, from_url(os.environ["URL"]), close_timeout=0)
    impatient.add_handler("hang", hang, topic=TOPIC)
    return impatient


def doomed() -> Router:
    """The second worker meets a fatal error once it is running."""

    class Revoked:
        def subscribe(self, *_, **__):
            return contextlib.nullcontext(self)

        async def fetch(self, _):
            raise BrokerError("the login was revoked", permanent=True)

        async def aclose(self): ...

    if os.environ["HEADRACE_WORKER"] == "2":
        router.add_handler("revoked", obey, topic=TOPIC, subscriber=Revoked())
    return router


def bot() -> Router:
    updates = TelegramSubscriber(
        os.environ["TOKEN"], spool="memory://", api_url=os.environ["API_URL"]
    )
    router.add_handler("updates", obey, topic="message", subscriber=updates)
    return router
