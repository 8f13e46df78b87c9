"""The order in which jobs start. No I/O of its own.

A job gets its place when it joins the line, and keeps it, so a position is a rank in a sorted set.
Places sort by priority, then by round, then by arrival. An owner's jobs go in successive rounds,
from the round that is now being served: that is how owners take turns. A job never gets a place
before an earlier job of its key.

Workers take jobs from the set "ready". One that cannot start, for its key or its owner's limit, is
in "blocked", and comes back to its old place when what held it up has gone.

`_line.lua` mirrors this file.
"""

from typing import Protocol, TypeVar

from headrace.jobs._entries import HOLDS_KEY, TOP_PRIORITY, JobEntry, Pool, QueueEntry
from headrace.jobs._store import Channel

T = TypeVar("T")

_LEVEL, _LEVEL_AND_ROUND = 8, 20  # characters of a place


class Table(Protocol[T]):
    """The part of a dict that a shelf must have."""

    def get(self, name: str, /) -> T | None: ...

    def __setitem__(self, name: str, value: T, /) -> None: ...

    def pop(self, name: str, default: None, /) -> object: ...


class Shelf(Protocol):
    """Where one queue is kept."""

    queue: QueueEntry
    jobs: Table[JobEntry]
    requests: Table[str]
    results: Table[str]
    numbers: Table[int]

    def add(self, name: str, sort: str, job_id: str) -> None:
        """Put a job in a sorted set. No other has the same `sort` there."""

    def remove(self, name: str, sort: str) -> None: ...

    def first(self, name: str, count: int, *, reverse: bool = False) -> list[JobEntry]: ...

    def rank(self, name: str, sort: str) -> int:
        """How many jobs sort before this, in one of the `COUNTED_SETS`."""


class Line:
    """Moves jobs between pools, and keeps the sorted sets true. Get and save jobs through it.

    Attributes:
        events: What listeners are to be told.
        readied: How many jobs have become ready.
    """

    def __init__(self, shelf: Shelf) -> None:
        self.events: dict[Channel, dict[str, None]] = {"changes": {}, "work": {}}
        self.readied = 0
        self._shelf = shelf
        self._listed: dict[str, dict[str, str]] = {}

    def get(self, job_id: str) -> JobEntry | None:
        job = self._shelf.jobs.get(job_id)
        return job and self._noted(job)

    def first(self, name: str, count: int, *, reverse: bool = False) -> list[JobEntry]:
        return [self._noted(job) for job in self._shelf.first(name, count, reverse=reverse)]

    def save(self, job: JobEntry) -> None:
        """Store a job that has changed."""
        self._relist(job.id, job.listings())
        self._shelf.jobs[job.id] = job
        if check_at := job.check_at:
            self._shelf.queue.next_check = min(self._shelf.queue.next_check or check_at, check_at)

    def forget(self, job: JobEntry) -> None:
        self._relist(job.id, {})
        for table in (self._shelf.jobs, self._shelf.requests, self._shelf.results):
            table.pop(job.id, None)
        self._shelf.numbers.pop(f"message:{job.id}", None)

    def next_number(self) -> int:
        self._shelf.queue.number += 1
        return self._shelf.queue.number

    def join(self, job: JobEntry) -> None:
        """Give a job its place."""
        level, owner = _turn_names(job)
        current = self._number(f"round:{level}")
        job.round = max(current, self._number(f"round:{owner}") + 1)
        job.late, job.due, job.entered = job.round == current, 0, self.next_number()
        self._shelf.numbers[f"round:{owner}"] = job.round
        self._count_waiting(job, 1)
        place = f"1{TOP_PRIORITY - job.priority:07}{job.round:012}"
        ahead = self.first(f"key:{job.key}", 1, reverse=True) if job.key else []
        if ahead and ahead[0].round:
            place = max(place, ahead[0].place[:_LEVEL_AND_ROUND])
        job.place = f"{place}{job.entered:012}"
        self.move(job, "behind" if ahead else "ready")

    def end_turn(self, job: JobEntry, *, served: bool) -> None:
        """Call it when a job is first taken, or ends before that."""
        if not job.round:
            return
        if served:
            # Once a latecomer is served its round is closed, or latecomers could starve the next.
            name = f"round:{job.priority}"
            self._shelf.numbers[name] = max(self._number(name), job.round + job.late)
            # Should it come back, it goes before those that have had no turn.
            job.place = f"{job.place[:_LEVEL]}{0:012}{job.place[_LEVEL_AND_ROUND:]}"
        job.round = 0
        self._count_waiting(job, -1)

    def move(self, job: JobEntry, pool: Pool) -> None:
        """Put a job in a pool, save it, and free the jobs that it no longer holds up."""
        left, job.pool = job.pool, pool
        self.save(job)
        if pool in ("ready", "delayed", "waiting"):
            self.readied += 1
            self.events["work"]["ready"] = None
        if job.key and left in HOLDS_KEY and pool not in HOLDS_KEY:
            for each in self.first(f"key:{job.key}", 1):
                if each.pool == "behind":
                    self.move(each, "ready")
        # One at a time: if it can start, then taking it brings back the next.
        if job.owner and left in ("ready", "held") and pool not in (left, "parked"):
            for each in self.first(f"parked:{job.owner}", 1):
                self.move(each, "ready")

    def position(self, job: JobEntry) -> int:
        """How many queued jobs are ahead of it."""
        return sum(self._shelf.rank(s, job.place_in_line or "~") for s in ("ready", "blocked"))

    def _count_waiting(self, job: JobEntry, change: int) -> None:
        for name in _turn_names(job):
            if waiting := self._number(f"waiting:{name}") + change:
                self._shelf.numbers[f"waiting:{name}"] = waiting
            else:
                self._shelf.numbers.pop(f"waiting:{name}", None)
                self._shelf.numbers.pop(f"round:{name}", None)

    def _number(self, name: str) -> int:
        return self._shelf.numbers.get(name) or 0

    def _noted(self, job: JobEntry) -> JobEntry:
        if job.id not in self._listed:
            self._listed[job.id] = job.listings()
        return job

    def _relist(self, job_id: str, after: dict[str, str]) -> None:
        before, self._listed[job_id] = self._listed.get(job_id, {}), after
        for name, sort in before.items():
            if after.get(name) != sort:
                self._shelf.remove(name, sort)
        for name, sort in after.items():
            if before.get(name) != sort:
                self._shelf.add(name, sort, job_id)


def _turn_names(job: JobEntry) -> tuple[str, str]:
    return str(job.priority), f"{job.priority}:{job.owner}"
