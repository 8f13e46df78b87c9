"""Running a statement in the user's own transaction, whichever library that belongs to.

No library is imported here: one whose object we are given has been imported already.
"""

import inspect
import itertools
import re
import sqlite3
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from headrace import ArgumentError, ArgumentTypeError
from headrace.pubsub.sql._driver import Row

T = TypeVar("T")
_Rows = Sequence[Sequence[Any]]


@dataclass(slots=True)
class Transaction:
    """An open transaction. Its statements have `?` for each value.

    Attributes:
        native: The driver's own connection.
        url: That of SQLAlchemy's engine, if there is one.
        blocks: Whether the caller has no event loop.
    """

    vendor: str
    execute: Callable[[str, Sequence[object]], _Rows | Awaitable[_Rows]]
    native: Any
    url: Any = None
    blocks: bool = False

    def address(self) -> tuple[str, str, str] | None:
        """The host, port and database that a connection to Postgres was made to, if it tells."""
        if info := getattr(self.native, "info", None):
            return info.host, str(info.port), info.dbname
        return self.url and (self.url.host, str(self.url.port or 5432), self.url.database)

    def process(self) -> int | None:
        """The process id that it was given at login, which from a pooler is not the server's."""
        if info := getattr(self.native, "info", None):
            return int(info.backend_pid)
        return self.native.get_server_pid() if _is(self.native, "asyncpg", "Connection") else None

    async def run(self, statement: str, *values: object) -> list[Row]:
        """The statement's rows. On a plain connection this never yields to the event loop."""
        rows = self.execute(statement, values)
        return list(map(tuple, await rows if inspect.isawaitable(rows) else rows))


def run_here(call: Coroutine[Any, Any, T]) -> T:
    """Run a call that waits only for plain connections, and so ends at its first step."""
    try:
        call.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a blocking call waited for an event loop")


def is_async(given: object) -> bool:
    """Whether the object needs an event loop."""
    return _is_async_alchemy(given) or any(
        _is(given, *kind)
        for kind in [
            ("psycopg", "AsyncConnection"),
            ("asyncpg", "Connection"),
            ("aiosqlite", "Connection"),
        ]
    )


async def transaction_of(given: Any, *, flush: bool = False) -> Transaction:
    """The transaction that a session or a connection is in. Raises if it is in none.

    With `flush`, a session first writes its changes, so that it holds the locks on their rows.
    """
    if _is(given, "sqlalchemy.orm", "scoped_session") or _is(
        given, "sqlalchemy.ext.asyncio", "async_scoped_session"
    ):
        given = given()
    if _is_async_alchemy(given):
        _require(given.in_transaction(), "async with session.begin()")
        transaction: Transaction = await given.run_sync(_of_alchemy, flush)
        transaction.execute = partial(given.run_sync, _run_alchemy)
        return transaction
    if _is(given, "sqlalchemy.orm", "Session") or _is(given, "sqlalchemy", "Connection"):
        return _of_alchemy(given, flush)
    if _is(given, "psycopg", "Connection") or _is(given, "psycopg", "AsyncConnection"):
        _require(given.info.transaction_status.name != "IDLE", "connection.transaction()")
        run = _run_async_psycopg if is_async(given) else _run_psycopg
        return Transaction("postgresql", partial(run, given), given)
    if _is(given, "asyncpg", "Connection"):
        _require(given.is_in_transaction(), "async with connection.transaction()")
        return Transaction("postgresql", partial(_run_asyncpg, given), given)
    if isinstance(given, sqlite3.Connection) or _is(given, "aiosqlite", "Connection"):
        _require(given.in_transaction, 'execute("BEGIN IMMEDIATE")')
        run_sqlite = _run_aiosqlite if is_async(given) else _run_sqlite
        return Transaction("sqlite", partial(run_sqlite, given), given)
    if "django.db" in sys.modules and hasattr(given, "in_atomic_block"):
        _require(given.in_atomic_block, "with transaction.atomic()")
        return Transaction(given.vendor, partial(_run_django, given), given.connection)
    kind = type(given)
    raise ArgumentTypeError(
        "transaction must be a SQLAlchemy session or connection, or a connection of psycopg 3, "
        f"asyncpg, sqlite3, aiosqlite or Django, not {kind.__module__}.{kind.__name__}"
    )


def _is(given: object, module: str, name: str) -> bool:
    return isinstance(given, getattr(sys.modules.get(module), name, ()))


def _is_async_alchemy(given: object) -> bool:
    names = "AsyncSession", "AsyncConnection", "async_scoped_session"
    return any(_is(given, "sqlalchemy.ext.asyncio", name) for name in names)


def _require(is_open: bool, cure: str) -> None:
    if not is_open:
        raise ArgumentError(f"the connection is not in a transaction: begin one, with {cure}")


def _numbered(statement: str, sign: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"{sign}{next(numbers)}", statement)


def _percent_style(statement: str, values: Sequence[object]) -> tuple[str, Sequence[object] | None]:
    return (statement.replace("?", "%s"), values) if values else (statement, None)


def _of_alchemy(given: Any, flush: bool) -> Transaction:
    _require(given.in_transaction(), "session.begin()")
    connection = _connection_of(given)
    vendor, pooled = connection.dialect.name, connection.connection
    # In a mode that commits each statement, SQLAlchemy only pretends to be in a transaction.
    adapted, native = pooled.dbapi_connection, pooled.driver_connection
    if vendor == "sqlite":
        # aiosqlite does not pass this setting on from the connection that it wraps.
        setting = getattr(getattr(native, "_conn", native), "autocommit", None)
        _require(setting is not True, "a connection that does not have autocommit=True")
        commits_each = adapted.isolation_level is None and not native.in_transaction
        if connection.in_nested_transaction() and adapted.isolation_level is not None:
            _keep_savepoints(connection)
    else:
        commits_each = getattr(adapted, "autocommit", False)
    _require(not commits_each, "an isolation_level other than AUTOCOMMIT")
    if flush and given is not connection:
        _flush(given)
    return Transaction(vendor, partial(_run_alchemy, given), native, connection.engine.url)


def _connection_of(given: Any) -> Any:
    try:
        return given if _is(given, "sqlalchemy", "Connection") else given.connection()
    except sys.modules["sqlalchemy.exc"].UnboundExecutionError:
        raise ArgumentError(
            "this session has no single engine, so pass a connection: "
            'session.connection(bind_arguments={"mapper": YourModel}), after session.flush()'
        ) from None


def _flush(session: Any) -> None:
    try:
        session.flush()
    except sys.modules["sqlalchemy.exc"].InvalidRequestError as error:
        if "already flushing" not in str(error):  # as in a listener for a flush's events
            raise


def _keep_savepoints(connection: Any) -> None:
    """Leave the connection's savepoints to end with their transaction.

    sqlite3 puts off its BEGIN until the first write. A savepoint that comes before that stands in
    for the transaction, and releasing it would commit, whatever the user does afterwards.
    """
    event = sys.modules["sqlalchemy.event"]
    if not event.contains(connection, "before_cursor_execute", _without_release):
        event.listen(connection, "before_cursor_execute", _without_release, retval=True)


def _without_release(_connection: Any, _cursor: Any, statement: str, values: Any, *_: Any) -> Row:
    return "" if statement.startswith("RELEASE SAVEPOINT") else statement, values


def _run_alchemy(given: Any, statement: str, values: Sequence[object]) -> Any:
    connection = _connection_of(given)
    if values:
        clause = sys.modules["sqlalchemy"].text(_numbered(statement, ":v"))
        result = connection.execute(clause, {f"v{n}": value for n, value in enumerate(values, 1)})
    else:
        result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
    return result.fetchall() if result.returns_rows else []


def _run_asyncpg(connection: Any, statement: str, values: Sequence[object]) -> Any:
    return connection.fetch(_numbered(statement, "$") if values else statement, *values)


def _psycopg_cursor(kind: str, connection: Any) -> Any:
    """One that is free of the connection's own factories for cursors and rows."""
    psycopg = sys.modules["psycopg"]
    return getattr(psycopg, kind)(connection, row_factory=psycopg.rows.tuple_row)


def _run_psycopg(connection: Any, statement: str, values: Sequence[object]) -> Any:
    with _psycopg_cursor("Cursor", connection) as cursor:
        cursor.execute(*_percent_style(statement, values), prepare=False)
        return cursor.fetchall() if cursor.description else []


async def _run_async_psycopg(connection: Any, statement: str, values: Sequence[object]) -> Any:
    async with _psycopg_cursor("AsyncCursor", connection) as cursor:
        await cursor.execute(*_percent_style(statement, values), prepare=False)
        return await cursor.fetchall() if cursor.description else []


def _run_sqlite(connection: Any, statement: str, values: Sequence[object]) -> Any:
    cursor = connection.cursor()
    cursor.row_factory = None
    return cursor.execute(statement, values).fetchall()


async def _run_aiosqlite(connection: Any, statement: str, values: Sequence[object]) -> Any:
    async with connection.execute(statement, values) as cursor:
        cursor.row_factory = None
        return await cursor.fetchall()


def _run_django(connection: Any, statement: str, values: Sequence[object]) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(*_percent_style(statement, values))
        return cursor.fetchall() if cursor.description else []
