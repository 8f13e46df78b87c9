"""Job state in this process. Its steps mirror those of the Redis script, one for one."""

import itertools
from bisect import bisect_left, insort
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from heapq import heappop, heappush
from time import monotonic

from headrace.jobs._errors import IntakePaused
from headrace.jobs._status import FINAL_STATES, State
from headrace.jobs._store import (
    BUCKET_SECONDS,
    BUCKETS,
    NEVER_RAN,
    WORKER_DIED,
    Outcome,
    Record,
    Tally,
)
from headrace.lowlevel import fork_safe_lock

_lock = fork_safe_lock()  # Only threads contend for it, since no step awaits.


@dataclass(slots=True)
class _Job:
    id: str
    number: int
    submitted: float
    deadline: float | None
    forget_at: float | None = None
    state: State = "queued"
    attempts: int = 0
    sent: bool = False
    started: float | None = None
    uuid: str | None = None
    run: str | None = None
    stage: str | None = None
    error: str | None = None
    result: bytes | None = None


class MemoryStore:
    """A `Store` for the memory backend."""

    def __init__(self, keep_for: float) -> None:
        self._keep_for = keep_for
        self._jobs: dict[str, _Job] = {}
        self._numbers = itertools.count()
        self._queued: list[int] = []
        self._running: set[str] = set()
        self._forgettable: deque[tuple[float, _Job]] = deque()
        self._deadlines: list[tuple[float, str]] = []
        self._tallies: dict[int, defaultdict[str, float]] = {}
        self._last_end = 0.0
        self._paused: str | None = None
        self._listeners: defaultdict[str, list[Callable[[str | None], None]]] = defaultdict(list)

    async def create(self, job_id: str, ttl: float | None) -> bool:
        with _lock:
            if (job := self._find(job_id)) is None:
                if self._paused is not None:
                    raise IntakePaused(self._paused)
                self._forget_later(job := self._add(job_id, ttl))
            return not job.sent and job.state == "queued"

    async def confirm(self, job_id: str) -> None:
        with _lock:
            if (job := self._find(job_id)) is not None and not job.sent and job.state == "queued":
                job.sent, job.forget_at = True, None
                self._move(job, "queued")

    async def claim(self, job_id: str, uuid: str, run: str, max_attempts: int) -> Record | None:
        with _lock:
            job = self._find(job_id) or self._add(job_id, None)
            job.uuid = job.uuid or uuid
            if job.uuid != uuid:
                return None
            if job.state in FINAL_STATES:
                self._forget_later(job)
            if job.state in FINAL_STATES or job.run == run:
                return self._record(job)
            if job.attempts >= max_attempts:
                job.error = WORKER_DIED if job.state == "running" else job.error or NEVER_RAN
                self._end(job, "failed")
                return self._record(job)
            if job.started is None:
                self._count(started=1, waited=monotonic() - job.submitted)
            job.attempts += 1
            job.sent, job.run, job.started = True, run, monotonic()
            job.forget_at = job.deadline = job.stage = None
            self._move(job, "running")
            return self._record(job)

    async def progress(self, job_id: str, run: str, stage: str) -> None:
        with _lock:
            job = self._find(job_id)
            if job is not None and job.state == "running" and job.run == run:
                job.stage = stage
                self._notify("changes", job)

    async def finish(self, job_id: str, run: str, outcome: Outcome, detail: bytes) -> Record | None:
        with _lock:
            if (job := self._find(job_id)) is None:
                return None
            if job.state in FINAL_STATES:
                self._forget_later(job)
            elif outcome == "done":
                job.result, job.error = detail, None
                self._end(job, "done", interrupt=job.run != run)
            elif job.run == run and outcome == "failed":
                job.error = detail.decode()
                self._end(job, "failed", interrupt=False)
            elif job.run == run and job.state == "running":
                job.stage = None
                if outcome == "refund":
                    job.attempts -= 1
                else:
                    job.error = detail.decode()
                self._move(job, "queued")
            return self._record(job)

    async def cancel(self, job_id: str) -> bool | None:
        with _lock:
            if (job := self._find(job_id)) is None:
                return None
            if unfinished := job.state not in FINAL_STATES:
                self._end(job, "cancelled")
            return unfinished

    async def read(self, job_id: str) -> tuple[Record, Tally] | None:
        with _lock:
            job = self._find(job_id)
            return None if job is None else (self._record(job), self._tally())

    async def overview(self) -> tuple[int, int, str | None, Tally]:
        with _lock:
            self._catch_up()
            return len(self._queued), len(self._running), self._paused, self._tally()

    async def set_paused(self, reason: str | None) -> None:
        self._paused = reason

    @asynccontextmanager
    async def listening(
        self, channel: str, callback: Callable[[str | None], None]
    ) -> AsyncIterator[None]:
        self._listeners[channel].append(callback)
        try:
            yield
        finally:
            self._listeners[channel].remove(callback)

    async def aclose(self) -> None:
        pass

    def _add(self, job_id: str, ttl: float | None) -> _Job:
        now = monotonic()
        job = self._jobs[job_id] = _Job(job_id, next(self._numbers), now, ttl and now + ttl)
        if job.deadline is not None:
            heappush(self._deadlines, (job.deadline, job_id))
        return job

    def _find(self, job_id: str) -> _Job | None:
        self._catch_up()
        return self._jobs.get(job_id)

    def _catch_up(self) -> None:
        now = monotonic()
        while self._forgettable and self._forgettable[0][0] <= now:
            when, old = self._forgettable.popleft()
            if old.forget_at == when:
                self._jobs.pop(old.id, None)
        while self._deadlines and self._deadlines[0][0] <= now:
            deadline, late_id = heappop(self._deadlines)
            late = self._jobs.get(late_id)
            if late and late.state == "queued" and late.deadline == deadline:
                self._end(late, "expired")

    def _move(self, job: _Job, state: State) -> None:
        index = bisect_left(self._queued, job.number)
        if self._queued[index : index + 1] == [job.number]:
            del self._queued[index]
        self._running.discard(job.id)
        job.state = state
        if state == "queued":
            insort(self._queued, job.number)
        elif state == "running":
            self._running.add(job.id)
        self._notify("changes", job)

    def _end(self, job: _Job, state: State, *, interrupt: bool = True) -> None:
        if interrupt and job.state == "running":
            self._notify("interrupts", job)
        if state in ("done", "failed") and job.started is not None:
            now = monotonic()
            busy = now - max(job.started, self._last_end)
            self._count(ended=1, attempts=job.attempts, ran=now - job.started, busy=busy)
            self._count(failed=state == "failed")
            self._last_end = now
        if state in ("done", "failed"):
            self._forget_later(job)
        self._move(job, state)

    def _forget_later(self, job: _Job) -> None:
        if job.forget_at is None:
            job.forget_at = monotonic() + self._keep_for
            self._forgettable.append((job.forget_at, job))

    def _count(self, **amounts: float) -> None:
        bucket = int(monotonic() // BUCKET_SECONDS)
        if bucket not in self._tallies:
            self._tallies = {b: t for b, t in self._tallies.items() if b > bucket - BUCKETS}
            self._tallies[bucket] = defaultdict(float)
        for name, amount in amounts.items():
            self._tallies[bucket][name] += amount

    def _tally(self) -> Tally:
        total: Counter[str] = Counter()
        for bucket, tally in self._tallies.items():
            if bucket > monotonic() // BUCKET_SECONDS - BUCKETS:
                total.update(tally)
        return total

    def _record(self, job: _Job) -> Record:
        now = monotonic()
        return Record(
            job.state,
            job.attempts,
            job.error,
            job.stage,
            job.result,
            ahead=bisect_left(self._queued, job.number),
            ran_for=now - (job.started or now),
            expires_in=job.deadline and job.deadline - now,
        )

    def _notify(self, channel: str, job: _Job) -> None:
        for callback in list(self._listeners[channel]):
            callback(job.id)
