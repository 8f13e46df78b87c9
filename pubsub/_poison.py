"""Which entries of a poison topic are unresolved, so that retention spares them.

An entry is known by its metadata, so the rule holds whichever process trims and whichever program
wrote the entry. It is resolved by a mark in the topic `<topic>.resolved`. Marks outlive releases:
their format may gain fields but never lose one.
"""

from collections.abc import AsyncIterator
from datetime import UTC, datetime

import msgspec

from headrace import Message, Reject
from headrace.backend import ReadsHistory

POISONED = "topic_poisoned"
"""In an entry's metadata: the topic on which it failed."""

RESOLVED = ".resolved"
"""Ends the name of the topic that holds a poison topic's marks."""


class Mark(msgspec.Struct, frozen=True):
    """Names one entry. The time is there since a topic that is made again may reuse positions."""

    id: str
    poisoned_at_ms: int


def mark_of(bus: ReadsHistory, entry: Message) -> Mark:
    """The mark that resolves an entry."""
    return Mark(bus.position_of(entry), round((entry.published_at or 0) * 1000))


async def unmarked(
    bus: ReadsHistory, topic: str, until: datetime | None = None, since: datetime | None = None
) -> AsyncIterator[list[Message]]:
    """The topic's messages that have no mark, in batches, oldest first."""
    marks = {read_mark(mark) async for batch in bus.history(topic + RESOLVED) for mark in batch}
    period = {"until": until} if since is None else {"until": until, "since": since}
    async for batch in bus.history(topic, **period):
        yield [message for message in batch if mark_of(bus, message) not in marks]


async def spare_poison(bus: ReadsHistory, topic: str, cutoff: float) -> float:
    """The time before which a topic may be trimmed: `cutoff`, in epoch seconds, or an earlier one.

    It stops at the first unresolved entry, and keeps each mark for as long as its entry. It reads
    the topic, so call it only if the name ends in `RESOLVED`, or if a message that would be trimmed
    has `POISONED` in its metadata.
    """
    until = datetime.fromtimestamp(max(cutoff, 0), UTC)
    if entries := topic.endswith(RESOLVED) and topic.removesuffix(RESOLVED):
        async for batch in bus.history(entries, until=until):
            for message in batch:
                if _is_entry(message, entries):
                    return min(cutoff, message.published_at or 0)
    async for batch in unmarked(bus, topic, until):
        for message in batch:
            if _is_entry(message, topic):
                return min(cutoff, message.published_at or 0)
    return cutoff


def _is_entry(message: Message, topic: str) -> bool:
    """A message that was put back on its own topic may still say that it was poisoned."""
    return message.metadata.get(POISONED, topic) != topic


def read_mark(message: Message) -> Mark | None:
    """The mark that a message of the `RESOLVED` topic holds."""
    try:
        return message.json(Mark)
    except Reject:
        return None  # Somebody else's message resolves nothing.
