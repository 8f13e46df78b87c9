"""The order in which jobs start. No I/O of its own.

A job gets its place when it joins the queue, and keeps it, so a position is a rank in a sorted set.
Places sort by priority, then by round, then by arrival. An owner's jobs go in successive rounds,
from the round that is now being served: that is how owners take turns. A job never gets a place
before an earlier job of its key.

Workers take jobs from the set "ready". One that cannot start, for its key or its owner's limit, is
in "blocked", and comes back to its old place when what held it up has gone.

`_order.lua` mirrors this file.
"""

from collections.abc import Iterable
from typing import Any, Protocol

from headrace.jobs._entries import HOLDS_KEY, TOP_PRIORITY, JobEntry, Pool, QueueEntry
from headrace.jobs._store import Channel

_LEVEL, _LEVEL_AND_ROUND = 8, 20  # characters of a place
_WAKES_WORKERS = frozenset({"ready", "delayed", "waiting", "postponed"})


class Rows(Protocol):
    """Where one queue is kept. A value's `kind` is "job", "number", or the name of a job's part."""

    queue: QueueEntry

    def get(self, kind: str, name: str) -> Any:
        """The value, or None."""

    def put(self, kind: str, name: str, value: object) -> None:
        """Store a value, or with None delete it."""

    def load(self, keys: Iterable[tuple[str, str]]) -> None:
        """Read together what is about to be asked for."""

    def add(self, name: str, sort: str, job_id: str) -> None:
        """Put a job in a sorted set. No other has the same `sort` there."""

    def remove(self, name: str, sort: str) -> None: ...

    def first(self, name: str, count: int, before: str, reverse: bool) -> list[str]:
        """The ids of a set's first or last jobs, of those that sort before `before`."""

    def rank(self, name: str, sort: str) -> int:
        """How many jobs of a set sort before this. All sort before "~"."""


class JobOrder:
    """Moves jobs between pools, and keeps the sorted sets true. Get and save jobs through it.

    Attributes:
        events: What listeners are to be told.
        readied: How many jobs have become ready.
    """

    def __init__(self, rows: Rows) -> None:
        self.events: dict[Channel, dict[str, None]] = {"changes": {}, "work": {}}
        self.readied = 0
        self._rows = rows
        self._listed: dict[str, dict[str, str]] = {}

    def get(self, job_id: str) -> JobEntry | None:
        job: JobEntry | None = self._rows.get("job", job_id)
        if job is not None and job_id not in self._listed:
            self._listed[job_id] = job.listings()
        return job

    def first(
        self, name: str, count: int, before: str = "~", *, reverse: bool = False
    ) -> list[JobEntry]:
        ids = self._rows.first(name, count, before, reverse)
        self._rows.load(("job", job_id) for job_id in ids)
        return [job for job in map(self.get, ids) if job is not None]

    def save(self, job: JobEntry) -> None:
        """Store a job that has changed."""
        self._relist(job.id, job.listings())
        self._rows.put("job", job.id, job)
        if check_at := job.check_at:
            self._rows.queue.next_check = min(self._rows.queue.next_check or check_at, check_at)

    def forget(self, job: JobEntry) -> None:
        self._relist(job.id, {})
        for kind in ("job", *job.parts()):
            self._rows.put(kind, job.id, None)

    def next_number(self) -> int:
        self._rows.queue.number += 1
        return self._rows.queue.number

    def join(self, job: JobEntry) -> None:
        """Give a job its place."""
        level, owner = _turn_names(job.priority, job.owner)
        current = self._number(f"round:{level}")
        job.round = max(current, self._number(f"round:{owner}") + 1)
        job.late, job.due, job.entered = job.round == current, 0, self.next_number()
        self._rows.put("number", f"round:{owner}", job.round)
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
            self._rows.put("number", name, max(self._number(name), job.round + job.late))
            # Should it come back, it goes before those that have had no turn.
            job.place = f"{job.place[:_LEVEL]}{0:012}{job.place[_LEVEL_AND_ROUND:]}"
        job.round = 0
        self._count_waiting(job, -1)

    def move(self, job: JobEntry, pool: Pool) -> None:
        """Put a job in a pool, save it, and free the jobs that it no longer holds up."""
        left, job.pool = job.pool, pool
        self.save(job)
        if pool in _WAKES_WORKERS:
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
        return sum(self._rows.rank(s, job.place_in_queue or "~") for s in ("ready", "blocked"))

    def _count_waiting(self, job: JobEntry, change: int) -> None:
        for name in _turn_names(job.priority, job.owner):
            waiting = self._number(f"waiting:{name}") + change
            self._rows.put("number", f"waiting:{name}", waiting or None)
            if not waiting:
                self._rows.put("number", f"round:{name}", None)

    def _number(self, name: str) -> int:
        return self._rows.get("number", name) or 0

    def _relist(self, job_id: str, after: dict[str, str]) -> None:
        before, self._listed[job_id] = self._listed.get(job_id, {}), after
        for name, sort in before.items():
            if after.get(name) != sort:
                self._rows.remove(name, sort)
        for name, sort in after.items():
            if before.get(name) != sort:
                self._rows.add(name, sort, job_id)


def turn_numbers(priority: int, owner: str) -> list[tuple[str, str]]:
    """The numbers that are read when such a job joins the queue or leaves it."""
    names = _turn_names(priority, owner)
    return [("number", f"{kind}:{name}") for kind in ("round", "waiting") for name in names]


def _turn_names(priority: int, owner: str) -> tuple[str, str]:
    return str(priority), f"{priority}:{owner}"
