"""What publishers and subscriptions share: adding to topics, waiting on them, trimming them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

import anyio
import anyio.lowlevel

from headrace import BrokerError, Message, PublishError
from headrace.backend import Merger, encode_text
from headrace.pubsub._connections import PerLoop
from headrace.pubsub._splitting import split_to_fit
from headrace.pubsub.sql import _delayed, _inventory, _log, _retention
from headrace.pubsub.sql._database import Database, Step, running_loop
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._rows import rows_of, stored_name
from headrace.pubsub.sql._sweeper import Sweeper
from headrace.pubsub.sql._watcher import Watch, Watcher

T = TypeVar("T")


class Topics:
    """The topics of one database, for any thread or event loop."""

    def __init__(self, database: Database, retention: float | None) -> None:
        self.database = database
        self._retention = retention
        self._sweeper = None if retention is None else Sweeper(database, retention)
        self._watchers = PerLoop("an SQL backend", lambda: Watcher(database), Watcher.aclose)
        self._merger = Merger(self._append, share=_share_of)

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        """Store the messages, or raise `PublishError`."""
        stored_name("topic", topic)
        rows, stored = rows_of(messages), 0
        running_loop()
        try:
            self.database.check_usable()
            for part, _ in split_to_fit(rows, _share_of):
                await self._merger.call(topic, part)
                stored += len(part)
        except BrokerError as error:
            reason = f"publishing to {topic!r} failed: {error}"
            raise PublishError(reason, unsent=messages[stored:]) from None

    async def cancel_delayed(self, topic: bytes, uuid: str | None, timer: str | None) -> bool:
        """Drop a message that is still delayed."""
        await self.catch_up(topic, create=False)

        def cancel(sql: Sql) -> bool:
            is_known = _log.find(sql, topic) is not None
            return is_known and _delayed.cancel(sql, _log.lock_topic(sql, topic)[0], uuid, timer)

        return await self.database.write(cancel)

    async def read_delayed(self, topic: bytes, step: Step[T]) -> T:
        """The result of a read, once all the topic's delayed messages are in their table."""
        if await self.database.read(partial(_inventory.has_delays_in_outbox, topic=topic)):
            await self.catch_up(topic)
        return await self.database.read(step)

    def published(self, topic: bytes) -> None:
        """Act on a commit that has given the topic something to fetch."""
        self._watchers.get().published(topic)
        self._trim(topic)

    async def catch_up(self, topic: bytes, *, create: bool = True) -> int:
        """Move the topic's outbox to its log, and return the last position there."""
        if not create and not await self.database.read(partial(_exists, topic=topic)):
            return 0
        has_more = True
        while has_more:
            written, has_more = await self.database.write(partial(_log.empty_outbox, name=topic))
        return written

    def watching(self, watch: Watch) -> AbstractContextManager[None]:
        """Have `wait_for(watch)` work during the block."""
        return self._watchers.get().watching(watch)

    async def wait_for(self, watch: Watch) -> None:
        """Wait until there may be something to fetch. Raises `EndOfStream` after a close."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._trim(watch.topic)
        while not watch.ready.is_set() and not self.database.closed:
            with anyio.move_on_after(self._sweeper.interval if self._sweeper else None):
                await watch.ready.wait()
            self._trim(watch.topic)
        if self.database.closed:
            raise anyio.EndOfStream
        watch.ready.clear()

    async def aclose(self) -> None:
        """Finish the publishes under way, end the subscriptions, and close the database."""
        try:
            await self._merger.wait_idle()
        finally:
            await self.database.aclose()
            await self._watchers.aclose()

    async def _append(self, topic: str, parts: list[list[Row]]) -> list[None]:
        name, rows = encode_text(topic), [row for part in parts for row in part]
        await self.database.write(partial(_log.append, name=name, rows=rows))
        self.published(name)
        return [None] * len(parts)

    def _trim(self, topic: bytes) -> None:
        if self._sweeper is not None and self._retention is not None:
            self._sweeper.sweep(
                topic, partial(_retention.trim, name=topic, retention=self._retention)
            )


def _exists(sql: Sql, topic: bytes) -> bool:
    return bool(_log.find(sql, topic) or sql(f"SELECT id {_log.IN_OUTBOX} LIMIT 1", name=topic))


def _share_of(rows: list[Row]) -> float:
    return float(max(len(rows) / _log.BATCH_ROWS, sum([row[0] for row in rows]) / _log.BATCH_BYTES))
