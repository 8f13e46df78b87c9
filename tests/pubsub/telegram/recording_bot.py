"""A bot that notes each update's id in a file, as the last thing that its handler does."""

import os
import sys

import anyio

from headrace import Router
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url
from headrace.pubsub.telegram import TelegramSubscriber

if __name__ == "__main__":
    token, api_url, path, spool = sys.argv[1:]
    record = os.open(path, os.O_WRONLY | os.O_APPEND)
    router = Router(
        "bot", TelegramSubscriber(token, spool=from_url(spool, lease=1), api_url=api_url)
    )
    router.add_plugin(SignalsHandler())

    @router.handler("record", topic="message", concurrency=8)
    async def note(update: dict) -> None:
        await anyio.sleep(0.01 * (1 + update["update_id"] % 5))
        os.write(record, b"%d\n" % update["update_id"])

    anyio.run(router.run)
