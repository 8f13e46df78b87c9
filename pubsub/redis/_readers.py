"""The two kinds of subscription: a member of a consumer group, and a private reader."""

import os
import secrets
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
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
_WAKE_UP_READ = 8  # entries; only a script can limit a read by size, and a script cannot wait


class Reader:
    """The fetch loop that both kinds share."""

    def __init__(self, server: Server, topic: str, retention: Retention) -> None:
        self._server = server
        self._topic = topic
        self._retention = retention
        self._position = b"0-0"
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

    async def _read_stream(
        self, limit: int, block: float, *member: str
    ) -> tuple[list[Message], bool]:
        """The next entries, and whether Redis read more than it sent. `member` is for a group."""
        topic, after = self._topic, b">" if member else self._position
        entries, cut = [], False
        if self._behind:
            entries, cut = await self._read_by_size(after, limit, *member)
        if not entries:
            count, wait = min(limit, _WAKE_UP_READ), max(int(block * 1000), 1)
            read = ("XREADGROUP", "GROUP", *member) if member else ("XREAD",)
            command: Any = (*read, "COUNT", count, "BLOCK", wait, "STREAMS", topic, after)
            entries = entries_of(await self._server.call(*command, at=topic, blocks_for=block))
            if len(entries) == count < limit:
                after = after if member else entries[-1][0]
                more, cut = await self._read_by_size(after, limit - count, *member)
                entries += more
        self._behind = len(entries) >= _WAKE_UP_READ
        if entries:
            self._position = entries[-1][0]
        decode, deliveries = _wire.decode, 1 if member else None
        return [decode(topic, entry_id, fields, deliveries) for entry_id, fields in entries], cut

    async def _read_by_size(self, *arguments: Argument) -> Any:
        reply = await self._server.run(_scripts.READ, [self._topic], *arguments)
        return msgpack.unpackb(reply, raw=True)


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
        return (await self._read_stream(limit, block))[0]


class GroupMember(Reader):
    """Reads for a group: first what others released or died holding, then what is new."""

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
            messages, cut = await self._read_stream(limit, block, self._group, self._consumer)
            lease.has_unheld |= cut
            return lease.take(messages, asked_at)
        except BaseException as error:
            # Redis may have carried out a read whose reply we never saw.
            lease.has_unheld = True
            if not _is_group_gone(error):
                raise
        await self._rejoin()
        return []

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


def _is_group_gone(error: BaseException) -> bool:
    return isinstance(error, RefusedError) and (
        "NOGROUP" in error.reply or "stream key no longer exists" in error.reply
    )
