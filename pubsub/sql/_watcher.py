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
from typing import NamedTuple

from headrace import BrokerError
from headrace.backend import retry
from headrace.lowlevel import Log
from headrace.pubsub.sql._database import Database
from headrace.pubsub.sql._driver import Sql
from headrace.pubsub.sql._group import ANY_EXPIRED, CLOCK_WENT_BACK, NEXT_TURN
from headrace.pubsub.sql._log import FIRST_TO_MOVE

# So that an idle process takes under 1% of a core.
_QUIET_AFTER, _QUIET_SLOWDOWN = 5.0, 5


class MemberState(NamedTuple):
    """A member, with the stamp that its last step left in its row."""

    group: int
    member: int
    stamp: int


class Place(NamedTuple):
    """A position in a topic, with what tells its message from another. That may be gone."""

    topic: int
    name: bytes
    position: int
    published_at: float | None
    uuid: bytes | None


def places_query(position: str, condition: str) -> str:
    """A query for a `Place` in each topic `t` that meets the condition."""
    message = f"FROM {{messages}} WHERE topic = t.id AND position = {position}"
    return f"""SELECT t.id, t.name, {position}, (SELECT published_at {message}),
                   (SELECT uuid {message}) FROM {{topics}} t WHERE {condition}"""


_ENDS = places_query("t.written", f"t.id = ANY(:topics) AND {FIRST_TO_MOVE} IS NULL")
_IDLE = f"""
    SELECT g.id, m.id, m.stamp FROM {{groups}} g JOIN {{members}} m ON m.group_id = g.id
    WHERE g.id = ANY(:groups)
    AND seen = (SELECT written FROM {{topics}} t WHERE id = g.topic AND {FIRST_TO_MOVE} IS NULL)
    AND coalesce({NEXT_TURN} > :now, true) AND NOT {ANY_EXPIRED} AND NOT {CLOCK_WENT_BACK}
"""


class Watch:
    """Whether one subscription should look at the database.

    Attributes:
        state: What it last saw there, as a member or as a private reader.
    """

    def __init__(self, topic: bytes) -> None:
        self.topic = topic
        self.state: MemberState | Place | None = None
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
    """Those that have something to fetch, or whose state is no longer the database's."""
    states = {watch: watch.state for watch in watches}
    stamps: dict[tuple[int, int], int] = {}
    ends: dict[bytes, Place] = {}
    if groups := [each.group for each in states.values() if isinstance(each, MemberState)]:
        stamps = {(group, member): stamp for group, member, stamp in sql(_IDLE, groups=groups)}
    if topics := [each.topic for each in states.values() if isinstance(each, Place)]:
        ends = {row[1]: Place(*row) for row in sql(_ENDS, topics=list({*topics}))}

    def is_quiet(state: MemberState | Place | None) -> bool:
        if isinstance(state, MemberState):
            return stamps.get(state[:2], -1) >= state.stamp
        return state is not None and ends.get(state.name) == state

    return [watch for watch, state in states.items() if not is_quiet(state)]
