"""What the page remembers between requests: recent readings, tallies of poison, and searches.

Work that may be long runs in a task that outlives its request. A page waits for it only briefly,
shows what there is, and asks again. Nothing runs while nobody looks.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine, Hashable
from typing import TYPE_CHECKING, Any

from headrace.admin._broker import reader_of
from headrace.admin._meter import GroupStats, Meter
from headrace.admin._search import Search
from headrace.admin._tally import Tally, holds_poison
from headrace.pubsub.poison import RESOLVED

if TYPE_CHECKING:
    from headrace.admin._admin import Admin

_PATIENCE = 0.25
_READING_INTERVAL = 1.0
_LONGEST_GAP = 30.0
_READINGS_KEPT = 40
_SEARCHES_KEPT = 4


class _Work:
    """One run at a time of a function. Its error goes to the next request that waits."""

    def __init__(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._function = function
        self._task: asyncio.Task[None] | None = None

    async def advance(self) -> bool:
        """Start it unless it has been started, wait briefly, and return whether it has ended."""
        task = self._task = self._task or asyncio.create_task(self._function())
        await asyncio.wait([task], timeout=_PATIENCE)
        if task.done() and self._task is task:
            self._task = None
        if task.done() and not task.cancelled():
            task.result()
        return task.done() and not task.cancelled()

    def discard_result(self) -> None:
        """If it ended while nobody waited, its result is stale."""
        if self._task is not None and self._task.done():
            self._task.exception()
            self._task = None

    def cancel(self) -> None:
        """End it."""
        if self._task is not None:
            self._task.cancel()


class Watch:
    """Shared by all who look at one site.

    Attributes:
        tallies: By poison topic.
    """

    def __init__(self, admin: "Admin") -> None:
        self.admin = admin
        self.tallies: dict[str, Tally] = {}
        self._meter = Meter(admin.bus)
        self._series: dict[tuple[str, str | None], deque[GroupStats]] = {}
        self._read_at = -_LONGEST_GAP
        self._is_poison: dict[str, bool | None] = {}
        self._tallying = _Work(self._update_tallies)
        self._searches: dict[Hashable, tuple[Search, _Work]] = {}

    async def series(self) -> list[deque[GroupStats]]:
        """Each group's recent readings, oldest first."""
        if (gap := time.monotonic() - self._read_at) >= _READING_INTERVAL:
            if gap >= _LONGEST_GAP:
                self._meter, self._series = Meter(self.admin.bus), {}
            rows, earlier, self._series = await self._meter.read(()), self._series, {}
            for row in rows:
                series = earlier.get((row.topic, row.group), deque(maxlen=_READINGS_KEPT))
                series.append(row)
                self._series[row.topic, row.group] = series
            self._read_at = time.monotonic()
        return list(self._series.values())

    async def count_poison(self) -> bool:
        """Bring `tallies` up to date. False if that is still going on."""
        reader_of(self.admin.bus)
        self._tallying.discard_result()
        return await self._tallying.advance()

    async def search(
        self, name: Hashable, search: Search, since: float, until: float
    ) -> tuple[Search, bool]:
        """Run a search, or go on with the unfinished one of that name. Also, if it has ended."""
        if name not in self._searches:
            if len(self._searches) >= _SEARCHES_KEPT:
                self._searches.pop(next(iter(self._searches)))[1].cancel()
            self._searches[name] = search, _Work(lambda: search.run(since, until))
        running, work = self._searches[name]
        if has_ended := await work.advance():
            self._searches.pop(name, None)
        return running, has_ended

    async def _update_tallies(self) -> None:
        bus, topics = self.admin.bus, await self.admin.topics()
        self._is_poison = {topic: self._is_poison.get(topic) for topic in topics}
        self.tallies = {topic: each for topic, each in self.tallies.items() if topic in topics}
        for topic in topics:
            if self._is_poison[topic] is None and not topic.endswith(RESOLVED):
                self._is_poison[topic] = await holds_poison(bus, topic)
            if self._is_poison[topic] and topic not in self.tallies:
                self.tallies[topic] = Tally(bus, topic)
        for tally in self.tallies.values():
            await tally.update()
