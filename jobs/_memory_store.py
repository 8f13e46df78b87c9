"""Job state in this process."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from heapq import heappop, heappush
from time import monotonic
from typing import TypeVar

from headrace.jobs._ledger import JobEntry, Ledger, LedgerStore, QueueEntry
from headrace.lowlevel import fork_safe_lock

T = TypeVar("T")

_lock = fork_safe_lock()  # Only threads contend for it, since no step awaits.


class MemoryStore(LedgerStore):
    """A `Store` for the memory backend."""

    def __init__(self, keep_for: float) -> None:
        self._keep_for = keep_for
        self._shelf = _Shelf()

    @asynccontextmanager
    async def listening(
        self, channel: str, callback: Callable[[str | None], None]
    ) -> AsyncIterator[None]:
        self._shelf.listeners[channel].append(callback)
        try:
            yield
        finally:
            self._shelf.listeners[channel].remove(callback)

    async def aclose(self) -> None:
        pass

    async def _step(self, step: Callable[[Ledger], T]) -> T:
        with _lock:
            return step(Ledger(self._shelf, monotonic(), self._keep_for))


class _Shelf:
    def __init__(self) -> None:
        self.queue = QueueEntry()
        self.listeners: defaultdict[str, list[Callable[[str | None], None]]] = defaultdict(list)
        self._jobs: dict[str, JobEntry] = {}
        self._line: list[int] = []
        self._running: set[str] = set()
        self._checks: list[tuple[float, str]] = []

    def get(self, job_id: str) -> JobEntry | None:
        return self._jobs.get(job_id)

    def put(self, job: JobEntry, *, interrupt: bool = False) -> None:
        self._jobs[job.id] = job
        index = self.ahead_of(job)
        if self._line[index : index + 1] == [job.number]:
            del self._line[index]
        if job.in_line:
            self._line.insert(index, job.number)
        (self._running.add if job.state == "running" else self._running.discard)(job.id)
        if job.check_at is not None:
            heappush(self._checks, (job.check_at, job.id))
        for channel in ["changes", "interrupts"] if interrupt else ["changes"]:
            for callback in list(self.listeners[channel]):
                callback(job.id)

    def remove(self, job: JobEntry) -> None:
        del self._jobs[job.id]

    def due(self, now: float) -> Iterator[JobEntry]:
        while self._checks and self._checks[0][0] <= now:
            if job := self._jobs.get(heappop(self._checks)[1]):
                yield job

    def ahead_of(self, job: JobEntry) -> int:
        return bisect_left(self._line, job.number)

    def counts(self) -> tuple[int, int]:
        return len(self._line), len(self._running)
