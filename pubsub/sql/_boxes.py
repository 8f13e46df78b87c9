"""The outbox and the inbox: the two tables that are written in the user's own transaction."""

import json
import os
import re
from collections.abc import Sequence
from hashlib import sha256

from headrace import AlreadyHandled, ArgumentError, ArgumentTypeError, Message
from headrace.lowlevel import marking
from headrace.pubsub.sql import _tables
from headrace.pubsub.sql._database import Database
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._rows import COLUMNS, WIDTH, rows_of, stored_name
from headrace.pubsub.sql._sweeper import Sweeper
from headrace.pubsub.sql._transactions import Transaction, is_async, transaction_of

_ROWS_AT_ONCE = 100
_SWEEP_ROWS = 5000
_FILE = "(SELECT file FROM pragma_database_list WHERE name = 'main')"


class Boxes:
    """Its methods wait for nothing but the user's connection, if they are told to block."""

    def __init__(self, database: Database, inbox_ttl: float) -> None:
        self._database = database
        self._driver = database.driver
        self._inbox_ttl = inbox_ttl
        self._sweeper = Sweeper(database, inbox_ttl)
        self._name_on_server: str | None = None
        self._has_checked_file = False
        # Our statement itself says where it ran. A second one would cost a round trip, and on
        # SQLite would keep every other writer waiting meanwhile.
        place = _FILE if self._driver.vendor == "sqlite" else "current_database()"
        self._where = f"{place}, (SELECT max(version) FROM {self._driver.prefix}version)"

    async def publish(
        self, given: object, topic: str, messages: Sequence[Message], *, block: bool = False
    ) -> None:
        """Put the messages in the outbox."""
        name, rows = stored_name("topic", topic), rows_of(messages)
        transaction, now = await self._join(given, block), _tables.NOW[self._driver.vendor]
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            dues = [f"{now} + ?" if row[WIDTH + 1 :] == (False,) else "?" for row in some]
            marks = ", ".join([f"(?, ?, ?, ?, ?, ?, {due})" for due in dues])
            await self._insert(
                transaction,
                f"INSERT INTO {self._driver.prefix}outbox (topic, {COLUMNS}, due) VALUES {marks}",
                *[value for row in some for value in (name, *(*row, 0.0)[: WIDTH + 1])],
            )

    async def mark(self, given: object, message: Message, *, block: bool = False) -> None:
        """Put a record of the message in the inbox, or raise `AlreadyHandled`."""
        if not isinstance(message, Message):
            raise ArgumentTypeError(
                f"mark_handled takes the Message, not {type(message).__name__}: give the function "
                "a second parameter, annotated as Message"
            )
        transaction = await self._join(given, block)
        # A second transaction with the same record waits here for the first one's outcome.
        is_new = await self._insert(
            transaction,
            f"INSERT INTO {self._driver.prefix}inbox (digest, expires) "
            f"VALUES (?, {_tables.NOW[self._driver.vendor]} + ?) ON CONFLICT DO NOTHING",
            sha256(json.dumps(marking(message)).encode()).digest()[:16],
            self._inbox_ttl,
        )
        self.sweep()
        if not is_new:
            raise AlreadyHandled(message)

    def sweep(self) -> None:
        """Delete the inbox's expired records in the background, if it is time."""
        self._sweeper.sweep("inbox", _forget_expired)

    async def _join(self, given: object, block: bool) -> Transaction:
        self._database.check_usable()
        if block and is_async(given):
            raise ArgumentTypeError("blocking() takes a plain connection: await this one's call")
        transaction, driver = await transaction_of(given), self._driver
        if transaction.vendor != driver.vendor:
            raise ArgumentError(f"the transaction is on {transaction.vendor}, not on {driver.name}")
        if driver.vendor == "sqlite":
            if not self._has_checked_file:
                await self._check_file(transaction)
        elif self._name_on_server is None:  # Our own connection also makes the tables if need be.
            if block:
                self._name_on_server = self._database.write_blocking(_name_on_server)
            else:
                self._name_on_server = await self._database.write(_name_on_server)
        return transaction

    async def _insert(self, transaction: Transaction, statement: str, *values: object) -> bool:
        """Returns whether it added a row, and raises if the tables are not this backend's."""
        statement += f" RETURNING {self._where}"
        if self._driver.vendor != "sqlite":
            rows = await transaction.run(statement, *values)
        else:
            try:
                rows = await transaction.run(statement, *values)
            except Exception as error:  # Each library has its own class for it.
                if not re.search("no such table|has no column", str(error)):
                    raise
                await self._check_file(transaction)  # The tables may have been rolled back.
                rows = await transaction.run(statement, *values)
            if not rows:
                await self._check_file(transaction)
        if rows:
            self._check_place(*rows[0])
        return bool(rows)

    def _check_place(self, place: str, version: int) -> None:
        driver = self._driver
        if driver.vendor == "sqlite":
            if str(driver.identity) != place and str(driver.identity) != os.path.realpath(place):
                raise ArgumentError(f"the transaction is on {place!r}, not on {driver.name}")
        elif place != self._name_on_server:
            raise ArgumentError(
                f"the transaction is on the database {place!r}, not on {driver.name}"
            )
        _tables.version_of([(version,)], driver.name)

    async def _check_file(self, transaction: Transaction) -> None:
        """Check the tables, or make them, in the transaction: it may have the file's only lock."""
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
        self._check_place(*rows[0])
        if (version := rows[0][1]) < _tables.VERSION:
            await _tables.upgrade(transaction.run, "sqlite", prefix, version)
        self._has_checked_file = True


async def _run_unless(complaint: str, transaction: Transaction, statement: str) -> list[Row] | None:
    try:
        return await transaction.run(statement)
    except Exception as error:  # Each library has its own class for it.
        if complaint not in str(error):
            raise
        return None


def _name_on_server(sql: Sql) -> str:
    """A pooler may know the database by another name."""
    return str(sql("SELECT current_database()")[0][0])


def _forget_expired(sql: Sql) -> bool:
    deleted = sql(
        """DELETE FROM {inbox} WHERE expires <= (SELECT max(expires) FROM (
               SELECT expires FROM {inbox} WHERE expires < :now ORDER BY expires LIMIT :most
           ) AS oldest) RETURNING 1""",
        most=_SWEEP_ROWS,
    )
    return len(deleted) >= _SWEEP_ROWS
