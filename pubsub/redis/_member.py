"""A member of a consumer group: what it fetches next, and how it joins and leaves.

A fetch has two sources. It *reads* new entries from the stream, and if any has a key, *asks*
fetch.lua which it may keep. It also asks, with nothing read, when a lane is due or it is time to
look for dead members. The two take turns, except that what others left unfinished comes first.
While what it reads is refused, it reads further ahead each time, to get past a key that waits.
"""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import chain
from time import monotonic
from typing import Any, Self

import msgpack

from headrace import Message
from headrace.backend import Publisher, Start, release
from headrace.lowlevel import Log
from headrace.pubsub._delays import is_delayed
from headrace.pubsub.redis import _wire
from headrace.pubsub.redis._group import ALONE, MOST_ENTRIES, ORDERED, Group, lane_of
from headrace.pubsub.redis._holdings import Holdings
from headrace.pubsub.redis._names import delay_keys
from headrace.pubsub.redis._node import Command
from headrace.pubsub.redis._readers import AIMED_BYTES, LONGEST_BLOCK, PAGE, Reader
from headrace.pubsub.redis._refusals import RefusedError
from headrace.pubsub.redis._retention import Retention
from headrace.pubsub.redis._server import Server, entries_of
from headrace.pubsub.redis._trail import witness_of
from headrace.pubsub.redis._writer import Writer


class GroupMember(Reader):
    """Reads for a group: what others left unfinished, then due lanes and new entries in turn."""

    _first_delivery = 1

    def __init__(self, group: Group, retention: Retention, writer: Writer, log: Log) -> None:
        super().__init__(group.server, group.topic, retention, log)
        self._group = group
        self._holdings = holdings = Holdings(group, self._rejoin, log)
        self._writer = writer
        self._key_of: Callable[[Message], str | None] | None = None
        self._has_seen_key = False
        self._share: Callable[[], int] = lambda: MOST_ENTRIES
        self._recovery_interval = min(holdings.lease.seconds / 4, LONGEST_BLOCK)
        self._recover_at = self._due_at = 0.0  # when to look for dead members, and for due lanes
        self._reads_next = False  # whether new entries have their turn, though lanes may be due
        self._look_ahead = 0  # entries to read at once, while all that are read have to wait
        self._position = b"0-0"  # the group's, as far as this member knows
        self._newest: Any = None  # the last entry of the present read
        self._witness = b""  # that of the latest read
        self._woken_by = b"0-0"
        self._checked = b"0-0"  # the group's position at the last look for trimmed entries
        self._rebuilt = b"0-0"  # how far it has got in rebuilding a state that was deleted
        self.commit, self.hand_back = holdings.commit, holdings.hand_back
        self.blame, self.withdraw_expired = holdings.blame, holdings.lease.withdraw_expired

    @asynccontextmanager
    async def opened(self, start: Start | None) -> AsyncIterator[Self]:
        with self._starting("~headrace:keys:* ~headrace:delayed:*"):
            await self._mover.start()
            is_new, length = await self._join(b"$" if start == "latest" else b"0-0")
        if is_new and length and start != "latest":
            self._log.info("a new group reads its topic's history", messages=length)
        holdings = self._holdings
        try:
            await self._trail.begin_after(self._position)
            async with holdings.lease.kept(holdings.renew), self._mover.running():
                yield self
        finally:
            if (error := await release(holdings.leave)) and not _is_group_gone(error):
                self._log.warning(
                    "could not hand messages back; their lease must run out", error=str(error)
                )

    def order_by(self, key_of: Callable[[Message], str | None], share: Callable[[], int]) -> None:
        """Keep keys in order. The consumer's name tells the other members so."""
        self._key_of, self._share, self._holdings.orders_by_key = key_of, share, True
        self._group.consumer += ORDERED

    def can_commit_with(self, publisher: Publisher) -> bool:
        """Whether the publisher writes to this very database."""
        other = getattr(publisher, "_server", None)
        return isinstance(other, Server) and other.database == self._server.database

    async def commit_with(self, batch: Sequence[tuple[Message, Sequence[Message]]]) -> None:
        """Add each input's outputs and ack it in one script, unless it is no longer pending."""
        everything = [output for _, outputs in batch for output in outputs]
        delaying = {output.to for output in everything if is_delayed(output)}
        keys: list[str] = []
        topics = {}
        for topic in dict.fromkeys(output.to or "" for output in everything):
            topics[topic] = len(keys) + 2  # Lua counts from 1, and the input's stream is first.
            keys += delay_keys(topic) if topic in delaying else [topic]

        def describe(output: Message) -> tuple[object, ...]:
            topic = output.to or ""
            return topics[topic], self._writer.encode(topic, [output], topic in delaying)[0]

        inputs = [(message, list(map(describe, outputs))) for message, outputs in batch]
        await self._holdings.commit_with(inputs, keys, list(topics.values()))
        for topic in topics:
            await self._retention.apply(topic)

    async def _read(self, limit: int, *, wait: bool) -> list[Message]:
        try:
            return await self._take_next(min(limit, MOST_ENTRIES), wait)
        except BaseException as error:
            # Redis may have carried out a read whose reply we never saw.
            self._holdings.has_unheld = True
            if not _is_group_gone(error):
                raise
        await self._rejoin()
        return []

    async def _take_next(self, limit: int, wait: bool) -> list[Message]:
        holdings = self._holdings
        if holdings.has_unheld:
            await holdings.release_unheld()
            self._recover_at, self._reads_next = 0.0, False
        if holdings.made_due:
            self._due_at, holdings.made_due = 0.0, False
        asked_at = monotonic()
        block = min(self._due_at, self._recover_at) - asked_at
        if block <= 0 and not self._reads_next:
            return await self._ask([], limit)
        self._reads_next = False
        read = await self._read_stream(max(limit, self._look_ahead), block if wait else 0)
        if len(read) <= limit and not (self._key_of and any([m.key for m in read])):  # noqa: C419
            self._look_ahead = 0
            return holdings.take(read, self._witness, asked_at, {})
        messages = await self._ask(read, limit)
        was_refused = len(messages) < min(limit, len(read))
        self._look_ahead = min(2 * len(read), MOST_ENTRIES) if was_refused else 0
        return messages

    async def _ask(self, read: list[Message], limit: int) -> list[Message]:
        """Those of the messages that may be kept, and in the room left, some that are due."""
        holdings = self._holdings
        async with holdings.claiming:
            asked_at, share = monotonic(), self._share()
            recovers = not read and asked_at >= self._recover_at
            lanes = self._lanes_of(read)
            arguments = (
                *(limit, share, holdings.attributes_crashes, recovers and self._group.lease_ms),
                *(list(lanes), list(lanes.values()), _surplus(lanes, holdings.lanes, share)),
                *(self._checked, self._rebuilt),
            )
            reply = msgpack.unpackb(await self._group.run("fetch", arguments), raw=True)
            for entry_id in reply[b"refused"]:
                del lanes[entry_id]
            kept = [m for m in read if m.receipt in lanes] if reply[b"refused"] else read
            if b"" in lanes.values():
                lanes = {entry_id: lane for entry_id, lane in lanes.items() if lane}
            messages = holdings.take(kept, self._witness, asked_at, lanes)
            if reply[b"entries"]:
                messages += self._take_due(reply[b"entries"], asked_at)
        self._learn_order(messages)
        if recovers:
            self._checked, self._rebuilt = reply[b"position"], reply.get(b"rebuilt", b"0-0")
        if recovers and not reply.get(b"more"):
            self._recover_at = monotonic() + self._recovery_interval
        self._reads_next = not (read or reply.get(b"unfinished") or reply.get(b"more"))
        self._note(reply)
        return messages

    def _take_due(self, entries: list[Any], asked_at: float) -> list[Message]:
        messages, lanes = [], {entry[0]: entry[3] for entry in entries}
        for entry_id, fields, deliveries, _, failure in entries:
            messages += _wire.decode(self._topic, [(entry_id, fields)], deliveries)
            if failure:
                self._holdings.restore_failure(messages[-1], failure)
        newest = max(entries, key=lambda entry: _wire.position_of(entry[0]))
        return self._holdings.take(messages, witness_of(newest), asked_at, lanes)

    def _note(self, reply: dict[bytes, Any]) -> None:
        self._due_at = monotonic() + reply.get(b"due_in", math.inf) / 1000
        self._position = reply.get(b"position", self._position)
        self._woken_by = reply.get(b"wake", self._woken_by)
        self._holdings.has_unheld |= b"overdue" in reply
        self._holdings.report_deleted(reply[b"deleted"])
        if skipped := reply.get(b"skipped"):
            self._log.error("entries were trimmed before this group read them", entries=skipped)

    def _lanes_of(self, read: list[Message]) -> dict[bytes, bytes]:
        if (key_of := self._key_of) is None:
            return {m.receipt: b"" for m in read}
        return {m.receipt: (lane_of(m.key) if key_of(m) else ALONE) if m.key else b"" for m in read}

    def _learn_order(self, messages: list[Message]) -> None:
        """Only its verdicts on messages show whether a custom `order_by` goes by their keys."""
        if self._key_of and not self._has_seen_key and (keyed := [m for m in messages if m.key]):
            self._has_seen_key = self._holdings.orders_by_key = any(map(self._key_of, keyed))

    async def _read_stream(self, limit: int, block: float) -> list[Message]:
        """The next messages, waiting up to `block` seconds for the first."""
        limit = self._fitting(limit)
        messages = await self._read_backlog(limit) if self._behind else []
        if not messages:
            messages = self._decode(await self._read_page(count := min(limit, PAGE), block))
            if len(messages) == count < limit and count * self._entry_size < AIMED_BYTES:
                messages += await self._read_backlog(limit - count)
        self._behind = len(messages) >= PAGE
        if messages:
            first = _wire.position_of(messages[0].receipt)
            if first <= _wire.position_of(self._trail.position):
                await self._holdings.read_again_from(first)
            self._position = messages[-1].receipt
            self._trail.extend([self._newest])
            self._witness = self._trail.witness
        self._newest = None
        return messages

    def _decode(self, entries: list[Any]) -> list[Message]:
        if entries:
            self._newest = entries[-1]
        return super()._decode(entries)

    async def _read_page(self, count: int, block: float) -> list[Any]:
        """The wait is an XREAD, since only that can also follow a stream that has no group."""
        read, server = self._reading(count), self._server
        if block <= 0:
            return entries_of(await server.call(*read, at=self._topic))
        topic, wake = self._topic, self._group.state["wake"]
        commands = [self._waiting(1, block, {topic: self._position, wake: self._woken_by}), read]
        news, reply = await server.pipeline(commands, at=topic, blocks_for=block)
        self._mover.watched(news := dict(news or ()))
        if not (entries := entries_of(reply)) or wake.encode() in news:
            self._due_at = 0.0
        return entries

    async def _read_backlog(self, limit: int) -> list[Message]:
        """Ask for every page at once, and hang up if they turn out far bigger than expected."""
        pages: list[list[Message]] = []
        size = 0

        def too_big(reply: Any) -> bool:
            nonlocal size
            pages.append(self._decode(entries_of(reply)))
            size += len(pages[-1]) * self._entry_size
            if reply:  # Kept to the end, its lists would set the garbage collector off.
                reply.clear()
            return size > 2 * AIMED_BYTES

        reads = [self._reading(min(left, PAGE)) for left in range(limit, 0, -PAGE)]
        answered = len(await self._server.pipeline(reads, too_big, at=self._topic))
        self._holdings.has_unheld |= answered < len(reads)
        return list(chain.from_iterable(pages[:answered]))

    def _reading(self, count: int) -> Command:
        member = ("GROUP", self._group.name, self._group.consumer)
        return ("XREADGROUP", *member, "COUNT", count, "STREAMS", self._topic, ">")

    async def _join(self, after: bytes) -> tuple[bool, int]:
        arguments = after, self._group.member, self._group.lease_ms
        is_new, self._position, length = await self._group.run("join", arguments)
        self._checked = self._position
        return bool(is_new), length

    async def _rejoin(self) -> None:
        """Make the group again, at the oldest entry that this consumer has not finished."""
        await self._trail.retrace()
        places = [self._trail.position, *map(_wire.id_before, self._holdings.lease.held)]
        is_new, _ = await self._join(min(places, key=_wire.position_of))
        if is_new:
            self._log.warning("the stream or the group was deleted, and has been made again")


def _surplus(new: dict[bytes, bytes], held: dict[bytes, bytes], share: int) -> dict[bytes, bytes]:
    """For each lane that would pass its share, the first of the new entries that is too many."""
    counts, firsts = Counter(held.values()), {}
    counts.update(new.values())
    del counts[b""], counts[ALONE]
    if max(counts.values(), default=0) > share:
        for entry_id, lane in reversed(new.items()):
            if counts[lane] > share:
                counts[lane] -= 1
                firsts[lane] = entry_id
    return firsts


def _is_group_gone(error: BaseException) -> bool:
    """Whether the stream or the group has been deleted."""
    return isinstance(error, RefusedError) and error.code == "NOGROUP"
