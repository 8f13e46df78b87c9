"""Waking those who wait for a job to change."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import anyio.lowlevel

from headrace.jobs._store import JobStore
from headrace.lowlevel import Notifier

_POSITION_REFRESH = 1.0


class Watch:
    """Whether one job, or any in its queue, has changed since it was read."""

    def __init__(self, listener: "_Listener") -> None:
        self.changed = Notifier()
        self._listener = listener
        self.reset()

    def reset(self) -> None:
        """Call it before each read, so that no change falls between the read and the wait."""
        self.stale, self._changes_seen = False, self._listener.changes

    async def wait(self, check_in: float | None, *, positions: bool) -> None:
        """Wait until the job may have changed; with `positions`, also its place in the queue."""
        listener = self._listener
        with anyio.move_on_after(check_in):
            # Every start moves the whole queue, so its places are refreshed only now and then.
            with anyio.move_on_after(_POSITION_REFRESH if positions else None):
                await self.changed.until(lambda: self.stale)
                return
            await listener.any_change.until(lambda: listener.changes != self._changes_seen)


class _Listener:
    def __init__(self) -> None:
        self.changes = 0
        self.any_change = Notifier()
        self.watches: dict[str, set[Watch]] = {}
        self.listening = AsyncExitStack()

    def on_change(self, job_id: str | None) -> None:
        self.changes += 1
        self.any_change.notify()
        for each in list(self.watches) if job_id is None else [job_id]:
            for watch in list(self.watches.get(each, ())):
                watch.stale = True
                watch.changed.notify()


class Watchers:
    """Shares one listener among all the watches on a queue that an event loop has."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._listeners: dict[object, _Listener] = {}

    @asynccontextmanager
    async def watching(self, job_id: str) -> AsyncIterator[Watch]:
        """A watch on one job."""
        loop = anyio.lowlevel.current_token().native_token
        listener = self._listeners.setdefault(loop, _Listener())
        first, watches = not listener.watches, listener.watches
        watches.setdefault(job_id, set()).add(watch := Watch(listener))
        try:
            if first:
                listening = self._store.listening("changes", listener.on_change)
                await listener.listening.enter_async_context(listening)
            yield watch
        finally:
            watches[job_id].remove(watch)
            if not watches[job_id]:
                del watches[job_id]
            if not watches:
                await self._listeners.pop(loop).listening.aclose()
