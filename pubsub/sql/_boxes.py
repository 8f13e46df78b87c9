"""The outbox and the inbox: the two tables that are written in the user's own transaction."""

from collections.abc import Sequence
from typing import Protocol

from headrace import AlreadyHandled, ArgumentError, ArgumentTypeError, Message
from headrace.lowlevel import marking
from headrace.pubsub._delays import check_cancel
from headrace.pubsub.sql import _delayed, _tables
from headrace.pubsub.sql._database import Database
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._released import inbox_digest
from headrace.pubsub.sql._rows import COLUMNS, WIDTH, rows_of, stored_name
from headrace.pubsub.sql._sweeper import Sweeper
from headrace.pubsub.sql._transactions import Transaction, is_async, transaction_of

_ROWS_AT_ONCE = 100
_SWEEP_ROWS = 5000


class Guest(Protocol):
    """Runs our statements in a user's transaction, and raises unless that is on our tables."""

    async def run(
        self,
        transaction: Transaction,
        statement: str,
        values: Sequence[object],
        announce: bytes | None = None,
    ) -> list[Row]:
        """The statement's rows. `announce` is a topic to which it publishes."""


class Boxes:
    """Its methods need no event loop if they are told to block."""

    def __init__(self, database: Database, guest: Guest, inbox_ttl: float) -> None:
        self._database = database
        self._driver = database.driver
        self._guest = guest
        self._now = _tables.NOW[self._driver.vendor]
        self._inbox_ttl = inbox_ttl
        self._sweeper = Sweeper(database, inbox_ttl)

    async def publish(
        self, given: object, topic: str, messages: Sequence[Message], *, block: bool = False
    ) -> None:
        """Put the messages in the outbox."""
        await self._put(given, stored_name("topic", topic), rows_of(messages), block)

    async def cancel(
        self, given: object, topic: str, uuid: str | None, timer: str | None, *, block: bool = False
    ) -> None:
        """Put a cancellation in the outbox."""
        check_cancel(uuid, timer)
        row = _delayed.cancellation(uuid, timer)
        await self._put(given, stored_name("topic", topic), [row], block)

    async def mark(self, given: object, message: Message, *, block: bool = False) -> None:
        """Put a record of the message in the inbox, or raise `AlreadyHandled`."""
        if not isinstance(message, Message):
            raise ArgumentTypeError(
                f"mark_handled takes the Message, not {type(message).__name__}: give the function "
                "a second parameter, annotated as Message"
            )
        # What the session has yet to flush could fail on a repeat, which must raise our error.
        transaction = await self._join(given, block, flush=False)
        # A second transaction with the same record waits here for the first one's outcome.
        is_new = await self._guest.run(
            transaction,
            f"INSERT INTO {self._driver.prefix}inbox (digest, expires) "
            f"VALUES (?, {self._now} + ?) ON CONFLICT DO NOTHING RETURNING 1",
            [inbox_digest(marking(message)), self._inbox_ttl],
        )
        self._sweeper.sweep("inbox", _forget_expired)
        if not is_new:
            raise AlreadyHandled(message)

    async def run(
        self, given: object, statement: str, values: Sequence[object], *, block: bool = False
    ) -> list[Row]:
        """Run any statement on our tables."""
        statement = _tables.with_tables(statement, self._driver.prefix)
        return await self._guest.run(await self._join(given, block), statement, values)

    async def _put(self, given: object, topic: bytes, rows: list[Row], block: bool) -> None:
        transaction = await self._join(given, block)
        head = f"INSERT INTO {self._driver.prefix}outbox (topic, {COLUMNS}, due, timer) VALUES"
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            marks, values = [], []
            for row in rows[start : start + _ROWS_AT_ONCE]:
                wait, is_time, timer = row[WIDTH:] or (0.0, True, None)
                marks.append(f"(?, ?, ?, ?, ?, ?, {'?' if is_time else f'{self._now} + ?'}, ?)")
                values += [topic, *row[:WIDTH], wait, timer]
            statement = f"{head} {', '.join(marks)} RETURNING 1"
            await self._guest.run(transaction, statement, values, topic)

    async def _join(self, given: object, block: bool, *, flush: bool = True) -> Transaction:
        self._database.check_usable()
        if block and is_async(given):
            raise ArgumentTypeError("blocking() takes a plain connection: await this one's call")
        transaction, driver = await transaction_of(given, flush=flush), self._driver
        if transaction.vendor != driver.vendor:
            raise ArgumentError(f"the transaction is on {transaction.vendor}, not on {driver.name}")
        transaction.blocks = block
        return transaction


def _forget_expired(sql: Sql) -> bool:
    deleted = sql(
        """DELETE FROM {inbox} WHERE expires <= (SELECT max(expires) FROM (
               SELECT expires FROM {inbox} WHERE expires < :now ORDER BY expires LIMIT :most
           ) AS oldest) RETURNING 1""",
        most=_SWEEP_ROWS,
    )
    return len(deleted) >= _SWEEP_ROWS
