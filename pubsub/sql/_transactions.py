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


@dataclass(frozen=True, slots=True)
class Transaction:
    """An open transaction. Its statements have `?` for each value, and end in RETURNING."""

    vendor: str
    execute: Callable[[str, Sequence[object]], _Rows | Awaitable[_Rows]]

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


async def transaction_of(given: Any) -> Transaction:
    """The transaction that a session or a connection is in. Raises if it is in none."""
    if _is(given, "sqlalchemy.orm", "scoped_session") or _is(
        given, "sqlalchemy.ext.asyncio", "async_scoped_session"
    ):
        given = given()
    if _is_async_alchemy(given):
        _require(given.in_transaction(), "async with session.begin()")
        vendor = (await given.run_sync(_of_alchemy)).vendor
        return Transaction(vendor, partial(given.run_sync, _run_alchemy))
    if _is(given, "sqlalchemy.orm", "Session") or _is(given, "sqlalchemy", "Connection"):
        return _of_alchemy(given)
    if _is(given, "psycopg", "Connection") or _is(given, "psycopg", "AsyncConnection"):
        _require(given.info.transaction_status.name != "IDLE", "connection.transaction()")
        run = _run_async_psycopg if is_async(given) else _run_psycopg
        return Transaction("postgresql", partial(run, given))
    if _is(given, "asyncpg", "Connection"):
        _require(given.is_in_transaction(), "async with connection.transaction()")
        return Transaction("postgresql", lambda sql, row: given.fetch(_numbered(sql, "$"), *row))
    if isinstance(given, sqlite3.Connection) or _is(given, "aiosqlite", "Connection"):
        _require(given.in_transaction, 'execute("BEGIN IMMEDIATE")')
        run_sqlite = _run_aiosqlite if is_async(given) else _run_sqlite
        return Transaction("sqlite", partial(run_sqlite, given))
    if "django.db" in sys.modules and hasattr(given, "in_atomic_block"):
        _require(given.in_atomic_block, "with transaction.atomic()")
        return Transaction(given.vendor, partial(_run_django, given))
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


def _of_alchemy(given: Any) -> Transaction:
    _require(given.in_transaction(), "session.begin()")
    connection = _connection_of(given)
    # With isolation_level="AUTOCOMMIT", SQLAlchemy only pretends to be in a transaction.
    adapted, native = (
        connection.connection.dbapi_connection,
        connection.connection.driver_connection,
    )
    if connection.dialect.name == "sqlite":
        commits_each = adapted.isolation_level is None and not native.in_transaction
    else:
        commits_each = getattr(adapted, "autocommit", False)
    _require(not commits_each, "an isolation_level other than AUTOCOMMIT")
    return Transaction(connection.dialect.name, partial(_run_alchemy, given))


def _connection_of(given: Any) -> Any:
    return given if _is(given, "sqlalchemy", "Connection") else given.connection()


def _run_alchemy(given: Any, statement: str, values: Sequence[object]) -> Any:
    clause = sys.modules["sqlalchemy"].text(_numbered(statement, ":v"))
    named = {f"v{number}": value for number, value in enumerate(values, 1)}
    result = _connection_of(given).execute(clause, named)
    return result.fetchall() if result.returns_rows else []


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
