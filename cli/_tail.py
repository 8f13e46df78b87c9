"""`headrace tail`: watching a topic, or searching what it holds."""

import sys
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from headrace import Message
from headrace.backend import ListsTopics, ReadsHistory
from headrace.cli._broker import able_to, connected, despite_outages, groups_of
from headrace.cli._exit import note
from headrace.cli._text import NOTHING, fields_of, local_time, print_json, printable
from headrace.pubsub import PubSub

_BATCH = 200

_Show = Callable[[Sequence[Message]], bool]
"""Prints what is wanted of a batch, and returns whether to go on."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Query:
    """Which of a topic's messages to print."""

    topic: str
    from_start: bool
    since: datetime | None
    until: datetime | None
    key: str | None
    uuid: str | None
    no_follow: bool
    count: int | None

    def matches(self, message: Message) -> bool:
        return self.key in (None, message.key) and self.uuid in (None, message.uuid)


async def tail(url: str, query: Query, as_json: bool) -> None:
    """Print the messages as they are read. It joins no group."""
    left = query.count or sys.maxsize

    def show(batch: Sequence[Message]) -> bool:
        nonlocal left
        for message in list(filter(query.matches, batch))[:left]:
            position = reader.position_of(message) if reader else None
            if as_json:
                print_json({"position": position} | fields_of(message))
            else:
                print(_line_for(message, position))
            left -= 1
        sys.stdout.flush()
        return left > 0

    async with connected(url) as bus:
        reader = bus if isinstance(bus, ReadsHistory) else None
        await (_search if query.no_follow or query.until else _follow)(bus, query, show)


async def _search(bus: PubSub, query: Query, show: _Show) -> None:
    reader, is_empty = able_to("read a topic's history", ReadsHistory, bus), True
    async with AsyncExitStack() as stack:
        batches = reader.history(query.topic, since=query.since, until=query.until)
        if isinstance(batches, AsyncGenerator):  # It may hold a connection.
            stack.push_async_callback(batches.aclose)
        async for batch in batches:
            is_empty = is_empty and not batch
            if not show(batch):
                return
    if is_empty and isinstance(bus, ListsTopics):
        await groups_of(bus, query.topic)


async def _follow(bus: PubSub, query: Query, show: _Show) -> None:
    if query.since is None:
        opening = bus.subscribe(query.topic, start="earliest" if query.from_start else "latest")
    else:
        reader = able_to("read from a time", ReadsHistory, bus)
        opening = reader.subscribe_since(query.topic, query.since)
    async with opening as subscription:
        note(f"Following {query.topic}. Ctrl-C stops.")
        while show(await despite_outages(partial(subscription.fetch, _BATCH))):
            pass


def _line_for(message: Message, position: str | None) -> str:
    columns = (local_time(message.published_at), position, message.uuid, message.key)
    cells = [printable(each or NOTHING) for each in columns]
    return "  ".join([*cells, printable(message.payload)])
