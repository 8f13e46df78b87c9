"""Job state in SQLite or Postgres, shared by every process.

Concurrent calls share a transaction, under the queue's lock unless they only read. One that has
events stores them under the next number, and listeners poll for the numbers that they lack. A
user's transaction writes only to the inbox, and so never holds that lock.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import anyio
import msgspec

from headrace import BrokerError
from headrace.backend import decode_text, encode_text
from headrace.jobs._commands import Commands
from headrace.jobs._entries import JobEntry, QueueEntry
from headrace.jobs._life import MOST_AT_ONCE
from headrace.jobs._sql_rows import SqlRows, digest_of
from headrace.jobs._store import TEXT_PER_CALL, Call, Channel, JobStore, Listener
from headrace.lowlevel import Notifier

Run = Callable[..., Awaitable[list[tuple[Any, ...]]]]
"""Runs a statement in the user's transaction."""

_POLL_INTERVAL = 0.1
_EVENTS_KEPT = 1000
_IDS_AT_ONCE = 400
_READS = frozenset({"read", "part", "newest", "count", "totals", "overview"})


class SqlStore(JobStore):
    """Keeps the jobs in the backend's own database."""

    async def queues(self) -> list[str]:
        query = "SELECT name FROM {job_queues} UNION SELECT queue FROM {job_inbox}"
        rows = await self.backend.run_transaction(lambda sql: sql(query))
        return sorted(decode_text(name) for (name,) in rows)

    async def submit_in(
        self, run: Run, submission: str, summary: JobEntry, after: Sequence[str]
    ) -> tuple[str, str | None]:
        """Add to the inbox, unless the intake is paused or a job of `after` is unknown.

        Returns the reason for that pause, and that job's id.
        """
        queue, text = encode_text(self.queue), submission.encode()
        # The write comes first, since SQLite may refuse one to a transaction that has only read.
        [(seq, state)] = await run(
            """INSERT INTO {job_inbox} (queue, id, size, summary, submission) VALUES (?, ?, ?, ?, ?)
               RETURNING seq, (SELECT state FROM {job_queues} WHERE name = ?)""",
            *(queue, summary.id.encode(), len(text), msgspec.json.encode(summary), text, queue),
        )
        paused = msgspec.json.decode(state or b"{}", type=QueueEntry).paused
        if paused and not await self._unknown(run, [summary.id], seq):
            paused = ""
        if (unknown := await self._unknown(run, after, seq)) or paused:
            await run("DELETE FROM {job_inbox} WHERE seq = ? RETURNING seq", seq)
        return paused, unknown

    async def _unknown(self, run: Run, job_ids: Sequence[str], seq: int) -> str | None:
        queue = encode_text(self.queue)
        for start in range(0, len(job_ids), _IDS_AT_ONCE):
            ids = job_ids[start : start + _IDS_AT_ONCE]
            digests, marks = (
                [digest_of(queue, "job", each) for each in ids],
                ", ".join("?" * len(ids)),
            )
            rows = await run(
                f"""SELECT digest FROM {{jobs}} WHERE digest IN ({marks}) UNION ALL
                    SELECT id FROM {{job_inbox}}
                    WHERE queue = ? AND seq <> ? AND id IN ({marks})""",
                *(*digests, queue, seq, *map(encode_text, ids)),
            )
            found = {bytes(name) for (name,) in rows}
            for job_id, digest in zip(ids, digests, strict=True):
                if found.isdisjoint((digest, encode_text(job_id))):
                    return job_id
        return None

    @cached_property
    def _changed_here(self) -> dict[Channel, Notifier]:
        return {"changes": Notifier(), "work": Notifier()}

    def _call(self, call: Call) -> Awaitable[Any]:
        only_reads = call[1] and all(command[0] in _READS for command in call[1])
        return self._merger.call("read" if only_reads else "", call)

    async def _send(self, kind: str, calls: list[Call]) -> list[Any]:
        read = partial(self._read, calls=calls)
        if kind == "read" and (replies := await self.backend.run_transaction(read)):
            return replies  # type: ignore[no-any-return]
        command, lock = partial(self._take_commands, calls=calls), f"jobs {self.queue}"
        replies, channels = await self.backend.run_transaction(command, lock=lock)
        for channel in channels:
            self._changed_here[channel].notify()
        return replies  # type: ignore[no-any-return]

    def _read(self, sql: Any, calls: list[Call]) -> list[Any] | None:
        """The replies, without the lock. None if the inbox or the clock has work to do first."""
        sql.snapshot()
        rows = SqlRows(sql, self.queue, [command for _, commands in calls for command in commands])
        if rows.has_inbox or 0 < rows.queue.next_check <= rows.now:
            return None
        return [Commands(rows, rows.now, self.keep_for).run(each) for _, each in calls]

    def _take_commands(self, sql: Any, calls: list[Call]) -> tuple[list[Any], list[Channel]]:
        rows = SqlRows(sql, self.queue, [command for _, commands in calls for command in commands])
        commands, queue = Commands(rows, rows.now, self.keep_for), encode_text(self.queue)
        left = _admit(sql, queue, commands) if rows.has_inbox else 0
        replies = [left if needs_all and left else commands.run(each) for needs_all, each in calls]
        if events := {channel: list(each) for channel, each in commands.events.items() if each}:
            rows.changes += 1
            write = partial(sql.defer, queue=queue, change=rows.changes)
            write(
                "INSERT INTO {job_events} VALUES (:queue, :change, :events)",
                events=msgspec.json.encode(events),
            )
            if rows.changes % (_EVENTS_KEPT // 10) == 0:
                deletion = "DELETE FROM {job_events} WHERE queue = :queue AND change <= :change"
                write(deletion, change=rows.changes - _EVENTS_KEPT)
        rows.save()
        return replies, list(events)

    async def _listen(self, channel: Channel, listener: Listener) -> None:
        seen = None
        while True:
            try:
                look = partial(self._events, channel=channel, seen=seen)
                seen, events = await self.backend.run_transaction(look)
            except BrokerError as error:
                if error.permanent:
                    return listener(None)  # Each listener must meet that error for itself.
            else:
                for event in events:
                    listener(event)
            with anyio.move_on_after(_POLL_INTERVAL):
                await self._changed_here[channel].wait()

    def _events(self, sql: Any, channel: Channel, seen: int | None) -> tuple[int, set[str | None]]:
        """The number of the last change, and the events after `seen`."""
        rows = sql(
            """SELECT changes, events,
                   (SELECT seq FROM {job_inbox} WHERE queue = :queue ORDER BY seq LIMIT 1)
               FROM (SELECT 1) AS one LEFT JOIN {job_queues} ON name = :queue LEFT JOIN (
                   SELECT events FROM {job_events} WHERE queue = :queue AND change > :seen
                   ORDER BY change LIMIT :most
               ) AS later ON true""",
            queue=encode_text(self.queue),
            seen=seen or 0,
            most=0 if seen is None else _EVENTS_KEPT // 2,
        )
        last, first_in_inbox = rows[0][0] or 0, rows[0][2]
        if first_in_inbox or seen is None or not seen <= last < seen + _EVENTS_KEPT // 2:
            return last, {None}
        found = [msgspec.json.decode(events) for _, events, _ in rows if events]
        return last, {event for events in found for event in events.get(channel, ())}


def _admit(sql: Any, queue: bytes, commands: Commands) -> int:
    """Admit the inbox's first submissions, and return how many are left."""
    query = "SELECT seq, size FROM {job_inbox} WHERE queue = :queue ORDER BY seq LIMIT :most"
    found = sql(query, queue=queue, most=MOST_AT_ONCE)
    before = accumulate((size for _, size in found), initial=0)
    seqs = [seq for (seq, _), size in zip(found, before, strict=False) if size < TEXT_PER_CALL]
    query = "DELETE FROM {job_inbox} WHERE seq = ANY(:seqs) RETURNING seq, submitted_at, submission"
    for _, submitted_at, submission in sorted(sql(query, seqs=seqs)):
        commands.run([("admit", submission.decode(), round(submitted_at * 1000))])
    if len(seqs) == len(found) < MOST_AT_ONCE:
        return 0
    return int(sql("SELECT count(*) FROM {job_inbox} WHERE queue = :queue", queue=queue)[0][0])
