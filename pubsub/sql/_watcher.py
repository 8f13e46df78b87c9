"""Waking the subscriptions that have something to fetch.

One poll serves all of an event loop's idle subscriptions. It asks how things are, not what has
changed, so nothing can be missed. Announcements only make a wake-up come sooner.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from time import monotonic

from headrace import BrokerError
from headrace.backend import retry
from headrace.lowlevel import Log
from headrace.pubsub.sql._database import Database
from headrace.pubsub.sql._driver import Sql
from headrace.pubsub.sql._group import NEXT_EXPIRY, NEXT_TURN
from headrace.pubsub.sql._log import FIRST_TO_MOVE, find

# So that an idle process takes under 1% of a core.
_QUIET_AFTER, _QUIET_SLOWDOWN = 5.0, 5


class Watch:
    """Whether one subscription should look at the database.

    Attributes:
        group: The id of its group, if it has one.
        seen: Otherwise, the last position that it has read.
    """

    def __init__(self, topic: bytes) -> None:
        self.topic = topic
        self.group: int | None = None
        self.seen = 0
        self.ready = asyncio.Event()
        self.wake()

    def wake(self) -> None:
        self.ready.set()


class Watcher:
    """Polls and listens, for as long as one event loop has a subscription."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._watches: defaultdict[bytes, set[Watch]] = defaultdict(set)
        self._tasks: list[asyncio.Task[None]] = []
        self._listening = False
        self._log = Log()

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        """Wake `watch` during the block."""
        if not self._watches:
            jobs = self._keep_polling(), self._keep_listening()
            self._tasks = [asyncio.create_task(job, context=Context()) for job in jobs]
        self._watches[watch.topic].add(watch)
        try:
            yield
        finally:
            self._watches[watch.topic].remove(watch)
            if not self._watches[watch.topic]:
                del self._watches[watch.topic]
            if not self._watches:
                for task in self._tasks:
                    task.cancel()

    def published(self, topic: bytes) -> None:
        """This loop has given the topic something to fetch."""
        if not self._listening:
            self._wake(topic)

    async def aclose(self) -> None:
        """Wake every subscription for the last time, and stop."""
        for topic in self._watches:
            self._wake(topic)
        if running := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running)

    def _wake(self, topic: bytes) -> None:
        for watch in self._watches.get(topic, ()):
            watch.wake()

    async def _keep_polling(self) -> None:
        found_at = monotonic()
        while True:
            slowdown = _QUIET_SLOWDOWN if monotonic() > found_at + _QUIET_AFTER else 1
            await asyncio.sleep(self._database.driver.poll_interval * slowdown)
            idle = [w for each in self._watches.values() for w in each if not w.ready.is_set()]
            try:
                self._database.check_usable()
                due = await self._database.read(partial(_due, watches=idle)) if idle else []
            except Exception:
                due = idle  # Each must meet the error for itself, to report it.
            for watch in due:
                found_at = monotonic()
                watch.wake()

    async def _keep_listening(self) -> None:
        async def listen() -> None:
            try:
                async for topic in self._database.driver.announcements():
                    self._listening = True
                    self._wake(topic or b"")
            finally:
                self._listening = False

        def failed(error: BrokerError, _failures: int) -> None:
            self._log.warning("cannot listen for new messages; polling", error=str(error))

        await retry(listen, failed)


def _due(sql: Sql, watches: list[Watch]) -> list[Watch]:
    """Those that have something to fetch. A group that is gone is among them."""
    quiet = sql(
        f"""SELECT id FROM {{groups}} g WHERE id = ANY(:groups)
            AND seen = (
                SELECT written FROM {{topics}} t WHERE id = g.topic AND {FIRST_TO_MOVE} IS NULL
            )
            AND coalesce({NEXT_TURN} > :now, true) AND {NEXT_EXPIRY} > :now""",
        groups=[watch.group for watch in watches if watch.group is not None],
    )
    groups = {group for (group,) in quiet}
    ends = {topic: find(sql, topic) for topic in {w.topic for w in watches if w.group is None}}

    def is_quiet(watch: Watch) -> bool:
        if watch.group is not None:
            return watch.group in groups
        return (end := ends[watch.topic]) is not None and end[2:] == (watch.seen, None)

    return [watch for watch in watches if not is_quiet(watch)]
