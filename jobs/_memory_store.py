"""Job state in this process."""

import time
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from headrace.jobs._entries import JobEntry, QueueEntry
from headrace.jobs._ledger import Ledger
from headrace.jobs._line import Table
from headrace.jobs._store import Channel, Step
from headrace.lowlevel import fork_safe_lock

_lock = fork_safe_lock()  # Only threads contend for it, since no step awaits.
_EPOCH = time.time() - time.monotonic()


class MemoryStore:
    """A `Store` for the memory backend."""

    def __init__(self, keep_for: int) -> None:
        self._keep_for = keep_for
        self._shelf = MemoryShelf()
        self._listeners: defaultdict[str, list[Callable[[str | None], None]]] = defaultdict(list)

    async def take(self, *steps: Step) -> list[Any]:
        with _lock:
            ledger = Ledger(self._shelf, int((_EPOCH + time.monotonic()) * 1000), self._keep_for)
            replies = ledger.run(steps)
        for channel, events in ledger.events.items():
            for callback in list(self._listeners[channel]):
                for event in events:
                    callback(event)
        return replies

    @asynccontextmanager
    async def listening(
        self, channel: Channel, callback: Callable[[str | None], None]
    ) -> AsyncIterator[None]:
        self._listeners[channel].append(callback)
        try:
            yield
        finally:
            self._listeners[channel].remove(callback)

    async def aclose(self) -> None:
        pass


class MemoryShelf:
    """A `Shelf` of dicts and sorted lists."""

    def __init__(self) -> None:
        self.queue = QueueEntry()
        self._jobs: dict[str, JobEntry] = {}
        self.jobs: Table[JobEntry] = self._jobs
        self.requests: Table[str] = {}
        self.results: Table[str] = {}
        self.numbers: Table[int] = {}
        self._sets: dict[str, list[tuple[str, str]]] = {}

    def add(self, name: str, sort: str, job_id: str) -> None:
        insort(self._sets.setdefault(name, []), (sort, job_id))

    def remove(self, name: str, sort: str) -> None:
        entries = self._sets[name]
        del entries[bisect_left(entries, (sort,))]
        if not entries:
            del self._sets[name]

    def first(self, name: str, count: int, *, reverse: bool = False) -> list[JobEntry]:
        entries = self._sets.get(name, [])
        found = entries[: -count - 1 : -1] if reverse else entries[:count]
        return [self._jobs[job_id] for _, job_id in found]

    def rank(self, name: str, sort: str) -> int:
        return bisect_left(self._sets.get(name, []), (sort,))
