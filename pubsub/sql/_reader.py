"""Reading a topic without a group."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Self

from headrace import Message
from headrace.lowlevel import Log
from headrace.pubsub.sql import _log
from headrace.pubsub.sql._driver import Sql
from headrace.pubsub.sql._rows import text_of
from headrace.pubsub.sql._seeking import last_before
from headrace.pubsub.sql._topics import Topics
from headrace.pubsub.sql._watcher import Watch


class PrivateReader:
    """A subscription whose place is kept in this process alone."""

    def __init__(self, topics: Topics, topic: bytes) -> None:
        self._topics = topics
        self._watch = Watch(topic)
        self._failed = self._has_place = False
        self._log = Log(topic=text_of(topic))

    @asynccontextmanager
    async def opened(self, since: float) -> AsyncIterator[Self]:
        """Begin at a time, which is infinite for either end of the topic."""
        self._topics.database.check_usable()
        written = await self._topics.catch_up(self._watch.topic)
        self._watch.seen = written if since > 0 else 0
        self._has_place = since > 0
        if math.isfinite(since):
            search = partial(last_before, name=self._watch.topic, time=since)
            self._watch.seen = await self._topics.database.read(search)
        with self._topics.watching(self._watch):
            yield self

    async def fetch(self, limit: int) -> Sequence[Message]:
        watch, database = self._watch, self._topics.database
        while True:
            await self._topics.wait_for(watch)
            has_failed, self._failed = self._failed, False
            try:
                page = partial(_page, topic=watch.topic, after=watch.seen, limit=limit)
                messages, seen, written, in_outbox = await database.read(page)
                if in_outbox:
                    await database.write(partial(_log.empty_outbox, name=watch.topic))
            except BaseException as error:
                self._failed = isinstance(error, Exception)
                watch.wake()
                raise
            if self._has_place and (missed := seen - watch.seen - len(messages)) > 0:
                self._log.warning(
                    "messages were trimmed before this reader read them", messages=missed
                )
            watch.seen, self._has_place = seen, True
            if in_outbox or seen < written:
                watch.wake()
            if messages or has_failed:
                return messages

    async def commit(self, messages: Sequence[Message]) -> None:
        pass


async def history(
    topics: Topics, topic: bytes, since: float, until: float
) -> AsyncIterator[list[Message]]:
    """The messages that the topic has now of that period, a page at a time."""
    await topics.catch_up(topic, create=False)
    seen, end = await topics.database.read(
        lambda sql: (last_before(sql, topic, since), last_before(sql, topic, until))
    )
    while seen < end:
        page = partial(_page, topic=topic, after=seen, limit=min(end - seen, _log.BATCH_ROWS))
        messages, seen, written, _ = await topics.database.read(page)
        end = min(end, written)
        if messages := [message for message in messages if message.receipt <= end]:
            yield messages


def _page(sql: Sql, topic: bytes, after: int, limit: int) -> tuple[list[Message], int, int, bool]:
    """Messages, the position reached, the topic's last one, and whether the outbox has more."""
    if (found := _log.find(sql, topic)) is None:
        return [], 0, 0, True
    topic_id, trimmed, written, first_to_move = found
    last = min((after := max(after, trimmed)) + limit, written)
    messages = _log.read_range(sql, topic_id, after, last, deliveries=None) if last > after else []
    return messages, messages[-1].receipt if messages else last, written, bool(first_to_move)
