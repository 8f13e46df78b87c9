"""The store's records, as rows. Concurrent calls share a transaction.

On Postgres a write first locks the row of every key that it names, in order of id, and inserts an
expired row where there is none. So writers wait only for those of the same keys, and cannot
deadlock. SQLite has one writer at a time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

from headrace import ArgumentError, BrokerError
from headrace.backend import Change, Merger, Records, Reservation, Verdict, decode_text, encode_text
from headrace.lowlevel import check_name
from headrace.pubsub.sql import _log, _released_records
from headrace.pubsub.sql._database import running_loop
from headrace.pubsub.sql._driver import RefusedError, Row, Sql
from headrace.pubsub.sql._rows import rows_of, stored_name
from headrace.pubsub.sql._sweeper import Sweeper
from headrace.pubsub.sql._topics import Topics

_COLUMNS = "id, space, value, expires"
_NOW_AND_ROWS = f"""
    SELECT {_COLUMNS} FROM {{records}} WHERE id = ANY_BYTES(:ids)
    UNION ALL SELECT {_COLUMNS} FROM {{records}} WHERE space = ANY_BYTES(:spaces)
    UNION ALL SELECT NULL, NULL, NULL, :now"""
_NEVER = 1e15
_LONGEST_NAME = 1000  # bytes, of a space and of a key; Postgres cannot index much more
_SWEEP_ROWS = 5000
_SWEEP_INTERVAL = 5.0


class _Space:
    def __init__(self, name: str) -> None:
        self.name = name
        stored = encode_text(check_name("space", name))
        self.stored = stored if len(stored) <= _LONGEST_NAME else sha256(stored).digest()
        self.head = len(self.stored).to_bytes(2) + self.stored

    def ids_of(self, keys: Iterable[str]) -> dict[str, bytes]:
        ids = {key: self.head + encode_text(key) for key in keys}
        if max(map(len, ids.values()), default=0) > len(self.head) + _LONGEST_NAME:
            raise ArgumentError(f"a record's key may have {_LONGEST_NAME:,} bytes")
        return ids


class _Read(NamedTuple):
    space: _Space
    ids: list[bytes] | None
    prefix: bytes


class _Write(NamedTuple):
    space: _Space
    ids: dict[str, bytes]
    request: Change | Reservation
    messages: list[Row]


class SqlStore:
    """The methods of `Store`, for one database."""

    def __init__(self, topics: Topics) -> None:
        self._topics = topics
        self._database = database = topics.database
        self._sweeper = Sweeper(database, 2 * _SWEEP_INTERVAL)
        self._reads = Merger(self._send_reads, lambda read: len(read.ids or "1") / _log.BATCH_ROWS)
        self._writes = Merger(self._send_writes, _share_of)
        self._adopted: set[str] = set()
        self._has_had_access = False

    async def read(self, name: str, keys: Sequence[str] | None, prefix: str) -> Records:
        """As `Store.read_records`."""
        space = await self._space(name)
        ids = None if keys is None else list(space.ids_of(keys).values())
        return await self._reads.call("", _Read(space, ids, encode_text(prefix)))

    async def write(self, name: str, change: Change) -> bool:
        """As `Store.write_records`."""
        space = await self._space(name)
        if messages := rows_of(change.publish):
            stored_name("topic", name)
        ids = space.ids_of({*change.expect, *change.put, *change.delete})
        # A publish waits for its topic's lock, which must hold up no other space.
        write = _Write(space, ids, change, messages)
        is_made: bool = await self._writes.call(name if messages else "", write)
        if is_made and messages:
            self._topics.published(space.stored)
        return is_made

    async def reserve(self, name: str, reservation: Reservation) -> Verdict:
        """As `Store.reserve`."""
        space = await self._space(name)
        write = _Write(space, space.ids_of(reservation.keys), reservation, [])
        verdict: Verdict = await self._writes.call("", write)
        return verdict

    async def _space(self, name: str) -> _Space:
        running_loop()
        self._database.check_usable()
        space = _Space(name)
        if name.startswith(_released_records.SPACES) and name not in self._adopted:
            with self._checking_access():
                await self._database.write(partial(_adopt, space=space))
            self._adopted.add(name)
        return space

    @contextmanager
    def _checking_access(self) -> Iterator[None]:
        """A wrong password fails a middleware's start. A later refusal may pass, and is retried."""
        try:
            yield
        except RefusedError as error:
            raise BrokerError(str(error), permanent=not self._has_had_access) from None
        self._has_had_access = True

    async def _send_reads(self, _: str, reads: list[_Read]) -> list[Records]:
        with self._checking_access():
            return await self._database.read(partial(_read, reads=reads))

    async def _send_writes(self, _: str, writes: list[_Write]) -> list[Any]:
        with self._checking_access():
            results = await self._database.write(partial(_write, writes=writes))
        skip = " FOR UPDATE SKIP LOCKED" if self._database.driver.vendor == "postgresql" else ""
        self._sweeper.sweep("records", partial(_delete_expired, skip_locked=skip))
        return results


def _share_of(write: _Write) -> float:
    values = write.request.put.values() if isinstance(write.request, Change) else ()
    size = sum(map(len, values)) + sum(row[0] for row in write.messages)
    rows = 1 + len(write.ids) + len(write.messages)
    return float(max(rows / _log.BATCH_ROWS, size / _log.BATCH_BYTES))


def _read(sql: Sql, reads: list[_Read]) -> list[Records]:
    select = f"SELECT {_COLUMNS} FROM {{records}} WHERE"
    ids = [each for read in reads for each in read.ids or ()]
    spaces = [read.space.stored for read in reads if read.ids is None and not read.prefix]
    now, by_id = _now_and_rows(sql, ids, spaces)
    by_space = defaultdict(list)
    for row in by_id.values():
        by_space[row[1]].append(row)
    results = []
    for space, wanted, prefix in reads:
        if wanted is not None:
            rows = [by_id[each] for each in wanted if each in by_id]
        elif prefix:
            first = space.head + prefix
            last = first + b"\xff" * _LONGEST_NAME
            rows = sql(f"{select} id BETWEEN :first AND :last", first=first, last=last)
        else:
            rows = by_space[space.stored]
        start = len(space.head)
        values = {decode_text(row[0][start:]): row[2] for row in rows if row[3] > now}
        results.append(Records(values, now))
    return results


def _write(sql: Sql, writes: list[_Write]) -> list[bool | Verdict]:
    spaces = {each: write.space.stored for write in writes for each in write.ids.values()}
    if sql.vendor == "postgresql":  # It locks a conflicting row even if it updates nothing.
        absent = [(each, space, b"", 0.0) for each, space in sorted(spaces.items())]
        locking = "ON CONFLICT (id) DO UPDATE SET expires = 0 WHERE false"
        sql.insert("records", _COLUMNS, absent, locking)
    now, before = _now_and_rows(sql, list(spaces), [])
    rows, results = before.copy(), list[bool | Verdict]()
    for space, ids, request, messages in writes:
        found = {key: rows[each] for key, each in ids.items() if each in rows}
        values = {key: row[2] for key, row in found.items() if row[3] > now}
        if isinstance(request, Reservation):
            verdict, changed = request.apply(values, now)
            results.append(verdict)
        elif all(values.get(key) == value for key, value in request.expect.items()):
            expires = _NEVER if request.ttl is None else now + request.ttl
            changed = dict.fromkeys(request.delete, (b"", 0.0))
            changed |= {key: (value, expires) for key, value in request.put.items()}
            if messages:
                _log.append(sql, space.stored, messages)
            results.append(True)
        else:
            changed = {}
            results.append(False)
        rows |= {ids[key]: (ids[key], space.stored, *record) for key, record in changed.items()}
    if gone := [each for each, row in rows.items() if row[3] <= now]:
        sql.defer("DELETE FROM {records} WHERE id = ANY_BYTES(:ids)", ids=gone)
    new = [row for each, row in rows.items() if row[3] > now and row is not before.get(each)]
    update = "ON CONFLICT (id) DO UPDATE SET value = excluded.value, expires = excluded.expires"
    sql.insert("records", _COLUMNS, new, update)
    return results


def _now_and_rows(
    sql: Sql, ids: list[bytes], spaces: list[bytes]
) -> tuple[float, dict[bytes, Row]]:
    """The time, and by id the rows that have these ids or are in these spaces."""
    rows = sql(_NOW_AND_ROWS, ids=ids, spaces=spaces)
    [now] = [row[3] for row in rows if row[0] is None]
    return now, {row[0]: row for row in rows if row[0] is not None}


def _delete_expired(sql: Sql, skip_locked: str) -> bool:
    oldest = "SELECT id FROM {records} WHERE expires < :now ORDER BY expires LIMIT :most"
    if ids := [each for (each,) in sql(oldest + skip_locked, most=_SWEEP_ROWS)]:
        sql("DELETE FROM {records} WHERE id = ANY_BYTES(:ids)", ids=ids)
    return len(ids) == _SWEEP_ROWS


def _adopt(sql: Sql, space: _Space) -> None:
    rows = [
        (space.head + key, space.stored, value, expires or _NEVER)
        for key, value, expires in _released_records.take(sql, space.stored)
    ]
    sql.insert("records", _COLUMNS, sorted(rows), "ON CONFLICT DO NOTHING")
