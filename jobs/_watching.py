"""Waking those who wait for news of a job."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import anyio

from headrace._tasks import Bell
from headrace.jobs._store import Record, Store

_POSITION_REFRESH = 1.0


class Watch:
    """One watcher's place in the news."""

    def __init__(self, watchers: "Watchers") -> None:
        self.changed = anyio.Event()
        self._watchers = watchers
        self._news_seen = watchers.news

    def rearm(self) -> None:
        """Call it before each read, so that no change falls between the read and the wait."""
        self.changed = anyio.Event()
        self._news_seen = self._watchers.news

    async def wait(self, record: Record, *, positions: bool) -> None:
        """Wait until the job may have changed; with `positions`, also its place in the queue."""
        queued, watchers = record.state == "queued", self._watchers
        with anyio.move_on_after(record.expires_in if queued else None):
            if not (queued and positions):
                await self.changed.wait()
                return
            # Every start moves the whole queue, so its places are refreshed only now and then.
            with anyio.move_on_after(_POSITION_REFRESH):
                await self.changed.wait()
                return
            await watchers.any_change.until(lambda: watchers.news != self._news_seen)


class Watchers:
    """Shares one listener among all the watches on a queue."""

    def __init__(self, store: Store) -> None:
        self.news = 0
        self.any_change = Bell()
        self._store = store
        self._watches: defaultdict[str, set[Watch]] = defaultdict(set)
        self._listening = AsyncExitStack()

    @asynccontextmanager
    async def watching(self, job_id: str) -> AsyncIterator[Watch]:
        """A watch on one job."""
        first = not self._watches
        self._watches[job_id].add(watch := Watch(self))
        try:
            if first:
                self._listening = AsyncExitStack()
                await self._listening.enter_async_context(
                    self._store.listening("changes", self._hear)
                )
            yield watch
        finally:
            self._watches[job_id].remove(watch)
            if not self._watches[job_id]:
                del self._watches[job_id]
            if not self._watches:
                await self._listening.aclose()

    def _hear(self, job_id: str | None) -> None:
        self.news += 1
        self.any_change.ring()
        for each in self._watches if job_id is None else [job_id]:
            for watch in self._watches.get(each, ()):
                watch.changed.set()
