"""Reading a topic without a group.

A database that goes back in time gives positions out again. So a reader keeps a trail of the
messages at which its fetches ended, and goes on from the last of them that is still in place.
"""

from bisect import bisect_left
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from math import inf
from typing import NamedTuple, Self

from headrace import Message
from headrace.backend import decode_text
from headrace.lowlevel import Log
from headrace.pubsub.sql import _log
from headrace.pubsub.sql._driver import Sql
from headrace.pubsub.sql._seeking import last_before
from headrace.pubsub.sql._topics import Topics
from headrace.pubsub.sql._watcher import Place, Watch, places_query

_LONGEST_TRAIL = 256
_PLACE_AT = places_query(":position", "t.name = :name")


class _Page(NamedTuple):
    messages: list[Message]
    end: Place
    has_more: bool
    needs_moving: bool
    went_back: bool


class PrivateReader:
    """A subscription whose place is kept in this process alone."""

    def __init__(self, topics: Topics, topic: bytes) -> None:
        self._topics = topics
        self._watch = Watch(topic)
        self._trail: list[Place] = []
        self._since = -inf
        self._failed = self._has_place = False
        self._log = Log(topic=decode_text(topic))

    @asynccontextmanager
    async def opened(self, since: float) -> AsyncIterator[Self]:
        """Begin at a time, which is infinite for either end of the topic."""
        name = self._watch.topic

        def begin(sql: Sql) -> tuple[float, Place]:
            [(now,)] = sql("SELECT :now")
            return min(since, now), _place_at(sql, name, last_before(sql, name, since))

        self._topics.database.check_usable()
        await self._topics.catch_up(name)
        self._since, place = await self._topics.database.read(begin)
        self._trail, self._has_place = [place], since > 0
        with self._topics.watching(self._watch):
            yield self

    async def fetch(self, limit: int) -> Sequence[Message]:
        watch, database = self._watch, self._topics.database
        while True:
            await self._topics.wait_for(watch)
            has_failed, self._failed = self._failed, False
            try:
                page = await database.read(partial(self._read, limit=limit))
                if page.needs_moving:
                    await database.write(partial(_log.empty_outbox, name=watch.topic))
            except BaseException as error:
                self._failed = isinstance(error, Exception)
                watch.wake()
                raise
            self._go_to(page)
            if page.needs_moving or page.has_more:
                watch.wake()
            if page.messages or has_failed:
                return page.messages

    async def commit(self, messages: Sequence[Message]) -> None:
        pass

    def _read(self, sql: Sql, limit: int) -> _Page:
        name, trail = self._watch.topic, self._trail
        topic, trimmed, written, first_to_move = _log.find(sql, name) or (0, 0, 0, True)

        def is_lost(place: Place) -> bool:
            now = _place_at(sql, name, place.position)
            if now.uuid is None:  # A message that has been trimmed cannot be compared.
                return bool(place.position > written)
            return (now.published_at, now.uuid) != (place.published_at, place.uuid)

        if is_lost(trail[-1]):
            kept = bisect_left(trail, True, key=is_lost)
            position = trail[kept - 1].position if kept else last_before(sql, name, self._since)
            return _Page([], _place_at(sql, name, position), True, False, went_back=True)
        after = max(trail[-1].position, trimmed)
        last = min(after + limit, written)
        messages = _log.read_range(sql, topic, after, last, deliveries=None) if last > after else []
        end = _place_at(sql, name, messages[-1].receipt if messages else last)
        return _Page(messages, end, end.position < written, bool(first_to_move), went_back=False)

    def _go_to(self, page: _Page) -> None:
        trail, end = self._trail, page.end
        if page.went_back:
            self._log.warning("the database went back in time, as after a failover or a restore")
        elif self._has_place and (missed := end.position - trail[-1].position - len(page.messages)):
            self._log.warning("messages were trimmed before this reader read them", messages=missed)
        while trail and trail[-1].position >= end.position:
            trail.pop()
        trail.append(end)
        if len(trail) > _LONGEST_TRAIL:  # The older a stretch, the fewer of its places are kept.
            del trail[1 : _LONGEST_TRAIL // 2 : 2]
        self._watch.state, self._has_place = end, True


async def history(
    topics: Topics, topic: bytes, since: float, until: float
) -> AsyncIterator[list[Message]]:
    """The messages that the topic has now of that period, a page at a time."""
    await topics.catch_up(topic, create=False)
    seen, end = await topics.database.read(
        lambda sql: (last_before(sql, topic, since), last_before(sql, topic, until))
    )

    def read_on(sql: Sql) -> tuple[list[Message], int]:
        topic_id, trimmed, *_ = _log.find(sql, topic) or (0, end)
        last = min((after := max(seen, trimmed)) + _log.BATCH_ROWS, end)
        messages = _log.read_range(sql, topic_id, after, last, deliveries=None)
        return messages, messages[-1].receipt if messages else last

    while seen < end:
        messages, seen = await topics.database.read(read_on)
        if messages:
            yield messages


def _place_at(sql: Sql, name: bytes, position: int) -> Place:
    found = sql(_PLACE_AT, name=name, position=position)
    return Place(*found[0]) if found else Place(0, name, position, None, None)
