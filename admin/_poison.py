"""Reading a poison topic, and deciding what becomes of its entries.

Kafka cannot delete one record, so no entry is ever removed. It is resolved by a mark in a second
topic.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec

from headrace import ArgumentError, HeadraceError, Message
from headrace.admin._broker import reader_of
from headrace.admin._entries import Choice, Entry, is_chosen
from headrace.admin._routes import Routes
from headrace.pubsub.poison import RESOLVED, mark_of, unmarked


@dataclass(frozen=True, slots=True)
class Requeued:
    """How many entries a requeue sent, and by reason, how many it left."""

    count: int
    left: dict[str, int]


class PoisonTopic:
    """Reads privately, so a group that consumes the same topic is not disturbed."""

    def __init__(self, bus: Any, topic: str) -> None:
        self._bus = bus
        self._reader = reader_of(bus)
        self._topic = topic

    async def entries(self, choice: Choice) -> AsyncIterator[list[Entry]]:
        """The chosen entries, in batches. If a name matches nothing, it raises before the first."""
        named = []
        async for batch in unmarked(self._reader, self._topic, choice.until, choice.since):
            found = (Entry(message, self._reader.position_of(message)) for message in batch)
            entries = [entry for entry in found if is_chosen(entry, choice)]
            if choice.names:
                named += entries
            elif entries:
                yield entries
        names = {name for entry in named for name in (entry.id, entry.message.uuid)}
        if missing := set(choice.names) - names:
            raise HeadraceError(f"{self._topic!r} has no unresolved entry {min(missing)!r}")
        if named:
            yield named

    async def drop(self, choice: Choice) -> int:
        """Mark the entries as dealt with, and return how many there were."""
        dropped = 0
        async for entries in self.entries(choice):
            await self._resolve(entries, "dropped")
            dropped += len(entries)
        return dropped

    async def requeue(
        self,
        choice: Choice,
        *,
        source: Any = None,
        broadcast: bool = False,
        payload: bytes | None = None,
        on_progress: Callable[[int], None] = lambda _: None,
    ) -> Requeued:
        """Publish each entry's message where it came from, and only then mark the entry.

        Args:
            source: The bus that the handler reads, if it is another.
            broadcast: Send an entry that names no group to every reader of its topic.
            payload: In place of the message's own. The choice must name one message.
            on_progress: Called with the size of each batch that has been sent.
        """
        if payload is not None and len(choice.names) != 1:
            raise ArgumentError("a new payload is for one message: give one ID")
        source, count = self._bus if source is None else source, 0
        routes = Routes(source, broadcast)
        async for batch in self.entries(choice):
            routed = [(entry, *route) for entry in batch if (route := await routes.find(entry))]
            if routed and not count:  # If marks cannot be stored, that is best known first.
                async with self._bus.subscribe(self._topic + RESOLVED):
                    pass
            if payload is not None:
                for _, _, message in routed:
                    message.payload = payload
            for topic, run in groupby(routed, lambda each: each[1]):
                await source.publish(topic, *(message for _, _, message in run))
            await self._resolve([entry for entry, _, _ in routed], "requeued")
            count += len(routed)
            on_progress(len(routed))
        return Requeued(count, routes.refused)

    async def _resolve(self, entries: Sequence[Entry], action: str) -> None:
        marks = (msgspec.structs.asdict(mark_of(self._reader, each.message)) for each in entries)
        await self._bus.publish(
            self._topic + RESOLVED, *(Message.of(mark | {"action": action}) for mark in marks)
        )
