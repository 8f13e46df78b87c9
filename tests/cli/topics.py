"""Looking into a topic, and keeping messages out of one."""

import anyio
import redis

from headrace import Message


async def stored(bus, topic: str) -> list[Message]:
    """All that the topic holds."""
    return [message async for batch in bus.history(topic) for message in batch]


async def take(subscription, count: int) -> list[Message]:
    """Fetch exactly `count` messages."""
    messages = []
    with anyio.fail_after(30):
        while len(messages) < count:
            messages += await subscription.fetch(count - len(messages))
    return messages


def refuse_writes(server, refuse: bool = True) -> None:
    """Make a Redis answer reads and fail writes, as one that is out of memory does."""
    with redis.Redis.from_url(server.url) as client:
        client.config_set("maxmemory", int(refuse))
