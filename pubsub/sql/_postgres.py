"""The driver for Postgres.

A pooler such as PgBouncer may give each transaction to another session. It shows itself by
reporting a process id that is not the server's. Behind one, nothing is left in a session: settings
are made in each transaction, no statement is prepared, and nobody listens.

After a switchover the old primary may stay up, read-only. Every connection watches for that, and
then connects again, to a server that accepts writes.
"""

import os
import re
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import blake2b
from itertools import cycle, islice
from typing import Any

import anyio

from headrace import ArgumentError, BrokerError
from headrace.backend import decode_text
from headrace.lowlevel import check_name, needs_extra
from headrace.pubsub.sql import _tables
from headrace.pubsub.sql._driver import ConnectError, Connection, RefusedError, Row, Sql, Vendor
from headrace.pubsub.sql._transactions import Transaction, run_here, transaction_of
from headrace.pubsub.sql._urls import postgres_options

with needs_extra("postgres"):
    import psycopg
    from psycopg import errors
    from psycopg.pq import Conninfo, ExecStatus

    from headrace.pubsub.sql._postgres_pipeline import Pipeline, Statement
    from headrace.pubsub.sql._postgres_sql import PostgresSql

_OLDEST = 14_00_00
_READ_ONLY = "current_setting('transaction_read_only') = 'on'"
_LISTENER_CHECK = 2.0
# libpq gives no code for an error at the connect.
_REFUSED = re.compile(r'authentication failed|no password|pg_hba|FATAL: \w+ ".*" does not exist')

# These leave the planner only the index that a statement was written for.
_PLANS = ["enable_seqscan = off", "enable_bitmapscan = off", "enable_sort = off", "jit = off"]
_SESSION = [
    "plan_cache_mode = force_generic_plan",
    "default_transaction_isolation = 'read committed'",
]

_ADVICE: dict[type, str] = {
    errors.InsufficientPrivilege: (
        "grant this role the use of the schema and its tables, or have their owner run "
        "create_tables()"
    ),
    errors.DiskFull: "free some space on the server",
    errors.ReadOnlySqlTransaction: "connect to a primary that accepts writes",
}


class Postgres:
    """A `Driver` for one schema. `patience` is how long a silent client may hold a lock."""

    vendor: Vendor = "postgresql"
    writers = 4
    poll_interval = 0.05
    too_slow = "the server is overloaded or out of reach, or another session holds a lock"

    def __init__(self, url: str, schema: str, timeout: float, patience: float) -> None:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,62}", check_name("schema", schema)):
            raise ArgumentError(f"schema must be up to 63 letters, digits and _, not {schema!r}")
        given = postgres_options(url, {each.keyword.decode() for each in Conninfo.get_defaults()})
        host, port = given.get("host", "localhost"), given.get("port", "5432")
        hosts = host.split(",")
        self.options: dict[str, Any] = {
            "fallback_application_name": "headrace",
            "connect_timeout": max((int(timeout) - 1) // len(hosts), 2),  # for each host
            "target_session_attrs": "read-write",
            "keepalives_idle": 30,
            "keepalives_interval": 5,
            "tcp_user_timeout": _milliseconds(timeout),
            **given,
            "client_encoding": "UTF8",
        }
        database = given.get("dbname") or given.get("user", "")
        self.name = f"Postgres at {host}:{port}/{database}"
        self.address = f"{hosts[0]}:{port.partition(',')[0] or 5432}"
        ports = cycle((given.get("port") or os.environ.get("PGPORT", "")).split(","))
        self.addresses = {
            (each, next(ports) or "5432", database) for each in hosts if "host" in given
        }
        self.identity: object = (self.name, schema)
        self.schema = schema
        self.prefix = f'"{schema}".'
        self.settings = [
            *_PLANS,
            f"statement_timeout = {_milliseconds(timeout)}",
            f"idle_in_transaction_session_timeout = {_milliseconds(patience)}",
            f"tcp_user_timeout = {_milliseconds(patience)}",
        ]

    def connection(self) -> Connection:
        return _Connection(self)

    def check_storage(self) -> None:
        try:
            with psycopg.connect(autocommit=True, **self.options) as session:
                version, live = (
                    self.version(session),
                    _tables.live_members(self.vendor, self.prefix),
                )
                is_in_use = bool(version and session.execute(live).fetchone())
                name = f"{self.name}, in schema {self.schema!r},"
                _tables.check_inspectable(version, is_in_use, name)
        except psycopg.Error as error:
            raise self.explained(error) from None

    def version(self, session: psycopg.Connection[Row]) -> int:
        """That of the schema's tables, or 0. Raises if it has others of their names."""
        query = "SELECT tablename FROM pg_tables WHERE schemaname = %s"
        names = {name for (name,) in session.execute(query, [self.schema])}
        if names.isdisjoint(_tables.names("postgresql")):
            return 0
        if "version" not in names:
            raise _tables.not_ours(self.name)
        return _tables.version_of(session.execute(f"SELECT * FROM {self.prefix}version"), self.name)

    async def upgrade(self, transaction: Transaction, since: int) -> None:
        """Make or migrate the tables, in a transaction that has run `locking(b"tables")`."""
        # IF NOT EXISTS alone would need the right to make a schema, even when there is one.
        if not await transaction.run("SELECT 1 FROM pg_namespace WHERE nspname = ?", self.schema):
            await transaction.run(f'CREATE SCHEMA IF NOT EXISTS "{self.schema}"')
        await _tables.upgrade(transaction.run, self.vendor, self.prefix, since)

    def locking(self, lock: bytes) -> str:
        """The statement that takes a lock until the transaction ends."""
        return f"SELECT 1 FROM pg_advisory_xact_lock({self.number_of(lock)})"

    def number_of(self, lock: bytes) -> int:
        """What Postgres knows a lock by."""
        return int.from_bytes(blake2b(self.prefix.encode() + lock, digest_size=8).digest()) >> 1

    async def announcements(self) -> AsyncIterator[bytes | None]:
        try:
            session = await psycopg.AsyncConnection.connect(autocommit=True, **self.options)
            try:
                if await _ask(session, "SELECT pg_backend_pid()") == str(session.info.backend_pid):
                    listen = f'LISTEN "{self.schema}"; SELECT {_READ_ONLY}'
                    while await _ask(session, listen) == "f":
                        yield None
                        async for notice in session.notifies(timeout=_LISTENER_CHECK):
                            with suppress(ValueError):  # Anybody may notify.
                                yield bytes.fromhex(notice.payload)
                    raise BrokerError(f"{self.name} has become read-only")
            finally:
                await session.close()
        except psycopg.Error as error:
            raise self.explained(error) from None

    def explained(self, error: psycopg.Error) -> BrokerError:
        """The error without its details, which may quote a row."""
        reason = " ".join((error.diag.message_primary or str(error)).split())
        advice = _ADVICE.get(type(error))
        is_refusal = isinstance(error, errors.InsufficientPrivilege) or _REFUSED.search(reason)
        kind = RefusedError if is_refusal else BrokerError
        return kind(f"{self.name}: {reason}" + (f": {advice}" if advice else ""))


class _Connection:
    def __init__(self, driver: Postgres) -> None:
        self._driver = driver
        self._session: psycopg.Connection[Row] | None = None
        self._pipeline: Pipeline
        self._is_pooled = False

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @contextmanager
    def transaction(
        self, writes: bool, lock: bytes | None, check: Callable[[], None]
    ) -> Iterator[Sql]:
        try:
            if self._session is None:
                self._connect()
            begin = partial(self._begin, lock, check)
            # Behind a pooler even a read needs a transaction, for its settings.
            sql = PostgresSql(begin, self._driver.schema, writes=writes or self._is_pooled)
            try:
                yield sql
                sql.commit(check)
            except psycopg.Error:
                raise
            except BaseException:
                try:
                    sql.roll_back()
                except psycopg.Error:
                    self.close()
                raise
        except psycopg.Error as error:
            self.close()
            raise self._driver.explained(error) from None

    def interrupt(self) -> None:
        # A cancel request would need a server that answers.
        with suppress(OSError, psycopg.Error):
            if (session := self._session) is not None:
                with socket.socket(fileno=socket.dup(session.fileno())) as same:
                    same.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()

    def _begin(
        self,
        lock: bytes | None,
        check: Callable[[], None],
        isolation: str | None,
        statements: list[Statement],
    ) -> tuple[Pipeline, list[Row]]:
        """Send a transaction's first statements, and again if the session turns out to be stale."""
        assert self._session is not None
        try:
            try:
                is_current, results = self._begin_here(lock, isolation, statements)
            except psycopg.OperationalError:
                if not self._session.broken:  # Otherwise the server dropped it, perhaps long ago.
                    raise
                is_current = False
            if not is_current:
                self.close()
                check()
                self._connect()
                _, results = self._begin_here(lock, isolation, statements)
            return self._pipeline, [[], *results][-1]
        except BaseException:
            self.close()
            raise

    def _begin_here(
        self, lock: bytes | None, isolation: str | None, statements: list[Statement]
    ) -> tuple[bool, Iterator[list[Row]]]:
        """Whether the server and the tables are as they were at the connect, and the results."""
        driver, opening = self._driver, list[Statement]()
        if isolation is not None:
            opening.append((f"BEGIN ISOLATION LEVEL {isolation}", ()))
        if self._is_pooled:
            opening += [(f"SET LOCAL {setting}", ()) for setting in driver.settings]
        if lock is not None:
            opening.append(("SELECT 1 FROM pg_advisory_xact_lock($1)", [driver.number_of(lock)]))
        opening.append((f"SELECT version, {_READ_ONLY} FROM {driver.prefix}version", ()))
        results = self._pipeline.run(opening + statements)
        *_, rows = islice(results, len(opening))
        is_current = _tables.version_of(rows, driver.name) == _tables.VERSION
        has_moved = rows[0][1] and driver.options["target_session_attrs"] == "read-write"
        return is_current and not has_moved, results

    def _connect(self) -> None:
        try:
            self._session = session = psycopg.connect(autocommit=True, **self._driver.options)
        except psycopg.OperationalError as error:
            raise ConnectError(self._driver.explained(error)) from None
        try:
            self._set_up(session)
        except BaseException:
            self.close()
            raise
        self._pipeline = Pipeline(session, prepares=not self._is_pooled)

    def _set_up(self, session: psycopg.Connection[Row]) -> None:
        driver, session.prepare_threshold = self._driver, None
        if session.info.server_version < _OLDEST:
            raise BrokerError(f"{driver.name} is too old: use version 14 or later", permanent=True)
        pids = session.execute("SELECT pg_backend_pid()").fetchone()
        self._is_pooled = pids != (session.info.backend_pid,)
        if not self._is_pooled:
            session.execute("; ".join(f"SET {each}" for each in [*driver.settings, *_SESSION]))
        if driver.version(session) < _tables.VERSION:
            local = [f"SET LOCAL {setting}" for setting in driver.settings]
            begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
            session.execute("; ".join([begin, *local, driver.locking(b"tables")]))
            run_here(driver.upgrade(run_here(transaction_of(session)), driver.version(session)))
            session.execute("COMMIT")


async def _ask(session: psycopg.AsyncConnection[Row], statement: str) -> str | None:
    """Run a statement, and return its one value. If this is cancelled, close the session.

    A cancelled `execute` would ask the server to cancel the statement, over a second connection,
    and wait for that. A close would hang on a silent server, or log a warning if cancelled again.
    """
    wire, value = session.pgconn, None
    wire.send_query(statement.encode())
    while True:
        while wire.is_busy():
            await anyio.wait_readable(wire.socket)
            wire.consume_input()
        if (result := wire.get_result()) is None:
            return value
        if result.status == ExecStatus.FATAL_ERROR:
            raise psycopg.OperationalError(decode_text(result.error_message))
        if result.ntuples:
            value = (result.get_value(0, 0) or b"").decode()


def _milliseconds(seconds: float) -> int:
    return min(max(round(seconds * 1000), 1), 2**31 - 1)
