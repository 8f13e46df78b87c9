"""A poison topic, and the record of which of its entries have been dealt with.

Kafka cannot delete one record, so no entry is ever removed. It is resolved by a mark in a second
topic. Marks outlive releases: their format, in docs/cli.md, may gain fields but never lose one.
"""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from headrace import Message, Reject
from headrace.backend import ReadsHistory
from headrace.cli._broker import able_to
from headrace.lowlevel import REQUEUED_FOR
from headrace.pubsub import PubSub

Action = Literal["requeued", "dropped"]

_POISON_METADATA = frozenset(
    f"{name}_poisoned" for name in ("topic", "handler", "subscriber", "reason", "group", "attempts")
)


class _Mark(msgspec.Struct, frozen=True):
    """Names one entry. The time is there since a Kafka topic that is made again reuses offsets."""

    id: str
    poisoned_at_ms: int


@dataclass(frozen=True, slots=True)
class Entry:
    """One poisoning. Its id is its position: a message may fail in two groups, or twice in one."""

    message: Message
    id: str

    def fact(self, name: str) -> str | None:
        """What the `PoisonQueue` recorded as its topic, handler, group, reason or attempts."""
        return self.message.metadata.get(f"{name}_poisoned") or None

    def original(self) -> Message:
        """The message as it was before it failed."""
        message = self.message.copy()
        message.metadata = {n: v for n, v in message.metadata.items() if n not in _POISON_METADATA}
        message.published_at = self.message.published_at
        return message

    def for_requeue(self) -> Message:
        """The original, addressed to the group that failed it, if there was one."""
        message = self.original()
        if group := self.fact("group"):
            message.metadata[REQUEUED_FOR] = group
        return message


class PoisonTopic:
    """Reads privately, so a group that consumes the same topic is not disturbed."""

    def __init__(self, bus: PubSub, topic: str) -> None:
        self._bus = bus
        self._reader = able_to("read a topic's history", ReadsHistory, bus)
        self._topic = topic
        self._marks = f"{topic}.resolved"

    async def unresolved(self) -> AsyncIterator[list[Entry]]:
        """The entries that have no mark, in batches. Those that arrive meanwhile are left out."""
        marks = {
            _read_mark(message)
            async for batch in self._reader.history(self._marks)
            for message in batch
        }
        async for batch in self._reader.history(self._topic):
            entries = [Entry(message, self._reader.position_of(message)) for message in batch]
            yield [entry for entry in entries if _mark_of(entry) not in marks]

    async def prepare(self) -> None:
        """Raise if there is nowhere to put marks, which is best known before a requeue."""
        async with self._bus.subscribe(self._marks):
            pass

    async def resolve(self, entries: Sequence[Entry], action: Action) -> None:
        """Mark the entries as dealt with."""
        marks = (msgspec.structs.asdict(_mark_of(entry)) | {"action": action} for entry in entries)
        await self._bus.publish(self._marks, *map(Message.of, marks))


def _read_mark(message: Message) -> _Mark | None:
    try:
        return message.json(_Mark)
    except Reject:
        return None  # Somebody else's message resolves nothing.


def _mark_of(entry: Entry) -> _Mark:
    return _Mark(entry.id, round((entry.message.published_at or 0) * 1000))
