"""Job state in SQLite or Postgres, shared by every process.

Concurrent steps share a transaction, under the queue's lock. Each such transaction has a number,
which it leaves on the jobs that it changes, and listeners poll for the numbers that they lack.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import Context
from functools import partial
from hashlib import sha256
from typing import Any, TypeVar

import anyio

from headrace import BrokerError
from headrace.backend import Merger
from headrace.jobs._errors import IntakePaused
from headrace.jobs._ledger import JobEntry, Ledger, LedgerStore, QueueEntry
from headrace.lowlevel import Notifier
from headrace.pubsub.sql import PostgresPubSub, SqlitePubSub

T = TypeVar("T")
Sql = Callable[..., list[tuple[Any, ...]]]

_STEPS_PER_CALL = 200
_POLL_INTERVAL = 0.1
_RUNNING = 0  # the `place` of a running job; one that is in line has its number there


class SqlStore(LedgerStore):
    """A `Store` in the bus's own database."""

    def __init__(self, bus: SqlitePubSub | PostgresPubSub, queue: str, keep_for: float) -> None:
        self._bus = bus
        self._queue = queue
        self._name = _raw(queue)
        self._keep_for = keep_for
        self._merger = Merger(self._send, share=lambda _: 1 / _STEPS_PER_CALL)
        self._changed_here = Notifier()

    @asynccontextmanager
    async def listening(
        self, channel: str, callback: Callable[[str | None], None]
    ) -> AsyncIterator[None]:
        # No task group, since the block may end in another task than it began in.
        task = asyncio.create_task(self._listen(channel, callback), context=Context())
        try:
            yield
        finally:
            task.cancel()

    async def aclose(self) -> None:
        await self._merger.wait_idle()

    async def _step(self, step: Callable[[Ledger], T]) -> T:
        result: T | IntakePaused = await self._merger.call(self._queue, step)
        if isinstance(result, IntakePaused):
            raise result
        return result

    async def _send(self, queue: str, steps: list[Callable[[Ledger], Any]]) -> list[Any]:
        def take_all(sql: Sql) -> tuple[list[Any], bool]:
            shelf = _Shelf(sql, self._name)
            ledger, results = Ledger(shelf, shelf.now, self._keep_for), []
            for step in steps:
                try:
                    results.append(step(ledger))
                except IntakePaused as refusal:
                    results.append(refusal)
            return results, shelf.save()

        results, changed = await self._bus.run_transaction(take_all, lock=f"jobs {queue}")
        if changed:
            self._changed_here.notify()
        return results

    async def _listen(self, channel: str, callback: Callable[[str | None], None]) -> None:
        seen = None
        while True:
            try:
                look = partial(self._changes, seen=seen, interrupts=channel == "interrupts")
                seen, job_ids = await self._bus.run_transaction(look)
            except BrokerError as error:
                if error.permanent:
                    return callback(None)  # Each listener must meet that error for itself.
            else:
                for job_id in job_ids:
                    callback(job_id)
            with anyio.move_on_after(_POLL_INTERVAL):
                await self._changed_here.wait()

    def _changes(
        self, sql: Sql, seen: int | None, interrupts: bool
    ) -> tuple[int, list[str | None]]:
        """The number of the last change, and the jobs that have changed after `seen`."""
        found = sql("SELECT changes FROM {job_queues} WHERE name = :queue", queue=self._name)
        if (last := found[0][0] if found else 0) == seen:
            return last, []
        if seen is None or last < seen:
            return last, [None]
        rows = sql(
            """SELECT id FROM {jobs}
               WHERE queue = :queue AND change > :seen AND interrupted > :since""",
            queue=self._name,
            seen=seen,
            since=seen if interrupts else -1,
        )
        return last, [job_id.decode("utf-8", "surrogatepass") for (job_id,) in rows]


class _Shelf:
    def __init__(self, sql: Sql, name: bytes) -> None:
        self._sql = partial(sql, queue=name)
        self._name = name
        [(self.now, changes, self._saved)] = self._sql(
            "SELECT :now, changes, state FROM (SELECT 1) AS one "
            "LEFT JOIN {job_queues} ON name = :queue"
        )
        self.queue = QueueEntry(**json.loads(self._saved or "{}"))
        self._change = (changes or 0) + 1
        self._changed = False

    def save(self) -> bool:
        """Store the queue's own entry. Returns whether anything has changed."""
        state = _encoded(self.queue)
        if changed := self._changed or state != (self._saved or _encoded(QueueEntry())):
            self._sql(
                """INSERT INTO {job_queues} (name, changes, state) VALUES (:queue, :change, :state)
                   ON CONFLICT (name) DO UPDATE SET changes = :change, state = :state""",
                change=self._change,
                state=state,
            )
        return changed

    def get(self, job_id: str) -> JobEntry | None:
        return next(iter(self._select("digest = :digest", digest=self._digest(job_id))), None)

    def put(self, job: JobEntry, *, interrupt: bool = False) -> None:
        self._changed = True
        self._sql(
            """INSERT INTO {jobs} AS old
                   (digest, queue, id, change, interrupted, place, check_at, state, result)
               VALUES (:digest, :queue, :id, :change, :interrupted, :place, :at, :state, :result)
               ON CONFLICT (digest) DO UPDATE SET change = excluded.change, place = excluded.place,
                   interrupted = old.interrupted + excluded.interrupted,
                   check_at = excluded.check_at, state = excluded.state,
                   result = excluded.result""",
            digest=self._digest(job.id),
            id=_raw(job.id),
            change=self._change,
            interrupted=self._change if interrupt else 0,  # It happens once at most.
            place=job.number if job.in_line else _RUNNING if job.state == "running" else None,
            at=job.check_at,
            state=_encoded(job),
            result=job.result,
        )

    def remove(self, job: JobEntry) -> None:
        self._sql("DELETE FROM {jobs} WHERE digest = :digest", digest=self._digest(job.id))

    def due(self, now: float) -> list[JobEntry]:
        condition = "queue = :queue AND check_at <= :until ORDER BY check_at LIMIT :most"
        return self._select(condition, until=now, most=_STEPS_PER_CALL)

    def ahead_of(self, job: JobEntry) -> int:
        return self._count(1, job.number - 1)

    def counts(self) -> tuple[int, int]:
        return self._count(1, self.queue.submitted), self._count(_RUNNING, _RUNNING)

    def _count(self, first: int, last: int) -> int:
        # The order makes Postgres choose the right index, whatever its statistics say.
        query = """SELECT count(*) FROM (
            SELECT 1 FROM {jobs} WHERE queue = :queue AND place BETWEEN :a AND :b ORDER BY place
        ) AS places"""
        return int(self._sql(query, a=first, b=last)[0][0])

    def _select(self, condition: str, **values: object) -> list[JobEntry]:
        rows = self._sql(f"SELECT state, result FROM {{jobs}} WHERE {condition}", **values)
        return [JobEntry(**json.loads(state), result=result) for state, result in rows]

    def _digest(self, job_id: str) -> bytes:
        return sha256(sha256(self._name).digest() + _raw(job_id)).digest()[:16]


def _encoded(entry: JobEntry | QueueEntry) -> bytes:
    """Its fields as JSON, but for the result, which has a column."""
    return json.dumps({n: getattr(entry, n) for n in entry.__slots__ if n != "result"}).encode()


def _raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
