"""The two kinds of subscription: a member of a consumer group, and a private reader."""

import os
import secrets
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import chain
from operator import itemgetter
from time import monotonic
from typing import Any, Self

import anyio
import msgpack

from headrace import BrokerError, Message
from headrace.backend import Publisher, Start, keep_lease, release
from headrace.lowlevel import Log
from headrace.pubsub.redis import _scripts, _wire
from headrace.pubsub.redis._lease import Lease
from headrace.pubsub.redis._retention import Retention
from headrace.pubsub.redis._server import Argument, RefusedError, Server, entries_of
from headrace.pubsub.redis._writer import Writer

_LONGEST_BLOCK = 3.0
# Redis cannot limit a read by size. So reads go by pages of entries, and aim at a size by the last.
_PAGE = 32
_AIMED_BYTES = 8 * 1024 * 1024


class Reader:
    """The fetch loop that both kinds share."""

    _first_delivery: int | None = None

    def __init__(self, server: Server, topic: str, retention: Retention) -> None:
        self._server = server
        self._topic = topic
        self._retention = retention
        self._position = b"0-0"
        self._entry_size = 1
        self._failed = self._behind = False

    async def fetch(self, limit: int) -> Sequence[Message]:
        """Wait for messages. After a failure it returns at once, to show that Redis is back."""
        while not self._server.closed:
            try:
                await self._retention.apply(self._topic)
                messages = await self._read(limit, wait=not self._failed)
            except BrokerError:
                if self._server.closed:
                    break
                self._failed = True
                raise
            if messages or self._failed:
                self._failed = False
                return messages
        raise anyio.EndOfStream

    async def _read(self, limit: int, *, wait: bool) -> list[Message]:
        raise NotImplementedError

    async def _read_stream(self, limit: int, block: float, *read: Argument) -> list[Message]:
        """The next messages. `read` is a command up to its COUNT, and then the id to read after."""
        limit, topic = min(limit, _AIMED_BYTES // self._entry_size + 1), self._topic
        entries = await self._read_backlog(limit, self._position) if self._behind else []
        if not entries:
            count, wait = min(limit, _PAGE), max(int(block * 1000), 1)
            command = (*read[:-1], "COUNT", count, "BLOCK", wait, "STREAMS", topic, read[-1])
            entries = entries_of(await self._server.call(*command, at=topic, blocks_for=block))
            if len(entries) == count < limit and _size_of(entries) < _AIMED_BYTES:
                entries += await self._read_backlog(limit - count, entries[-1][0])
        self._behind = len(entries) >= _PAGE
        if entries:
            self._position = entries[-1][0]
            self._entry_size = _size_of(last := entries[-_PAGE:]) // len(last) + 1
        decode, deliveries = _wire.decode, self._first_delivery
        return [decode(topic, entry_id, fields, deliveries) for entry_id, fields in entries]

    async def _read_backlog(self, limit: int, after: bytes) -> list[Any]:
        raise NotImplementedError


class PrivateReader(Reader):
    """Follows a stream with XREAD, and leaves no trace in Redis."""

    @asynccontextmanager
    async def opened(self, start: Start | None) -> AsyncIterator[Self]:
        last_id = await self._server.run(_scripts.LAST_ID, [self._topic])
        if start != "earliest":
            self._position = last_id
        yield self

    async def commit(self, messages: Sequence[Message]) -> None:
        """There is nothing to record."""

    async def _read(self, limit: int, *, wait: bool) -> list[Message]:
        block = _LONGEST_BLOCK if wait else 0.001
        return await self._read_stream(limit, block, "XREAD", self._position)

    async def _read_backlog(self, limit: int, after: bytes) -> list[Any]:
        reply = await self._server.run(_scripts.READ, [self._topic], after, limit)
        return list(msgpack.unpackb(reply, raw=True))


class GroupMember(Reader):
    """Reads for a group: first what others released or died holding, then what is new."""

    _first_delivery = 1

    def __init__(
        self,
        server: Server,
        topic: str,
        retention: Retention,
        *,
        group: str,
        lease: float,
        writer: Writer,
        log: Log,
    ) -> None:
        super().__init__(server, topic, retention)
        self._group = group
        self._consumer = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"
        self._read_group = ("XREADGROUP", "GROUP", group, self._consumer)
        self._lease = Lease(server, topic, group, self._consumer, lease)
        self._writer = writer
        self._log = log
        self._claim_interval = min(lease / 4, _LONGEST_BLOCK)
        self._claim_due = 0.0
        self.withdraw_expired = self._lease.withdraw_expired
        self.blame = self._lease.blame

    @asynccontextmanager
    async def opened(self, start: Start | None) -> AsyncIterator[Self]:
        is_new, length = await self._join(b"$" if start == "latest" else b"0-0")
        if is_new and length and start != "latest":
            self._log.info("a new group reads its topic's history", messages=length)
        try:
            async with keep_lease(self._lease.renew, self._lease.seconds):
                yield self
        finally:
            if (error := await release(self._lease.release_all)) and not _is_group_gone(error):
                self._log.warning(
                    "could not hand messages back; their lease must run out", error=str(error)
                )

    async def commit(self, messages: Sequence[Message]) -> None:
        """Ack the entries."""
        if ids := [message.receipt for message in messages]:
            await self._server.call("XACK", self._topic, self._group, *ids, at=self._topic)
            self._lease.drop(ids)

    def can_commit_with(self, publisher: Publisher) -> bool:
        """Whether the publisher writes to this very database."""
        other = getattr(publisher, "_server", None)
        return isinstance(other, Server) and other.database == self._server.database

    async def commit_with(self, batch: Sequence[tuple[Message, Sequence[Message]]]) -> None:
        """Add each input's outputs and ack it in one script, unless it is no longer pending."""
        topics: dict[str, int] = {}
        arguments: list[Argument] = []
        for message, outputs in batch:
            arguments += (message.receipt, len(outputs))
            for output in outputs:
                topic = output.to or ""
                arguments.append(topics.setdefault(topic, len(topics) + 2))
                arguments += self._writer.encode(topic, [output])[0]
        keys = [self._topic, *topics]
        await self._server.run(_scripts.COMMIT_WITH, keys, self._group, *arguments)
        for topic in topics:
            await self._retention.apply(topic)

    async def _read(self, limit: int, *, wait: bool) -> list[Message]:
        lease = self._lease
        try:
            if lease.has_unheld:
                await lease.release_unheld()
                self._claim_due = 0.0
            asked_at = monotonic()
            if asked_at >= self._claim_due:
                async with lease.claiming:
                    return lease.take(await self._claim(limit), asked_at)
            block = self._claim_due - asked_at if wait else 0.001
            messages = await self._read_stream(limit, block, *self._read_group, ">")
            return lease.take(messages, asked_at)
        except BaseException as error:
            # Redis may have carried out a read whose reply we never saw.
            lease.has_unheld = True
            if not _is_group_gone(error):
                raise
        await self._rejoin()
        return []

    async def _read_backlog(self, limit: int, after: bytes) -> list[Any]:
        """Ask for every page at once, and hang up if they turn out far bigger than expected."""
        size = 0

        def too_big(reply: Any) -> bool:
            nonlocal size
            size += _size_of(entries_of(reply))
            return size > 2 * _AIMED_BYTES

        pages = [
            (*self._read_group, "COUNT", min(left, _PAGE), "STREAMS", self._topic, ">")
            for left in range(limit, 0, -_PAGE)
        ]
        replies = await self._server.pipeline(pages, too_big, at=self._topic)
        self._lease.has_unheld |= len(replies) < len(pages)
        return [entry for reply in replies for entry in entries_of(reply)]

    async def _claim(self, limit: int) -> list[Message]:
        lease = self._lease
        reply: Any = await lease.run(
            _scripts.CLAIM, int(lease.seconds * 1000), limit, int(lease.attributes_crashes)
        )
        more, entries, deleted = reply
        if deleted:
            self._log.error("entries were trimmed or deleted before their ack", entries=deleted)
        if not more:
            self._claim_due = monotonic() + self._claim_interval
        return [_wire.decode(self._topic, *entry) for entry in entries]

    async def _join(self, after: bytes) -> tuple[bool, int]:
        is_new, self._position, length = await self._server.run(
            _scripts.JOIN, [self._topic], self._group, after
        )
        return bool(is_new), length

    async def _rejoin(self) -> None:
        """Make the group again, at the oldest entry that this consumer has not finished."""
        held = self._lease.held
        after = _wire.id_before(min(held, key=_wire.position_of)) if held else self._position
        is_new, _ = await self._join(after)
        if is_new:
            self._log.warning("the stream or the group was deleted, and has been made again")


def _size_of(entries: list[Any]) -> int:
    return sum(map(len, chain.from_iterable(map(itemgetter(1), entries))))


def _is_group_gone(error: BaseException) -> bool:
    return isinstance(error, RefusedError) and (
        "NOGROUP" in error.reply or "stream key no longer exists" in error.reply
    )
