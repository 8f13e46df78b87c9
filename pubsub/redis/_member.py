"""A member of a consumer group: what it fetches next, and how it joins and leaves.

A fetch has two sources. It *reads* new entries from the stream, and if any has a key, *asks* the
`FETCH` script which it may keep. It also asks, with nothing read, when a lane is due or it is time
to look for dead members. The two take turns, except that what others left unfinished comes first.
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

from headrace import BrokerError, Message
from headrace.backend import Publisher, Start, keep_lease, release
from headrace.lowlevel import Log
from headrace.pubsub._delays import is_delayed
from headrace.pubsub.redis import _delay_scripts, _wire
from headrace.pubsub.redis import _group_scripts as scripts
from headrace.pubsub.redis._group import Group, lane_of
from headrace.pubsub.redis._lease import Lease
from headrace.pubsub.redis._names import delay_keys
from headrace.pubsub.redis._node import Command
from headrace.pubsub.redis._readers import AIMED_BYTES, LONGEST_BLOCK, PAGE, Reader
from headrace.pubsub.redis._retention import Retention
from headrace.pubsub.redis._server import RefusedError, Server, entries_of
from headrace.pubsub.redis._writer import Writer


class GroupMember(Reader):
    """Reads for a group: what others left unfinished, then due lanes and new entries in turn."""

    _first_delivery = 1

    def __init__(
        self, group: Group, retention: Retention, writer: Writer, lease: float, log: Log
    ) -> None:
        super().__init__(group.server, group.topic, retention, log)
        self._group = group
        self._lease = Lease(group, lease, log)
        self._writer = writer
        self._log = log
        self._key_of: Callable[[Message], str | None] | None = None
        self._has_seen_key = False
        self._share: Callable[[], int] = lambda: scripts.MOST_ENTRIES
        self._recovery_interval = min(lease / 4, LONGEST_BLOCK)
        self._recover_at = self._due_at = 0.0  # when to look for dead members, and for due lanes
        self._reads_next = False  # whether new entries have their turn, though lanes may be due
        self._look_ahead = 0  # entries to read at once, while all that are read have to wait
        self._more: dict[bytes, int] = {}
        self._woken_by = b"0-0"
        self._checked = b"0-0"  # the group's position at the last look for trimmed entries
        self._rebuilt = b"0-0"  # how far it has got in rebuilding a state that was deleted
        self.commit = self._lease.commit
        self.withdraw_expired = self._lease.withdraw_expired
        self.blame = self._lease.blame

    @asynccontextmanager
    async def opened(self, start: Start | None) -> AsyncIterator[Self]:
        is_new, length = await self._join(b"$" if start == "latest" else b"0-0")
        if is_new and length and start != "latest":
            self._log.info("a new group reads its topic's history", messages=length)
        if self._group.state:
            self.hand_back = self._lease.hand_back
        try:
            async with (
                keep_lease(self._lease.renew, self._lease.seconds),
                self._mover.running(warns=bool(self._group.state)),
            ):
                yield self
        finally:
            if (error := await release(self._lease.release_all)) and not _is_group_gone(error):
                self._log.warning(
                    "could not hand messages back; their lease must run out", error=str(error)
                )

    def order_by(self, key_of: Callable[[Message], str | None], share: Callable[[], int]) -> None:
        """Keep keys in order. The consumer's name tells the other members so."""
        self._key_of, self._share, self._lease.orders_by_key = key_of, share, True
        self._group.consumer += scripts.ORDERED

    async def want_more(self, message: Message, count: int) -> None:
        """Have the next fetch give up to `count` more of a held message's key, if they wait."""
        if (lane := self._lease.lanes.get(message.receipt)) and self._group.state:
            self._more[lane] = count
            await self._group.run(scripts.WAKE_FOR, [lane])

    def can_commit_with(self, publisher: Publisher) -> bool:
        """Whether the publisher writes to this very database."""
        other = getattr(publisher, "_server", None)
        return isinstance(other, Server) and other.database == self._server.database

    async def commit_with(self, batch: Sequence[tuple[Message, Sequence[Message]]]) -> None:
        """Add each input's outputs and ack it in one script, unless it is no longer pending."""
        everything = [output for _, outputs in batch for output in outputs]
        delaying = {output.to for output in everything if is_delayed(output)}
        keys, topics = [self._topic], {}
        for topic in dict.fromkeys(output.to or "" for output in everything):
            topics[topic] = len(keys) + 1
            keys += delay_keys(topic) if topic in delaying else [topic]

        def describe(output: Message) -> tuple[object, ...]:
            topic = output.to or ""
            return topics[topic], *self._writer.encode(topic, [output], topic in delaying)[0]

        inputs = [(message.receipt, list(map(describe, outputs))) for message, outputs in batch]
        packed = msgpack.packb([list(topics.values()), inputs], use_bin_type=False)
        await self._server.run(_delay_scripts.COMMIT_WITH, keys, self._group.name, packed)
        for topic in topics:
            await self._retention.apply(topic)

    async def _read(self, limit: int, *, wait: bool) -> list[Message]:
        try:
            return await self._take_next(min(limit, scripts.MOST_ENTRIES), wait)
        except BaseException as error:
            # Redis may have carried out a read whose reply we never saw.
            self._lease.has_unheld = True
            if not _is_group_gone(error):
                raise
        await self._rejoin()
        return []

    async def _take_next(self, limit: int, wait: bool) -> list[Message]:
        lease = self._lease
        if lease.has_unheld:
            await lease.release_unheld()
            self._recover_at, self._reads_next = 0.0, False
        if lease.made_due:
            self._due_at, lease.made_due = 0.0, False
        asked_at = monotonic()
        block = min(self._due_at, self._recover_at) - asked_at
        if self._more or (block <= 0 and not self._reads_next):
            return await self._ask([], limit)
        self._reads_next = False
        read = await self._read_stream(max(limit, self._look_ahead), block if wait else 0)
        if len(read) <= limit and not (self._key_of and any([m.key for m in read])):  # noqa: C419
            self._look_ahead = 0
            return lease.take(read, asked_at)
        messages = await self._ask(read, limit)
        was_refused = len(messages) < min(limit, len(read))
        self._look_ahead = min(2 * len(read), scripts.MOST_ENTRIES) if was_refused else 0
        return messages

    async def _ask(self, read: list[Message], limit: int) -> list[Message]:
        """Those of the messages that may be kept, and in the room left, some that are due."""
        lease = self._lease
        async with lease.claiming:
            asked_at, share = monotonic(), self._share()
            recovers = not read and asked_at >= self._recover_at
            lanes, more = self._lanes_of(read), {}
            if not read:  # or else they could be left no room
                more, self._more = self._more, more
            arguments = (
                *(limit, share, lease.attributes_crashes, recovers and int(lease.seconds * 1000)),
                *(list(lanes), list(lanes.values()), _surplus(lanes, lease.lanes, share)),
                *(self._checked, self._rebuilt, more),
            )
            reply = msgpack.unpackb(await self._group.run(scripts.FETCH, arguments), raw=True)
            for entry_id in reply[b"refused"]:
                del lanes[entry_id]
            messages = [m for m in read if m.receipt in lanes] if reply[b"refused"] else read[:]
            for entry_id, fields, deliveries, lane, failure in reply[b"entries"]:
                messages += _wire.decode(self._topic, [(entry_id, fields)], deliveries)
                lanes[entry_id] = lane
                if failure:
                    lease.restore_failure(messages[-1], failure)
            if b"" in lanes.values():
                lanes = {entry_id: lane for entry_id, lane in lanes.items() if lane}
            messages = lease.take(messages, asked_at, lanes)
        self._learn_order(messages)
        if recovers:
            self._checked, self._rebuilt = reply[b"position"], reply.get(b"rebuilt", b"0-0")
        if recovers and not reply.get(b"more"):
            self._recover_at = monotonic() + self._recovery_interval
        self._reads_next = not (read or reply.get(b"unfinished") or reply.get(b"more"))
        self._note(reply)
        return messages

    def _note(self, reply: dict[bytes, Any]) -> None:
        self._due_at = monotonic() + reply.get(b"due_in", math.inf) / 1000
        self._position = reply.get(b"position", self._position)
        self._woken_by = reply.get(b"wake", self._woken_by)
        self._lease.has_unheld |= b"overdue" in reply
        self._lease.report_deleted(reply[b"deleted"])
        if skipped := reply.get(b"skipped"):
            self._log.error("entries were trimmed before this group read them", entries=skipped)

    def _lanes_of(self, read: list[Message]) -> dict[bytes, bytes]:
        if (key_of := self._key_of) is None:
            return {m.receipt: b"" for m in read}
        alone = scripts.ALONE
        return {m.receipt: (lane_of(m.key) if key_of(m) else alone) if m.key else b"" for m in read}

    def _learn_order(self, messages: list[Message]) -> None:
        """Only its verdicts on messages show whether a custom `order_by` goes by their keys."""
        if self._key_of and not self._has_seen_key and (keyed := [m for m in messages if m.key]):
            self._has_seen_key = self._lease.orders_by_key = any(map(self._key_of, keyed))

    async def _read_page(self, count: int, block: float) -> list[Any]:
        """The wait is an XREAD, since only that can also follow a stream that has no group."""
        read, server = self._reading(count), self._server
        if block <= 0:
            return entries_of(await server.call(*read, at=self._topic))
        wake = self._group.state.get("wake")
        commands = [self._waiting(1, block, {wake: self._woken_by} if wake else {}), read]
        news, reply = await server.pipeline(commands, at=self._topic, blocks_for=block)
        self._mover.watched(news := dict(news or ()))
        if not (entries := entries_of(reply)) or (wake and wake.encode() in news):
            self._due_at = 0.0
        return entries

    async def _read_backlog(self, limit: int, after: bytes) -> list[Message]:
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
        self._lease.has_unheld |= answered < len(reads)
        return list(chain.from_iterable(pages[:answered]))

    def _reading(self, count: int) -> Command:
        member = ("GROUP", self._group.name, self._group.consumer)
        return ("XREADGROUP", *member, "COUNT", count, "STREAMS", self._topic, ">")

    async def _join(self, after: bytes) -> tuple[bool, int]:
        group = self._group
        try:
            is_new, self._position, length = await group.run(scripts.JOIN, [after])
        except RefusedError as error:
            if "UNFIT " in error.reply:
                reason = error.reply.partition("UNFIT ")[2]
                raise BrokerError(
                    f"Redis at {self._server.address} cannot serve a group: {reason}",
                    permanent=True,
                ) from None
            if not (group.state and is_forbidden(error)):
                raise
            group.state = {}
            joined = await self._join(after)
            self._log.warning(
                "keys are in order only within this process, and a failing one can hold up others",
                hint="allow this Redis user ~headrace:keys:* and ~headrace:delayed:*, "
                "with +@hash, +@sortedset and +@keyspace",
            )
            return joined
        self._checked = self._position
        return bool(is_new), length

    async def _rejoin(self) -> None:
        """Make the group again, at the oldest entry that this consumer has not finished."""
        held = self._lease.held
        after = _wire.id_before(min(held, key=_wire.position_of)) if held else self._position
        is_new, _ = await self._join(after)
        if is_new:
            self._log.warning("the stream or the group was deleted, and has been made again")


def _surplus(new: dict[bytes, bytes], held: dict[bytes, bytes], share: int) -> dict[bytes, bytes]:
    """For each lane that would pass its share, the first of the new entries that is too many."""
    counts, firsts = Counter(held.values()), {}
    counts.update(new.values())
    del counts[b""], counts[scripts.ALONE]
    if max(counts.values(), default=0) > share:
        for entry_id, lane in reversed(new.items()):
            if counts[lane] > share:
                counts[lane] -= 1
                firsts[lane] = entry_id
    return firsts


def is_forbidden(error: RefusedError) -> bool:
    """Whether an ACL keeps this user from a key."""
    return "permission" in error.reply and "key" in error.reply


def _is_group_gone(error: BaseException) -> bool:
    """Whether the stream or the group has been deleted."""
    signs = ("NOGROUP", "stream key no longer exists", "no such key")
    return isinstance(error, RefusedError) and any(sign in error.reply for sign in signs)
