"""A worker that any message with the payload "crash" kills. It prints the others."""

import os
import signal
import sys

import anyio

from headrace import Router
from headrace.middlewares import PoisonQueue
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url


async def work(payload: bytes) -> None:
    if payload == b"crash":
        await anyio.sleep(0.1)
        os._exit(9)
    if payload == b"stop":
        signal.raise_signal(signal.SIGTERM)
    print(payload.decode(), flush=True)


url, topic = sys.argv[1:]
router = Router("crasher", from_url(url, lease=1))
router.add_middleware(PoisonQueue(f"{topic}.poison", max_attempts=1, max_deliveries=2))
router.add_plugin(SignalsHandler())
router.add_handler("work", work, topic=topic, group="g")
anyio.run(router.run)
