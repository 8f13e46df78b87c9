"""The driver for SQLite."""

import os
import re
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

import msgspec

from headrace import ArgumentError, ArgumentTypeError, BrokerError
from headrace.pubsub.sql import _tables
from headrace.pubsub.sql._driver import Connection, Row, Sql, Vendor
from headrace.pubsub.sql._transactions import run_here, transaction_of

_OLDEST = (3, 35)  # the first with RETURNING
_PREFIX = "headrace_"
# SQLite's own wait for a lock sleeps ever longer, and so would keep losing to busy writers.
_BUSY_WAIT = 0.05
_LONGEST_LOG = 2 * 1024 * 1024
_ROWS_AT_ONCE = 100

_ADVICE = {
    sqlite3.SQLITE_FULL: "free some space on its disk",
    sqlite3.SQLITE_IOERR: "check that its disk is sound and has space",
    sqlite3.SQLITE_READONLY: "this user must be able to write to the file and its folder",
    sqlite3.SQLITE_CANTOPEN: "its folder must exist, and this user must be able to write there",
    sqlite3.SQLITE_NOTADB: "check the path",
    sqlite3.SQLITE_CORRUPT: "restore it from a backup",
}


class Sqlite:
    """A `Driver` for one file."""

    vendor: Vendor = "sqlite"
    prefix = _PREFIX
    writers = 1
    poll_interval = 0.02
    too_slow = "the file is probably locked by another transaction, which must be kept short"

    def __init__(self, path: object) -> None:
        self.path = _checked_path(path)
        self.name = f"SQLite file {str(self.path)!r}"
        self.identity: object = self.path

    def connection(self) -> Connection:
        return _Connection(self.path, self.name)

    def check_storage(self) -> None:
        if _inode_of(self.path) is None:
            raise BrokerError(f"there is no {self.name}: check the path")
        _Connection(self.path, self.name).check_storage()

    async def announcements(self) -> AsyncIterator[bytes | None]:
        return
        yield


class _Connection:
    def __init__(self, path: Path, name: str) -> None:
        self.in_use = threading.RLock()
        self._path = path
        self._name = name
        self._open: sqlite3.Connection | None = None
        self._inode: int | None = None
        with _registering:
            _connections.add(self)

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @contextmanager
    def transaction(
        self, writes: bool, lock: bytes | None, check: Callable[[], None]
    ) -> Iterator[Sql]:
        with self.in_use:
            try:
                database = self._begin("BEGIN IMMEDIATE" if writes else "BEGIN", check)
                with database:
                    if writes and self._stored_version(database) < _tables.VERSION:
                        self._upgrade(database)  # A backup has been restored since we connected.
                    yield _Sql(database)
            except sqlite3.Error as error:
                self.close()
                raise self._explained(error) from error
            if writes:
                with suppress(sqlite3.Error, OSError):  # It is tried again after the next write.
                    self._checkpoint(database)

    def check_storage(self) -> None:
        try:
            with self.in_use, closing(sqlite3.connect(self._path)) as database:
                version, live = self._version(database), _tables.live_members("sqlite", _PREFIX)
                is_in_use = bool(version and database.execute(live).fetchone())
                _tables.check_inspectable(version, is_in_use, self._name)
        except sqlite3.Error as error:
            raise self._explained(error) from error

    def interrupt(self) -> None:
        pass  # It waits only for the lock, and calls `check` meanwhile.

    def close(self) -> None:
        with self.in_use:
            if self._open is not None:
                self._open.close()
                self._open = None

    def _explained(self, error: sqlite3.Error) -> BrokerError:
        advice = _ADVICE.get(_code_of(error))
        return BrokerError(f"{self._name}: {error}" + (f": {advice}" if advice else ""))

    def _begin(self, statement: str, check: Callable[[], None]) -> sqlite3.Connection:
        while True:
            try:
                if self._open is None:
                    self._open, self._inode = self._connect(), _inode_of(self._path)
                elif _inode_of(self._path) != self._inode:
                    # SQLite would go on committing to a file that nobody can open again.
                    raise BrokerError(
                        f"{self._name} was deleted, moved or replaced while in use: stop every "
                        "process that has it open, then start them again",
                        permanent=True,
                    )
                self._open.execute(statement)
                return self._open
            except sqlite3.OperationalError as error:
                if _code_of(error) != sqlite3.SQLITE_BUSY:
                    raise
            check()
            time.sleep(0.001)  # Some conflicts are reported with no wait.

    def _connect(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _OLDEST:
            raise BrokerError(
                f"this Python has SQLite {sqlite3.sqlite_version}: use one with 3.35 or later",
                permanent=True,
            )
        # Another thread closes it before a fork.
        database = sqlite3.connect(
            self._path, _BUSY_WAIT, isolation_level=None, check_same_thread=False
        )
        try:
            version = self._version(database)  # First, so that a refused file is unchanged.
            database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {_LONGEST_LOG}"
            )
            database.create_function("unhex", 1, bytes.fromhex, deterministic=True)
            if version < _tables.VERSION:
                database.execute("BEGIN IMMEDIATE")
                self._upgrade(database)
                database.commit()
        except BaseException:
            database.close()
            raise
        return database

    def _upgrade(self, database: sqlite3.Connection) -> None:
        run = run_here(transaction_of(database)).run
        run_here(_tables.upgrade(run, "sqlite", _PREFIX, self._version(database)))

    def _version(self, database: sqlite3.Connection) -> int:
        names = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if f"{_PREFIX}version" in names:
            return self._stored_version(database)
        if any(_PREFIX + name in names for name in _tables.names("sqlite")):
            raise _tables.not_ours(self._name)
        return 0

    def _stored_version(self, database: sqlite3.Connection) -> int:
        return _tables.version_of(database.execute(f"SELECT * FROM {_PREFIX}version"), self._name)

    def _checkpoint(self, database: sqlite3.Connection) -> None:
        """Copy a long write-ahead log into the file, while nobody can write.

        Before SQLite 3.51.3, a checkpoint that races with a write can corrupt the file. One cannot
        be run inside a transaction, so it takes a second connection.
        """
        if Path(f"{self._path}-wal").stat().st_size > _LONGEST_LOG:
            database.execute("BEGIN IMMEDIATE")
            with database, closing(sqlite3.connect(self._path, 0)) as other:
                other.executescript(
                    "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA wal_checkpoint"
                )


def joined(database: sqlite3.Connection) -> Sql:
    """The open transaction of a user's connection."""
    with suppress(sqlite3.OperationalError):  # It has the function, and a query that is running.
        database.create_function("unhex", 1, bytes.fromhex, deterministic=True)
    return _Sql(database)


class _Sql:
    vendor: Vendor = "sqlite"

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __call__(self, statement: str, /, **parameters: object) -> list[Row]:
        values = {n: _array(v) if isinstance(v, list) else v for n, v in parameters.items()}
        values["now"], values["uptime"] = time.time(), time.monotonic()
        return self._database.execute(_translated(statement), values).fetchall()

    def defer(self, statement: str, /, **parameters: object) -> None:
        self(statement, **parameters)

    def snapshot(self) -> None:
        pass  # Every transaction has one.

    def insert(
        self, table: str, columns: str, rows: Sequence[Row], then: str = "", /, **shared: object
    ) -> None:
        # Many rows to a statement, since each step of one waits for the interpreter's lock.
        names, constants = [*columns.split(", "), *shared], tuple(shared.values())
        head = f"INSERT INTO {_PREFIX}{table} ({', '.join(names)}) VALUES "
        marks = f"({', '.join('?' * len(names))})"
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            values = [value for row in some for value in row + constants]
            self._database.execute(f"{head}{', '.join([marks] * len(some))} {then}", values)

    def delete(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        head = f"DELETE FROM {_PREFIX}{table} WHERE ({columns}) IN"
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            marks = ", ".join([f"({', '.join('?' * len(some[0]))})"] * len(some))
            values = [value for row in some for value in row]
            self._database.execute(f"{head} (SELECT * FROM (VALUES {marks}))", values)

    def announce(self, topic: bytes) -> None:
        pass


@lru_cache(256)
def _translated(statement: str) -> str:
    statement = re.sub(r"AMONG\(\S+, (.+?)\)", r"\1 AND position = ANY(:positions)", statement)
    statement = re.sub(r"= ANY\((:\w+)\)", r"IN (SELECT value FROM json_each(\1))", statement)
    unhexed = r"IN (SELECT unhex(value) FROM json_each(\1))"
    statement = re.sub(r"= ANY_BYTES\((:\w+)\)", unhexed, statement)
    statement = re.sub(r"unnest\((:\w+)\) AS given \(value\)", r"json_each(\1) AS given", statement)
    return _tables.with_tables(statement.replace("string_agg(", "group_concat("), _PREFIX)


def _array(values: list[Any]) -> str:
    is_bytes = values and isinstance(values[0], bytes)
    return msgspec.json.encode([v.hex() for v in values] if is_bytes else values).decode()


def _inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _code_of(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path must be a string or a Path, not {type(path).__name__}")
    text = os.fsdecode(path)
    if "://" in text:
        raise ArgumentError("SqlitePubSub takes a path: give a URL to headrace.pubsub.from_url")
    if text in ("", ":memory:") or "\0" in text:
        raise ArgumentError(f"SQLite needs the path of a file, not {text!r}; or use memory://")
    return Path(os.path.realpath(text))


# A child that inherits an open connection believes that it has its parent's file locks, even on
# new connections, and can corrupt the file. So every one is closed before a fork.
_connections: WeakSet[_Connection] = WeakSet()
_registering = threading.RLock()
_held_for_fork: list[_Connection] = []


def _before_fork() -> None:
    _registering.acquire()
    for each in list(_connections):
        each.in_use.acquire()
        _held_for_fork.append(each)
        each.close()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().in_use.release()
    _registering.release()


if hasattr(os, "fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
