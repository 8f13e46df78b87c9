"""The driver for Postgres.

A pooler such as PgBouncer may give each transaction to another session. It shows itself by
reporting a process id that is not the server's. Behind one, nothing is left in a session: settings
are made in each transaction, no statement is prepared, and nobody listens.
"""

import re
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import blake2b
from typing import Any, cast

import anyio

from headrace import ArgumentError, BrokerError
from headrace.lowlevel import check_name, needs_extra
from headrace.pubsub._connections import splits_login
from headrace.pubsub.sql import _tables
from headrace.pubsub.sql._driver import Connection, Row, Sql, Vendor
from headrace.pubsub.sql._transactions import run_here, transaction_of

with needs_extra("postgres"):
    import psycopg
    from psycopg import errors
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.pq import ExecStatus

_OLDEST = 14_00_00
_TYPES = {float: "float8", int: "bigint", str: "text", bytes: "bytea"}

# These leave the planner only the index that a statement was written for.
_PLANS = ["enable_seqscan = off", "enable_bitmapscan = off", "enable_sort = off", "jit = off"]

# Before version 17, `= ANY` on an index's second column may be planned as a filter.
_AMONG = r"""ctid = ANY(ARRAY(
    SELECT (SELECT ctid FROM \1 WHERE \2 AND position = wanted)
    FROM unnest(CAST(:positions AS bigint[])) AS wanted
))"""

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
        given = _options_of(url)
        self.options: dict[str, Any] = {
            "fallback_application_name": "headrace",
            "connect_timeout": max(int(timeout) - 1, 2),
            "keepalives_idle": 30,
            "keepalives_interval": 5,
            "tcp_user_timeout": _milliseconds(timeout),
            **given,
        }
        host, port = given.get("host", "localhost"), given.get("port", 5432)
        database = given.get("dbname") or given.get("user", "")
        self.name = f"Postgres at {host}:{port}/{database}"
        self.address = f"{str(host).partition(',')[0]}:{str(port).partition(',')[0] or 5432}"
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
                if not self.version(session):
                    raise _tables.missing(f"{self.name}, in schema {self.schema!r},")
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

    async def announcements(self) -> AsyncIterator[bytes | None]:
        try:
            session = await psycopg.AsyncConnection.connect(autocommit=True, **self.options)
            try:
                if await _ask(session, "SELECT pg_backend_pid()") == str(session.info.backend_pid):
                    await _ask(session, f'LISTEN "{self.schema}"')
                    yield None
                    async for notice in session.notifies():
                        with suppress(ValueError):  # Anybody may notify.
                            yield bytes.fromhex(notice.payload)
            finally:
                await session.close()
        except psycopg.Error as error:
            raise self.explained(error) from None

    def explained(self, error: psycopg.Error) -> BrokerError:
        """The error without its details, which may quote a row."""
        reason = " ".join((error.diag.message_primary or str(error)).split())
        advice = _ADVICE.get(type(error))
        return BrokerError(f"{self.name}: {reason}" + (f": {advice}" if advice else ""))


class _Connection:
    def __init__(self, driver: Postgres) -> None:
        self._driver = driver
        self._session: psycopg.Connection[Row] | None = None
        self._is_pooled = False

    @contextmanager
    def transaction(
        self, writes: bool, lock: bytes | None, check: Callable[[], None]
    ) -> Iterator[Sql]:
        try:
            # A later release may have migrated the tables since we connected.
            look = f"; SELECT * FROM {self._driver.prefix}version" if writes else ""
            cursor = self._begin(lock, look)
            try:
                if writes:
                    while cursor.nextset():
                        pass
                    _tables.version_of(cursor.fetchall(), self._driver.name)
                yield (sql := _Sql(cursor, self._driver, prepare=not self._is_pooled))
            except BaseException:
                with suppress(psycopg.Error):
                    cursor.execute("ROLLBACK")
                raise
            cursor.execute("; ".join([*sql.at_commit, "COMMIT"]), prepare=False)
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

    def _begin(self, lock: bytes | None, then: str) -> psycopg.Cursor[Row]:
        if self._session is not None:
            try:
                return self._session.execute(self._opening(lock) + then, prepare=False)
            except psycopg.OperationalError:
                if not self._session.broken:
                    raise
                self.close()  # The server had dropped it, perhaps long ago.
        try:
            return self._connect().execute(self._opening(lock) + then, prepare=False)
        except BaseException:
            self.close()
            raise

    def _opening(self, lock: bytes | None) -> str:
        # In a stricter mode, what the lock's last holder wrote would be hidden.
        statements = ["BEGIN ISOLATION LEVEL READ COMMITTED"]
        if self._is_pooled:
            statements += [f"SET LOCAL {setting}" for setting in self._driver.settings]
        if lock is not None:
            digest = blake2b(self._driver.prefix.encode() + lock, digest_size=8).digest()
            statements.append(f"SELECT pg_advisory_xact_lock({int.from_bytes(digest) >> 1})")
        return "; ".join(statements)

    def _connect(self) -> psycopg.Connection[Row]:
        driver = self._driver
        self._session = session = psycopg.connect(autocommit=True, **driver.options)
        if session.info.server_version < _OLDEST:
            raise BrokerError(f"{driver.name} is too old: use version 14 or later", permanent=True)
        pids = session.execute("SELECT pg_backend_pid()").fetchone()
        self._is_pooled = pids != (session.info.backend_pid,)
        if self._is_pooled:
            session.prepare_threshold = None
        else:
            settings = [*driver.settings, "plan_cache_mode = force_generic_plan"]
            session.execute("; ".join(f"SET {setting}" for setting in settings))
        if driver.version(session) < _tables.VERSION:
            session.execute(self._opening(b"tables"))
            self._upgrade(session)
            session.execute("COMMIT")
        return session

    def _upgrade(self, session: psycopg.Connection[Row]) -> None:
        schema = self._driver.schema
        # IF NOT EXISTS would need the right to make a schema, even when there is one.
        if not session.execute("SELECT FROM pg_namespace WHERE nspname = %s", [schema]).rowcount:
            session.execute(f'CREATE SCHEMA "{schema}"')
        run, version = run_here(transaction_of(session)).run, self._driver.version(session)
        run_here(_tables.upgrade(run, "postgresql", self._driver.prefix, version))


class _Sql:
    def __init__(self, cursor: psycopg.Cursor[Row], driver: Postgres, *, prepare: bool) -> None:
        self.at_commit: list[str] = []
        self._cursor = cursor
        self._driver = driver
        self._prepare = prepare

    def __call__(self, statement: str, /, **parameters: object) -> list[Row]:
        values = {name: _parameter(value) for name, value in parameters.items()}
        statement = _translated(statement, self._driver.prefix)
        cursor = self._cursor.execute(statement, values, prepare=self._prepare, binary=True)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def insert(
        self, table: str, columns: str, rows: Sequence[Row], then: str = "", /, **shared: object
    ) -> None:
        if not rows:
            return
        types, arrays = [], []
        for name, values in zip(columns.split(", "), zip(*rows, strict=True), strict=True):
            found = set(map(type, values))
            # A column of nulls has no type to send, and is left to its default.
            if kind := next((kind for kind in _TYPES if kind in found), None):
                types.append((name, _TYPES[kind]))
                is_text = kind is str and name != "lane"
                arrays.append(list(values) if is_text or kind is bytes else _array(values))
        statement = _insertion(self._driver.prefix + table, tuple(types), then, *shared)
        self._cursor.execute(statement, [*shared.values(), *arrays], prepare=self._prepare)

    def announce(self, topic: bytes) -> None:
        self.at_commit.append(f"NOTIFY \"{self._driver.schema}\", '{topic.hex()}'")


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
            raise psycopg.OperationalError(result.error_message.decode(errors="replace"))
        if result.ntuples:
            value = (result.get_value(0, 0) or b"").decode()


@lru_cache(1024)
def _translated(statement: str, prefix: str) -> str:
    statement = re.sub(r":now\b", _tables.NOW["postgresql"], statement)
    statement = re.sub(r"AMONG\((\S+), (.+?)\)", _AMONG, statement)
    statement = re.sub(r"ANY_BYTES\((:\w+)\)", r"ANY(CAST(\1 AS bytea[]))", statement)
    statement = re.sub(r"unnest\((:\w+)\)", r"unnest(CAST(\1 AS text[]))", statement)
    return _tables.with_tables(re.sub(r":(\w+)", r"%(\1)s", statement), prefix)


@lru_cache(256)
def _insertion(table: str, types: tuple[tuple[str, str], ...], then: str, *shared: str) -> str:
    arrays = [f"{'%b' if kind == 'bytea' else '%s'}::{kind}[]" for _, kind in types]
    return (
        f"INSERT INTO {table} ({', '.join([*shared, *dict(types)])}) "
        f"SELECT {'%s, ' * len(shared)}* FROM unnest({', '.join(arrays)}) {then}"
    )


def _parameter(value: object) -> object:
    is_simple = isinstance(value, list) and not (value and isinstance(value[0], bytes))
    return _array(cast(list[object], value)) if is_simple else value


def _array(values: Sequence[object]) -> str:
    """Numbers or hex digits as an array, in a fifth of the time that psycopg takes for a list."""
    return "{" + ",".join(map(str, values)).replace("None", "NULL") + "}"


def _milliseconds(seconds: float) -> int:
    return min(max(round(seconds * 1000), 1), 2**31 - 1)


def _without_asyncpg_options(url: str) -> str:
    """SQLAlchemy's URL for asyncpg has its own name for `sslmode`, and a setting for poolers."""
    address, _, query = url.partition("?")
    options = [re.sub(r"^ssl=(?!true$)", "sslmode=", option) for option in query.split("&")]
    kept = [option for option in options if not option.startswith("prepared_statement_cache_size=")]
    return f"{address}?{'&'.join(kept)}"


def _options_of(url: str) -> dict[str, Any]:
    scheme, found, rest = check_name("url", url).partition("://")
    # Neither the URL nor libpq's complaint is quoted: they may hold the password.
    if found and scheme.partition("+")[0] in ("postgresql", "postgres") and not splits_login(url):
        with suppress(psycopg.Error, UnicodeError):
            rest = _without_asyncpg_options(rest) if scheme.endswith("+asyncpg") else rest
            options = conninfo_to_dict(f"postgresql://{rest}")
            # In a URL that lacks its host, the password is where the port should be.
            is_port = re.fullmatch(r"[\d,]*", str(options.get("port", "")))
            if is_port and "@" not in str(options.get("host")):
                return options
    raise ArgumentError(
        "the Postgres URL is malformed or has an option that libpq does not know: write "
        "postgresql://[user[:password]@]host[:port]/database[?sslmode=...], and percent-encode "
        "any of / ? # @ % in the password"
    )
