"""Looking into a topic."""

import anyio

from headrace import Message


async def stored(bus, topic: str) -> list[Message]:
    """All that the topic holds."""
    return [message async for batch in bus._history(topic) for message in batch]


async def take(subscription, count: int) -> list[Message]:
    """Fetch exactly `count` messages."""
    messages = []
    with anyio.fail_after(30):
        while len(messages) < count:
            messages += await subscription.fetch(count - len(messages))
    return messages
