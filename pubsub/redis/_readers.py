"""Reading a stream: what every subscription does, and the private reader."""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from itertools import chain
from operator import itemgetter
from time import monotonic
from typing import Any, Self

import anyio
import msgpack

from headrace import BrokerError, Message
from headrace.lowlevel import Log
from headrace.pubsub.redis import _wire
from headrace.pubsub.redis._mover import Mover
from headrace.pubsub.redis._node import Command
from headrace.pubsub.redis._refusals import RefusedError
from headrace.pubsub.redis._retention import Retention
from headrace.pubsub.redis._scripts import lua
from headrace.pubsub.redis._server import Server
from headrace.pubsub.redis._trail import Trail

LONGEST_BLOCK = 3.0
# Redis cannot limit a read by size. So reads go by pages of entries, and aim at a size by the last.
PAGE = 32
AIMED_BYTES = 8 * 1024 * 1024

WENT_BACK = "the stream has gone back in time, as after a failover or a restore"


class Reader:
    """The fetch loop."""

    _first_delivery: int | None = None

    def __init__(self, server: Server, topic: str, retention: Retention, log: Log) -> None:
        self._server = server
        self._topic = topic
        self._retention = retention
        self._log = log
        self._mover = Mover(server, topic, log)
        self._trail = Trail(server, topic)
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

    def _fitting(self, limit: int) -> int:
        """How many entries to ask for, if they are as large as the last ones."""
        return min(limit, AIMED_BYTES // self._entry_size + 1)

    def _decode(self, entries: list[Any]) -> list[Message]:
        """Turn entries into messages, and note the size of the last ones."""
        if last := entries[-PAGE:]:
            fields = chain.from_iterable(map(itemgetter(1), last))
            self._entry_size = sum(map(len, fields)) // len(last) + 1
        return _wire.decode(self._topic, entries, self._first_delivery)

    def _waiting(self, count: int, block: float, after: dict[str, bytes]) -> Command:
        """An XREAD of these streams and of the mover's, each after an id."""
        after, wait = after | self._mover.wake, math.ceil(block * 1000)
        return ("XREAD", "COUNT", count, "BLOCK", wait, "STREAMS", *after, *after.values())

    @contextmanager
    def _starting(self, patterns: str) -> Iterator[None]:
        """Fail for good if this Redis, or this user, could not keep a subscription's promises."""
        try:
            yield
        except RefusedError as error:
            reason = error.reply.removeprefix(f"{error.code} ")
            if error.denied:
                reason += f". Allow it the topic and {patterns}, as in +@all -@dangerous"
            elif error.code != "UNFIT":
                raise
            where = f"Redis at {self._server.address} cannot serve {self._topic!r}"
            raise BrokerError(f"{where}: {reason}", permanent=True) from None


class PrivateReader(Reader):
    """Follows a stream with XREAD, and leaves no trace in Redis."""

    @asynccontextmanager
    async def opened(self, after: bytes) -> AsyncIterator[Self]:
        with self._starting("~headrace:delayed:*"):
            await self._trail.begin_after(after)
            await self._mover.start()
        async with self._mover.running():
            yield self

    async def commit(self, messages: Sequence[Message]) -> None:
        """There is nothing to record."""

    async def _read(self, limit: int, *, wait: bool) -> list[Message]:
        limit = self._fitting(limit)
        entries = await self._read_backlog(limit) if self._behind else []
        if not entries:
            entries = await self._read_page(min(limit, PAGE), LONGEST_BLOCK if wait else 0.001)
        messages = self._decode(entries)
        self._behind = len(entries) >= PAGE and self._entry_size < _wire.LARGE
        if entries:
            self._trail.extend(entries[-PAGE:])
        return messages

    async def _read_backlog(self, limit: int) -> Any:
        reply = await self._server.run(lua("read"), [self._topic], self._trail.witness, limit)
        return msgpack.unpackb(reply, raw=True)

    async def _read_page(self, count: int, block: float) -> list[Any]:
        """The check follows the read, so that it covers the wait. It is sent whole, being short."""
        topic, trail, asked_at = self._topic, self._trail, monotonic()
        commands: list[Command] = [
            self._waiting(count, block, {topic: trail.position}),
            ("EVAL", lua("intact"), 1, topic, trail.witness),
        ]
        news, is_intact = await self._server.pipeline(commands, at=topic, blocks_for=block)
        self._mover.watched(news := dict(news or ()))
        if not is_intact:
            await trail.retrace()
            self._log.warning(WENT_BACK, reads_after=trail.position.decode())
            return []
        trail.checked_at = asked_at
        return list(news.get(topic.encode(), ()))
