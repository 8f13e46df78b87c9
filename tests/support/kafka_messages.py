"""Numbered messages, for the Kafka tests."""

import anyio

from headrace import Message


def numbered(count, start=0, *, keys=0):
    numbers = range(start, start + count)
    return [Message(str(n), key=f"key-{n % keys}" if keys else None) for n in numbers]


def numbers(messages):
    return [int(message.payload) for message in messages]


async def fetch(subscription, count):
    """Exactly `count` messages."""
    messages = []
    with anyio.move_on_after(30):
        while len(messages) < count:
            messages += await subscription.fetch(count - len(messages))
        return messages
    raise TimeoutError(f"waited 30 s for {count} messages, and {len(messages)} came")


async def read(bus, topic, count):
    """A topic's first `count` messages."""
    async with bus.subscribe(topic, start="earliest") as subscription:
        return await fetch(subscription, count)
