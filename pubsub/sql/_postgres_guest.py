"""Running our statements in a user's transaction on Postgres.

A connection to the backend's own address needs nothing else. For any other address, a connection
of ours says which server and database we are on. Ours also makes the tables, so that nobody waits
for the user's commit to use them.

Behind a pooler, ours may have to wait for the very session that the user holds. So there it gets
a second, after which the user's transaction is trusted for now, and makes the tables itself.
"""

from collections.abc import Sequence
from concurrent.futures import wait

import anyio.to_thread

from headrace import ArgumentError
from headrace.backend import decode_text
from headrace.pubsub.sql import _tables
from headrace.pubsub.sql._announcer import Announcer
from headrace.pubsub.sql._database import Database
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._postgres import Postgres
from headrace.pubsub.sql._transactions import Transaction

# A server's start tells it even from a clone of itself. Text would depend on the client's encoding.
_PLACE = "convert_to(current_database(), 'UTF8'), date_part('epoch', pg_postmaster_start_time())"
_SESSION = f"{_PLACE}, pg_backend_pid(), txid_current()"
_POOLER_PATIENCE = 1.0


class PostgresGuest:
    """A `Guest` that uses a connection of its own only if the user's is not enough."""

    def __init__(self, database: Database, driver: Postgres) -> None:
        self._database = database
        self._driver = driver
        self._announcer = Announcer(database)
        # A snapshot may be older than the tables, and then shows no version.
        self._version = (
            f"(SELECT coalesce(max(version), {_tables.VERSION}) FROM {driver.prefix}version)"
        )
        self._place: Row | None = None
        self._tables_made_in: int | None = None
        self._is_ready = self._announces = False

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
        # The statement itself says where it ran, since a second one would cost a round trip.
        try:
            rows = await transaction.run(f"{statement}, {_SESSION}, {self._version}", *values)
        except Exception:
            self._is_ready = False  # The tables may have been dropped.
            raise
        if rows:
            name, started, process, transaction_id, version = rows[0][-5:]
            await self._check_place(transaction, (name, started), process)
            _tables.version_of([(version,)], self._driver.name)
            if announce and self._announces:
                self._announcer.after_commit(transaction_id, announce)
        return [row[:-5] for row in rows]

    async def _prepare(self, transaction: Transaction) -> None:
        [(name, started, process, transaction_id)] = await transaction.run(f"SELECT {_SESSION}")
        await self._check_place(transaction, (name, started), process)
        is_current = await self._version_in(transaction) == _tables.VERSION
        if not is_current and not await self._ask_own(transaction, process):
            await transaction.run(self._driver.locking(b"tables"))
            await self._driver.upgrade(transaction, await self._version_in(transaction))
            self._tables_made_in = transaction_id
        self._is_ready = transaction_id != self._tables_made_in  # That one may yet roll back.

    async def _version_in(self, transaction: Transaction) -> int:
        """The tables' version, or 0 if they cannot be read."""
        await transaction.run("SAVEPOINT headrace")
        try:
            rows = await transaction.run(f"SELECT {self._version}")
        except Exception:  # Each library has its own classes, and our own connection will say why.
            rows = []
        await transaction.run("ROLLBACK TO SAVEPOINT headrace")
        await transaction.run("RELEASE SAVEPOINT headrace")
        return _tables.version_of(rows, self._driver.name) if rows else 0

    async def _check_place(self, transaction: Transaction, place: Row, process: int) -> None:
        if place == self._place:
            return
        if transaction.address() in self._driver.addresses:
            # Nobody listens behind a pooler.
            self._place, self._announces = place, transaction.process() == process
        elif await self._ask_own(transaction, process) and place != self._place:
            server = " of another server" if self._place and place[0] == self._place[0] else ""
            raise ArgumentError(
                f"the transaction is on the database {decode_text(place[0])!r}{server}, "
                f"not on {self._driver.name}"
            )
        else:
            self._announces = True

    async def _ask_own(self, transaction: Transaction, process: int) -> bool:
        """Have our own connection make the tables and note its place. Returns whether it did."""
        if transaction.process() == process:
            if transaction.blocks:
                self._database.run_blocking(self._note_place)
            else:
                await self._database.write(self._note_place)
            return True
        answer = self._database.start(self._note_place)
        if transaction.blocks:
            wait([answer], _POOLER_PATIENCE)
        else:
            await anyio.to_thread.run_sync(wait, [answer], _POOLER_PATIENCE)
        return answer.done() and answer.result()

    def _note_place(self, sql: Sql) -> bool:
        [self._place] = sql(f"SELECT {_PLACE}")
        return True
