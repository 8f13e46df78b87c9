"""`headrace tail`: watching a topic."""

import sys
from functools import partial

from headrace import Message
from headrace.backend import Start
from headrace.cli._broker import connected, despite_outages
from headrace.cli._exit import note
from headrace.cli._text import NOTHING, fields_of, local_time, print_json, printable

_BATCH = 200


async def tail(url: str, topic: str, start: Start, count: int | None, as_json: bool) -> None:
    """Print the topic's messages as they come, up to `count` of them, as a private reader."""
    left = sys.maxsize if count is None else count
    async with connected(url) as bus, bus.subscribe(topic, start=start) as subscription:
        note(f"Following {topic}. Ctrl-C stops.")
        while left:
            messages = await despite_outages(partial(subscription.fetch, min(left, _BATCH)))
            for message in messages:
                if as_json:
                    print_json(fields_of(message))
                else:
                    print(_line_for(message))
            sys.stdout.flush()
            left -= len(messages)


def _line_for(message: Message) -> str:
    columns = (local_time(message.published_at), message.uuid, message.key or NOTHING)
    return "  ".join([*map(printable, columns), printable(message.payload)])
