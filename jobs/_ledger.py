"""The steps of a job's life, for the stores that take them in Python. No I/O of its own.

They mirror those of the Redis script, one for one.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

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

T = TypeVar("T")


@dataclass(slots=True)
class JobEntry:
    """All that is kept of a job. Its fields are part of the SQL store's format."""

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

    @property
    def in_line(self) -> bool:
        """Whether it counts as queued, which it does not until its message has been sent."""
        return self.state == "queued" and self.sent

    @property
    def check_at(self) -> float | None:
        """When it is next to be expired or forgotten."""
        deadline = self.deadline if self.state == "queued" else None
        return min(filter(None, [deadline, self.forget_at]), default=None)


@dataclass(slots=True)
class QueueEntry:
    """What is kept of a queue as a whole. Its fields are part of the SQL store's format."""

    submitted: int = 0
    last_end: float = 0.0
    paused: str | None = None
    tallies: dict[str, dict[str, float]] = field(default_factory=dict)


class Shelf(Protocol):
    """Where one queue's entries are kept."""

    queue: QueueEntry

    def get(self, job_id: str) -> JobEntry | None: ...

    def put(self, job: JobEntry, *, interrupt: bool = False) -> None:
        """Store the job, and tell the listeners; with `interrupt`, its worker too."""

    def remove(self, job: JobEntry) -> None: ...

    def due(self, now: float) -> Iterable[JobEntry]:
        """Jobs whose `check_at` may have come."""

    def ahead_of(self, job: JobEntry) -> int:
        """How many of the jobs that are in line have a lower number."""

    def counts(self) -> tuple[int, int]:
        """How many are in line, and how many are running."""


class Ledger:
    """`Store`'s steps as plain methods, at the moment `now`. The caller makes them atomic."""

    def __init__(self, shelf: Shelf, now: float, keep_for: float) -> None:
        self._shelf = shelf
        self._queue = shelf.queue
        self._now = now
        self._keep_for = keep_for
        for job in shelf.due(now):
            self._up_to_date(job)

    def create(self, job_id: str, ttl: float | None) -> bool:
        if (job := self._find(job_id)) is None:
            if self._queue.paused is not None:
                raise IntakePaused(self._queue.paused)
            self._forget_later(job := self._new(job_id, ttl))
        return not job.sent and job.state == "queued"

    def confirm(self, job_id: str) -> None:
        if (job := self._find(job_id)) is not None and not job.sent and job.state == "queued":
            job.sent, job.forget_at = True, None
            self._shelf.put(job)

    def claim(self, job_id: str, uuid: str, run: str, max_attempts: int) -> Record | None:
        job = self._find(job_id) or self._new(job_id, None)
        job.uuid = job.uuid or uuid
        if job.uuid != uuid:
            return None
        if job.state in FINAL_STATES:
            self._forget_later(job)
        elif job.run == run:
            pass
        elif job.attempts >= max_attempts:
            job.error = WORKER_DIED if job.state == "running" else job.error or NEVER_RAN
            self._end(job, "failed")
        else:
            if job.started is None:
                self._count(started=1, waited=self._now - job.submitted)
            job.attempts += 1
            job.state, job.sent, job.run, job.started = "running", True, run, self._now
            job.forget_at = job.deadline = job.stage = None
            self._shelf.put(job)
        return Record(job.state, job.attempts, job.error)

    def progress(self, job_id: str, run: str, stage: str) -> None:
        if (job := self._find(job_id)) is not None and job.state == "running" and job.run == run:
            job.stage = stage
            self._shelf.put(job)

    def finish(self, job_id: str, run: str, outcome: Outcome, detail: bytes) -> Record | None:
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
            job.state, job.stage = "queued", None
            if outcome == "refund":
                job.attempts -= 1
            else:
                job.error = detail.decode()
            self._shelf.put(job)
        return Record(job.state, job.attempts, job.error)

    def cancel(self, job_id: str) -> bool | None:
        if (job := self._find(job_id)) is None:
            return None
        if unfinished := job.state not in FINAL_STATES:
            self._end(job, "cancelled")
        return unfinished

    def read(self, job_id: str) -> tuple[Record, Tally] | None:
        if (job := self._find(job_id)) is None:
            return None
        record = Record(
            *(job.state, job.attempts, job.error, job.stage, job.result),
            ahead=self._shelf.ahead_of(job) if job.state == "queued" else 0,
            ran_for=self._now - (job.started or self._now),
            expires_in=job.deadline and job.deadline - self._now,
        )
        return record, self._tally()

    def overview(self) -> tuple[int, int, str | None, Tally]:
        return *self._shelf.counts(), self._queue.paused, self._tally()

    def set_paused(self, reason: str | None) -> None:
        self._queue.paused = reason

    def _new(self, job_id: str, ttl: float | None) -> JobEntry:
        self._queue.submitted += 1
        return JobEntry(job_id, self._queue.submitted, self._now, ttl and self._now + ttl)

    def _find(self, job_id: str) -> JobEntry | None:
        job = self._shelf.get(job_id)
        return job and self._up_to_date(job)

    def _up_to_date(self, job: JobEntry) -> JobEntry | None:
        if job.forget_at is not None and job.forget_at <= self._now:
            self._shelf.remove(job)
            return None
        if job.state == "queued" and job.deadline is not None and job.deadline <= self._now:
            self._end(job, "expired")
        return job

    def _end(self, job: JobEntry, state: State, *, interrupt: bool = True) -> None:
        if state in ("done", "failed"):
            job.forget_at = job.forget_at or self._now + self._keep_for
            if job.started is not None:
                busy = self._now - max(job.started, self._queue.last_end)
                self._count(ended=1, attempts=job.attempts, failed=state == "failed")
                self._count(ran=self._now - job.started, busy=busy)
                self._queue.last_end = self._now
        was_running, job.state = job.state == "running", state
        self._shelf.put(job, interrupt=interrupt and was_running)

    def _forget_later(self, job: JobEntry) -> None:
        if job.forget_at is None:
            job.forget_at = self._now + self._keep_for
            self._shelf.put(job)

    def _count(self, **amounts: float) -> None:
        if (bucket := str(int(self._now // BUCKET_SECONDS))) not in self._queue.tallies:
            self._queue.tallies = self._recent() | {bucket: {}}
        tally = self._queue.tallies[bucket]
        for name, amount in amounts.items():
            tally[name] = tally.get(name, 0.0) + amount

    def _tally(self) -> Tally:
        total: Counter[str] = Counter()
        for tally in self._recent().values():
            total.update(tally)
        return total

    def _recent(self) -> dict[str, dict[str, float]]:
        oldest = self._now // BUCKET_SECONDS - BUCKETS
        return {b: tally for b, tally in self._queue.tallies.items() if int(b) > oldest}


class LedgerStore(ABC):
    """The steps of a `Store`, each taken by a `Ledger`."""

    @abstractmethod
    async def _step(self, step: Callable[[Ledger], T]) -> T:
        """Take the step atomically."""

    async def create(self, job_id: str, ttl: float | None) -> bool:
        return await self._step(lambda ledger: ledger.create(job_id, ttl))

    async def confirm(self, job_id: str) -> None:
        await self._step(lambda ledger: ledger.confirm(job_id))

    async def claim(self, job_id: str, uuid: str, run: str, max_attempts: int) -> Record | None:
        return await self._step(lambda ledger: ledger.claim(job_id, uuid, run, max_attempts))

    async def progress(self, job_id: str, run: str, stage: str) -> None:
        await self._step(lambda ledger: ledger.progress(job_id, run, stage))

    async def finish(self, job_id: str, run: str, outcome: Outcome, detail: bytes) -> Record | None:
        return await self._step(lambda ledger: ledger.finish(job_id, run, outcome, detail))

    async def cancel(self, job_id: str) -> bool | None:
        return await self._step(lambda ledger: ledger.cancel(job_id))

    async def read(self, job_id: str) -> tuple[Record, Tally] | None:
        return await self._step(lambda ledger: ledger.read(job_id))

    async def overview(self) -> tuple[int, int, str | None, Tally]:
        return await self._step(Ledger.overview)

    async def set_paused(self, reason: str | None) -> None:
        await self._step(lambda ledger: ledger.set_paused(reason))
