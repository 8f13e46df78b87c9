"""Job state in SQLite or Postgres, shared by every process.

Concurrent steps share a transaction, under the queue's lock. One that has events stores them under
the next number, and listeners poll for the numbers that they lack.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import Context
from functools import partial
from typing import Any

import anyio

from headrace import BrokerError
from headrace.backend import Merger
from headrace.jobs._ledger import Ledger
from headrace.jobs._sql_shelf import Sql, SqlShelf, raw
from headrace.jobs._store import Channel, Step, share_of
from headrace.lowlevel import Notifier
from headrace.pubsub.sql import PostgresPubSub, SqlitePubSub

_POLL_INTERVAL = 0.1
_EVENTS_KEPT = 1000


class SqlStore:
    """A `Store` in the bus's own database."""

    def __init__(self, bus: SqlitePubSub | PostgresPubSub, queue: str, keep_for: int) -> None:
        self._bus = bus
        self._queue = queue
        self._keep_for = keep_for
        self._merger: Merger[tuple[Step, ...], list[Any]] = Merger(self._send, share_of)
        self._changed_here = {"changes": Notifier(), "work": Notifier()}

    def take(self, *steps: Step) -> Awaitable[list[Any]]:
        return self._merger.call(self._queue, steps)

    @asynccontextmanager
    async def listening(
        self, channel: Channel, callback: Callable[[str | None], None]
    ) -> AsyncIterator[None]:
        # No task group, since the block may end in another task than it began in.
        task = asyncio.create_task(self._listen(channel, callback), context=Context())
        try:
            yield
        finally:
            task.cancel()

    async def aclose(self) -> None:
        await self._merger.wait_idle()

    async def _send(self, queue: str, calls: list[tuple[Step, ...]]) -> list[list[Any]]:
        def take_all(sql: Sql) -> tuple[list[list[Any]], list[Channel]]:
            shelf = SqlShelf(sql, queue)
            shelf.read_ahead([step for steps in calls for step in steps])
            ledger = Ledger(shelf, shelf.now, self._keep_for)
            replies = [ledger.run(steps) for steps in calls]
            if events := {channel: list(each) for channel, each in ledger.events.items() if each}:
                shelf.changes += 1
                self._record(partial(sql, queue=raw(queue), change=shelf.changes), events)
            shelf.save()
            return replies, list(events)

        replies, channels = await self._bus.run_transaction(take_all, lock=f"jobs {queue}")
        for channel in channels:
            self._changed_here[channel].notify()
        return replies

    def _record(self, sql: Sql, events: dict[Channel, list[str]]) -> None:
        sql(
            "INSERT INTO {job_events} (queue, change, events) VALUES (:queue, :change, :events)",
            events=json.dumps(events).encode(),
        )
        sql(
            "DELETE FROM {job_events} WHERE queue = :queue AND change = :change - :kept",
            kept=_EVENTS_KEPT,
        )

    async def _listen(self, channel: Channel, callback: Callable[[str | None], None]) -> None:
        seen = None
        while True:
            try:
                look = partial(self._events, channel=channel, seen=seen)
                seen, events = await self._bus.run_transaction(look)
            except BrokerError as error:
                if error.permanent:
                    return callback(None)  # Each listener must meet that error for itself.
            else:
                for event in events:
                    callback(event)
            with anyio.move_on_after(_POLL_INTERVAL):
                await self._changed_here[channel].wait()

    def _events(self, sql: Sql, channel: Channel, seen: int | None) -> tuple[int, set[str | None]]:
        """The number of the last change, and the events after `seen`."""
        sql = partial(sql, queue=raw(self._queue))
        found = sql("SELECT changes FROM {job_queues} WHERE name = :queue")
        if (last := found[0][0] if found else 0) == seen:
            return last, set()
        if seen is None or not seen < last < seen + _EVENTS_KEPT // 2:
            return last, {None}
        query = "SELECT events FROM {job_events} WHERE queue = :queue AND change > :seen"
        rows = sql(query, seen=seen)
        return last, {event for (row,) in rows for event in json.loads(row).get(channel, ())}
