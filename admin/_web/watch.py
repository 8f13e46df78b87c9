"""What the page remembers between requests: recent readings, tallies of poison, and searches.

Work that may be long runs in a task that outlives its request. A page waits for it only briefly,
shows what there is, and asks again. Such work stands aside while a page is being made, since each
of that page's round trips would otherwise wait for a batch.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from headrace import HeadraceError
from headrace.admin._admin import Admin
from headrace.admin._broker import reader_of
from headrace.admin._meter import GroupStats, Meter
from headrace.admin._search import Search
from headrace.admin._tally import Tally, holds_poison
from headrace.lowlevel import Notifier
from headrace.pubsub.poison import RESOLVED

_PATIENCE = 0.15
_LONGEST_YIELD = 0.5
_READING_INTERVAL = 1.0
_LONGEST_GAP = 30.0
_FRESH_FOR = 10.0
_READINGS_KEPT = 40
_SEARCHES_KEPT = 4


class NotReadyError(HeadraceError):
    """What a page needs is still being worked out."""


class _Work:
    """One run of a function, which has been started."""

    def __init__(self, run: Coroutine[Any, Any, None]) -> None:
        self.task = asyncio.create_task(run)
        self._ended_at = math.inf
        self.task.add_done_callback(self._ended)

    @property
    def is_stale(self) -> bool:
        """Whether it ended so long ago that nobody is waiting for it."""
        return time.monotonic() - self._ended_at > _FRESH_FOR

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._ended_at = time.monotonic()
        if not task.cancelled():
            task.exception()  # Or asyncio would log one that no request came to hear of.


class Watch:
    """Shared by all who look at one site.

    Attributes:
        tallies: By poison topic.
        queues: The names of the job queues.
    """

    def __init__(self, admin: Admin) -> None:
        self.admin = admin
        self.tallies: dict[str, Tally] = {}
        self.queues: list[str] = []
        self._meter = Meter(admin.bus)
        self._series: dict[tuple[str, str | None], deque[GroupStats]] = {}
        self._topics: dict[str, list[str]] = {}
        self._listed_at = -math.inf
        self._read_at = -_LONGEST_GAP
        self._is_poison: dict[str, bool | None] = {}
        self._updates: dict[Hashable, _Work] = {}
        self._updated_at: dict[Hashable, float] = {}
        self._searches: dict[Hashable, tuple[Search, _Work]] = {}
        self._serving = 0
        self._changed = Notifier()

    @contextmanager
    def serving(self, pages: int = 1) -> Iterator[None]:
        """A block in which a page is being made."""
        self._serving += pages
        self._changed.notify()
        try:
            yield
        finally:
            self._serving -= pages
            self._changed.notify()

    async def stand_aside(self) -> None:
        """Wait, but not for long, until no page is being made."""
        if self._serving > 0:
            with anyio.move_on_after(_LONGEST_YIELD):
                await self._changed.until(lambda: self._serving <= 0)

    async def topics(self) -> dict[str, list[str]]:
        """As of a moment ago, since to list them Redis goes through all its keys."""
        if time.monotonic() - self._listed_at >= _READING_INTERVAL:
            self._topics = await self.admin.topics()
            self._listed_at = time.monotonic()
        return self._topics

    async def series(self) -> list[deque[GroupStats]]:
        """Each group's recent readings, oldest first."""
        if (gap := time.monotonic() - self._read_at) >= _READING_INTERVAL:
            if gap >= _LONGEST_GAP:
                self._meter, self._series = Meter(self.admin.bus), {}
            rows, earlier, self._series = (
                await self._meter.read(await self.topics()),
                self._series,
                {},
            )
            for row in rows:
                series = earlier.get((row.topic, row.group), deque(maxlen=_READINGS_KEPT))
                series.append(row)
                self._series[row.topic, row.group] = series
            self._read_at = time.monotonic()
        return list(self._series.values())

    async def count_poison(self) -> bool:
        """Update `tallies`, and return whether they are complete as of the last few seconds."""
        reader_of(self.admin.bus)
        return await self._refresh(self._update_tallies)

    async def count_jobs(self) -> None:
        """Update `queues`. Raises `NotReadyError` while one of them would be slow to answer."""
        if not await self._refresh(self._update_queues):
            raise NotReadyError("The jobs are being counted.")

    async def search(
        self, name: Hashable, search: Search, since: float, until: float
    ) -> tuple[Search, bool]:
        """Run a search, or go on with the unfinished one of that name. Also, if it has ended."""
        if name not in self._searches or self._searches[name][1].is_stale:
            if len(self._searches) >= _SEARCHES_KEPT:
                self._searches.pop(next(iter(self._searches)))[1].task.cancel()
            self._searches[name] = search, _Work(search.run(since, until))
        search, work = self._searches[name]
        if has_ended := await self._wait_for(work) and not work.task.cancelled():
            self._searches.pop(name, None)
            work.task.result()
        return search, has_ended

    async def _refresh(self, update: Callable[[], Coroutine[Any, Any, None]]) -> bool:
        """Start it, unless it runs, and return whether it has ended in the last few seconds."""

        async def run() -> None:
            await update()
            self._updated_at[update] = time.monotonic()

        last = work = self._updates.get(update)
        if work is None or work.task.done():
            self._updates[update] = work = _Work(run())
        if await self._wait_for(work):
            work.task.result()
        elif last is not None and last.task.done() and not last.is_stale:
            last.task.result()
        return time.monotonic() - self._updated_at.get(update, -math.inf) < _FRESH_FOR

    async def _wait_for(self, work: _Work) -> bool:
        """Let it run briefly, and return whether it has ended."""
        with self.serving(-1):
            return bool((await asyncio.wait([work.task], timeout=_PATIENCE))[0])

    async def _update_tallies(self) -> None:
        bus, topics = self.admin.bus, await self.topics()
        self._is_poison = {topic: self._is_poison.get(topic) for topic in topics}
        self.tallies = {topic: each for topic, each in self.tallies.items() if topic in topics}
        for topic in topics:
            if self._is_poison[topic] is None and not topic.endswith(RESOLVED):
                self._is_poison[topic] = await holds_poison(bus, topic)
            if self._is_poison[topic] and topic not in self.tallies:
                self.tallies[topic] = Tally(bus, topic, self.stand_aside)
        for tally in self.tallies.values():
            await tally.update()

    async def _update_queues(self) -> None:
        """A queue's first answer waits until it has filed the jobs that no worker has seen."""
        names = await self.admin.queues()
        for name in names:
            async with self.admin.queue(name) as queue:
                await queue.counts()
        self.queues = names
