"""A running count of a poison topic's unresolved entries, so that a page need not read them all."""

import math
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from headrace import Message
from headrace.admin._broker import reader_of, reading
from headrace.admin._entries import Entry
from headrace.admin._search import moment
from headrace.pubsub.poison import POISONED, RESOLVED, Mark, mark_of, read_mark

_RECOUNT_AFTER = 600.0  # Entries may have been deleted, which no counter shows.
_OVERLAP = 0.002


class Row(msgspec.Struct, frozen=True, gc=False):
    """What a list shows of an entry."""

    kind: str
    handler: str
    uuid: str
    key: str | None


async def holds_poison(bus: Any, topic: str) -> bool | None:
    """Whether the topic begins with poison entries. None while it is empty."""
    async with reading(bus, topic) as batches:
        async for batch in batches:
            if batch:
                return any(each.metadata.get(POISONED, topic) != topic for each in batch)
    return None


class Tally:
    """The entries that have no mark, as of the last `update`.

    Attributes:
        rows: Oldest first.
        kinds: How many there are of each `Entry.kind`.
    """

    def __init__(self, bus: Any, topic: str, after_batch: Callable[[], Awaitable[None]]) -> None:
        self.rows: dict[Mark, Row] = {}
        self.kinds = Counter[str]()
        self._reader = reader_of(bus)
        self._entries = _Follower(bus, topic, after_batch)
        self._marks = _Follower(bus, topic + RESOLVED, after_batch)
        self._resolved: set[Mark] = set()
        self._unseen: set[Mark] = set()
        self._counted_at = -math.inf

    async def update(self) -> None:
        """Read what has been added to the topic and to its marks."""
        if recount := time.monotonic() - self._counted_at > _RECOUNT_AFTER:
            self._resolved, self._unseen = set(), set(self.rows)
        await self._marks.read(self._add_mark, recount)
        await self._entries.read(self._add_entry, recount)
        if recount:
            for mark in self._unseen:
                self._remove(mark)
            self._unseen, self._counted_at = set(), time.monotonic()

    def _add_mark(self, message: Message) -> None:
        if (mark := read_mark(message)) is not None:
            self._resolved.add(mark)
            self._remove(mark)

    def _add_entry(self, message: Message) -> None:
        self._unseen.discard(mark := mark_of(self._reader, message))
        if mark not in self._resolved and mark not in self.rows:
            entry, key = Entry(message, mark.id), message.key and message.key[:80]
            names = sys.intern(entry.kind), sys.intern(entry.fact("handler") or "")
            self.rows[mark] = row = Row(*names, message.uuid[:80], key)
            self.kinds[row.kind] += 1

    def _remove(self, mark: Mark) -> None:
        if (row := self.rows.pop(mark, None)) is not None:
            self.kinds[row.kind] -= 1
            if not self.kinds[row.kind]:
                del self.kinds[row.kind]


class _Follower:
    """Reads on from the newest time that it has seen, and so repeats a few messages."""

    def __init__(self, bus: Any, topic: str, after_batch: Callable[[], Awaitable[None]]) -> None:
        self._bus, self._topic, self._after_batch = bus, topic, after_batch
        self._written = 0
        self._newest = 0.0

    async def read(self, add: Callable[[Message], None], everything: bool) -> None:
        written = await self._bus.written(self._topic)
        if written == self._written and not everything:
            return
        since = 0.0 if everything else self._newest - _OVERLAP
        newest, count = await self._read(add, since)
        # Where producers set the times, as on Kafka, a new message may have an old one.
        if not everything and not 0 < written - self._written <= count:
            newest, _ = await self._read(add, 0.0)
        self._written, self._newest = written, newest

    async def _read(self, add: Callable[[Message], None], since: float) -> tuple[float, int]:
        newest, count = self._newest, 0
        async with reading(self._bus, self._topic, moment(since)) as batches:
            async for batch in batches:
                for message in batch:
                    add(message)
                    count += (published_at := message.published_at or 0) > self._newest
                    newest = max(newest, published_at)
                await self._after_batch()
        return min(newest, time.time() + 86400), count
