"""Reading a stream: what every subscription does, and the private reader."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import chain
from operator import itemgetter
from typing import Any, Self

import anyio
import msgpack

from headrace import BrokerError, Message
from headrace.backend import Start
from headrace.lowlevel import Log
from headrace.pubsub.redis import _scripts, _wire
from headrace.pubsub.redis._mover import Mover
from headrace.pubsub.redis._node import Command
from headrace.pubsub.redis._retention import Retention
from headrace.pubsub.redis._server import Server

LONGEST_BLOCK = 3.0
# Redis cannot limit a read by size. So reads go by pages of entries, and aim at a size by the last.
PAGE = 32
AIMED_BYTES = 8 * 1024 * 1024


class Reader:
    """The fetch loop."""

    _first_delivery: int | None = None

    def __init__(self, server: Server, topic: str, retention: Retention, log: Log) -> None:
        self._server = server
        self._topic = topic
        self._retention = retention
        self._mover = Mover(server, topic, log)
        self._position = b"0-0"
        self._entry_size = 1
        self._failed = self._behind = False

    async def fetch(self, limit: int) -> Sequence[Message]:
        """Wait for messages. After a failure it returns at once, to show that Redis is back."""
        while not self._server.closed:
            self._mover.catch_up()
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

    async def _read_stream(self, limit: int, block: float) -> list[Message]:
        """The next messages, waiting up to `block` seconds for the first."""
        limit = min(limit, AIMED_BYTES // self._entry_size + 1)
        messages = await self._read_backlog(limit, self._position) if self._behind else []
        if not messages:
            messages = self._decode(await self._read_page(count := min(limit, PAGE), block))
            if len(messages) == count < limit and count * self._entry_size < AIMED_BYTES:
                messages += await self._read_backlog(limit - count, messages[-1].receipt)
        self._behind = len(messages) >= PAGE
        if messages:
            self._position = messages[-1].receipt
        return messages

    def _decode(self, entries: list[Any]) -> list[Message]:
        """Turn entries into messages, and note the size of the last ones."""
        if last := entries[-PAGE:]:
            fields = chain.from_iterable(map(itemgetter(1), last))
            self._entry_size = sum(map(len, fields)) // len(last) + 1
        return _wire.decode(self._topic, entries, self._first_delivery)

    def _waiting(self, count: int, block: float, others: dict[str, bytes]) -> Command:
        """An XREAD of the stream, of the mover's, and of `others`, each after an id."""
        after = {self._topic: self._position} | self._mover.wake | others
        wait = math.ceil(block * 1000)
        return ("XREAD", "COUNT", count, "BLOCK", wait, "STREAMS", *after, *after.values())

    async def _read_page(self, count: int, block: float) -> list[Any]:
        raise NotImplementedError

    async def _read_backlog(self, limit: int, after: bytes) -> list[Message]:
        raise NotImplementedError


class PrivateReader(Reader):
    """Follows a stream with XREAD, and leaves no trace in Redis."""

    @asynccontextmanager
    async def opened(self, start: Start | None) -> AsyncIterator[Self]:
        last_id = await self._server.run(_scripts.LAST_ID, [self._topic])
        if start != "earliest":
            self._position = last_id
        async with self._mover.running():
            yield self

    async def commit(self, messages: Sequence[Message]) -> None:
        """There is nothing to record."""

    async def _read(self, limit: int, *, wait: bool) -> list[Message]:
        return await self._read_stream(limit, LONGEST_BLOCK if wait else 0.001)

    async def _read_page(self, count: int, block: float) -> list[Any]:
        command = self._waiting(count, block, {})
        news = dict(await self._server.call(*command, at=self._topic, blocks_for=block) or ())
        self._mover.watched(news)
        return list(news.get(self._topic.encode(), ()))

    async def _read_backlog(self, limit: int, after: bytes) -> list[Message]:
        reply = await self._server.run(_scripts.READ, [self._topic], after, limit)
        return self._decode(msgpack.unpackb(reply, raw=True))
