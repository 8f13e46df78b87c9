"""A replica that stores each second's tick in a topic: python -m tests.support.ticker URL TOPIC"""

import sys
from datetime import datetime

import anyio

from headrace import Router
from headrace.pubsub import from_url
from headrace.pubsub.cron import Cron


async def store(tick: datetime) -> datetime:
    await anyio.sleep(0.5)
    return tick


if __name__ == "__main__":
    url, topic = sys.argv[1:]
    router = Router(topic, bus := from_url(url, lease=1))
    cron = Cron(bus, missed="all")
    router.add_handler(
        "h", store, topic="* * * * * *", subscriber=cron, publish_to=topic, atomic=True
    )
    anyio.run(router.run)
