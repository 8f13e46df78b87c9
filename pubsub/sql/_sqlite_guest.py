"""Running our statements in a user's transaction on SQLite, which may have the file's only lock."""

import os
import re
from collections.abc import Sequence

from headrace import ArgumentError
from headrace.pubsub.sql import _tables
from headrace.pubsub.sql._driver import Driver, Row
from headrace.pubsub.sql._transactions import Transaction

_FILE = "(SELECT file FROM pragma_database_list WHERE name = 'main')"


class SqliteGuest:
    """A `Guest` that uses no connection of its own."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._is_ready = False
        # A statement itself says where it ran. A second one would keep other writers waiting.
        self._where = f"{_FILE}, (SELECT max(version) FROM {driver.prefix}version)"

    async def run(
        self,
        transaction: Transaction,
        statement: str,
        values: Sequence[object],
        announce: bytes | None = None,
    ) -> list[Row]:
        if not self._is_ready:
            await self._prepare(transaction)
        if "RETURNING" not in statement:
            return await transaction.run(statement, *values)
        statement += f", {self._where}"
        rows = await _run_unless("no such table|has no column", transaction, statement, *values)
        if not rows:  # The tables may have been rolled back.
            await self._prepare(transaction)
        if rows is None:
            rows = await transaction.run(statement, *values)
        if rows:
            self._version_at(*rows[0][-2:])
        return [row[:-2] for row in rows]

    async def _prepare(self, transaction: Transaction) -> None:
        """Check the tables, or make them."""
        prefix = self._driver.prefix
        # As a write, since SQLite may refuse one to a transaction that has begun with a read.
        look = f"UPDATE {prefix}version SET version = version RETURNING {self._where}"
        if (rows := await _run_unless("no such table", transaction, look)) is None:
            await transaction.run("SAVEPOINT headrace")  # sqlite3 may have put off its BEGIN.
            first, *rest = _tables.definitions("sqlite", prefix)
            if await _run_unless("already exists", transaction, first) is not None:
                for statement in rest:
                    await transaction.run(statement)
            rows = await transaction.run(look)
        if not rows:
            raise _tables.not_ours(self._driver.name)
        await _tables.upgrade(transaction.run, "sqlite", prefix, self._version_at(*rows[0]))
        self._is_ready = True

    def _version_at(self, file: str, version: int) -> int:
        driver = self._driver
        if str(driver.identity) != file and str(driver.identity) != os.path.realpath(file):
            raise ArgumentError(f"the transaction is on {file!r}, not on {driver.name}")
        return _tables.version_of([(version,)], driver.name)


async def _run_unless(
    complaint: str, transaction: Transaction, statement: str, *values: object
) -> list[Row] | None:
    try:
        return await transaction.run(statement, *values)
    except Exception as error:  # Each library has its own class for it.
        if not re.search(complaint, str(error)):
            raise
        return None
