"""The SQL backends' public face."""

import os
import re
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self, TypeVar

import anyio.to_thread

from headrace import Message, Subscription
from headrace.backend import (
    Backlog,
    Change,
    Records,
    Reservation,
    SeekResult,
    Start,
    StuckKey,
    Verdict,
    check_subscription,
    encode_text,
    when_blocking,
)
from headrace.lowlevel import check_count, check_duration, check_name
from headrace.pubsub._delays import check_cancel
from headrace.pubsub._seeking import check_key, epoch_of, period_of, target_of
from headrace.pubsub.sql import _copying, _delayed, _inventory, _retention, _seeking, _stuck
from headrace.pubsub.sql._boxes import Boxes, Guest
from headrace.pubsub.sql._database import Database
from headrace.pubsub.sql._driver import Row
from headrace.pubsub.sql._group import lock_of
from headrace.pubsub.sql._member import Member
from headrace.pubsub.sql._reader import PrivateReader, history
from headrace.pubsub.sql._rows import stored_name
from headrace.pubsub.sql._sqlite import Sqlite, joined
from headrace.pubsub.sql._sqlite_guest import SqliteGuest
from headrace.pubsub.sql._store import SqlStore
from headrace.pubsub.sql._topics import Topics
from headrace.pubsub.sql._transactions import run_here
from headrace.pubsub.sql._urls import sqlite_path

T = TypeVar("T")
Duration = float | timedelta

_WEEK = 7 * 86400.0


class _SqlPubSub:
    merges_publishes = True

    def __init__(
        self,
        database: Database,
        guest: Guest,
        lease: Duration,
        retention: Duration | None,
        inbox_ttl: Duration,
    ) -> None:
        self.lease = self._lease = check_duration("lease", lease)
        self._database = database
        kept_for = None if retention is None else check_duration("retention", retention)
        self._topics = Topics(self._database, kept_for)
        self._store = SqlStore(self._topics)
        self._boxes = Boxes(database, guest, check_duration("inbox_ttl", inbox_ttl))

    async def publish(self, topic: str, *messages: Message) -> None:
        """Store the messages, in a transaction that concurrent calls share."""
        await self._topics.publish(topic, messages)

    def _publish_in_here(self, transaction: Any, topic: str, *messages: Message) -> None:
        run_here(self._boxes.publish(transaction, topic, messages, block=True))

    @when_blocking(_publish_in_here)
    async def publish_in(self, transaction: Any, topic: str, *messages: Message) -> None:
        """Publish the messages if and only if `transaction` commits.

        It is a SQLAlchemy session or connection, or a connection of psycopg, asyncpg, sqlite3,
        aiosqlite or Django, and must be in a transaction on this database.
        """
        await self._boxes.publish(transaction, topic, messages)

    def _cancel_delayed_in_here(
        self, transaction: Any, topic: str, uuid: str | None = None, *, timer: str | None = None
    ) -> None:
        run_here(self._boxes.cancel(transaction, topic, uuid, timer, block=True))

    @when_blocking(_cancel_delayed_in_here)
    async def cancel_delayed_in(
        self, transaction: Any, topic: str, uuid: str | None = None, *, timer: str | None = None
    ) -> None:
        """If and only if `transaction` commits, drop the message, unless it has come due first."""
        await self._boxes.cancel(transaction, topic, uuid, timer)

    def _run_in_here(self, transaction: Any, statement: str, *values: object) -> list[Row]:
        return run_here(self._boxes.run(transaction, statement, values, block=True))

    @when_blocking(_run_in_here)
    async def run_in(self, transaction: Any, statement: str, *values: object) -> list[Row]:
        """Run a statement in `transaction`, as `publish_in` does, for code that keeps state here.

        It is a SELECT, or ends in a RETURNING clause. `?` is a value, and `{jobs}` that table.
        """
        return await self._boxes.run(transaction, statement, values)

    def _mark_handled_here(self, transaction: Any, message: Message) -> None:
        run_here(self._boxes.mark(transaction, message, block=True))

    @when_blocking(_mark_handled_here)
    async def mark_handled(self, transaction: Any, message: Message) -> None:
        """Record in `transaction` that this group has handled the message, from any backend.

        If it has before, this raises `AlreadyHandled`. Let that roll the transaction back and leave
        the function, and the message is acked.
        """
        await self._boxes.mark(transaction, message)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Join a group, making it if need be; with None, read privately."""
        check_subscription(topic, group, start)
        if group is None:
            reader = PrivateReader(self._topics, stored_name("topic", topic))
            return reader.opened(target_of(start or "latest"))
        names, start = (topic, group), start or "earliest"
        return Member(self._topics, names, start, self._lease, self._is_same_database).opened()

    async def create_tables(self) -> None:
        """Make the tables unless they are there, as the first use would."""
        await self._usable().write(lambda _: None)

    async def check_connection(self) -> None:
        """Raise `BrokerError` if the database cannot be used."""
        await self._usable().read(lambda _: None)

    async def check_storage(self) -> None:
        """Raise `BrokerError` unless the tables are there. Unlike any other call, it makes none."""
        driver = self._usable().driver
        await anyio.to_thread.run_sync(driver.check_storage, abandon_on_cancel=True)

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's backlog, or None if there is no such group."""
        names = stored_name("topic", topic), stored_name("group", group)
        return await self._usable().read(lambda sql: _inventory.backlog(sql, *names))

    async def delete_group(self, topic: str, group: str) -> None:
        """Forget a group and its place in the topic. A member that is running makes it again."""
        names = stored_name("topic", topic), stored_name("group", group)
        await self._usable().write(
            lambda sql: _inventory.delete_group(sql, *names), lock_of(*names)
        )

    async def cancel_delayed(
        self, topic: str, uuid: str | None = None, *, timer: str | None = None
    ) -> bool:
        """Drop a message that is still delayed. True means that it will never be delivered."""
        check_cancel(uuid, timer)
        self._usable()
        return await self._topics.cancel_delayed(stored_name("topic", topic), uuid, timer)

    async def count_delayed(self, topic: str) -> int:
        """How many messages have yet to join the topic."""
        name = stored_name("topic", topic)
        self._usable()
        return await self._topics.read_delayed(name, partial(_inventory.count_delayed, topic=name))

    async def list_delayed(
        self, topic: str, *, after: str | None = None, limit: int = 100
    ) -> list[Message]:
        """Those messages, soonest first. To go on, pass the last one's `receipt` as `after`."""
        name, place = stored_name("topic", topic), _delayed.place_of(after)
        page = partial(_delayed.page, name=name, after=place, limit=check_count("limit", limit))
        self._usable()
        return await self._topics.read_delayed(name, page)

    async def read_records(
        self, space: str, keys: Sequence[str] | None = None, *, prefix: str = ""
    ) -> Records:
        """The records with these keys, or without `keys`, all whose keys begin with `prefix`."""
        return await self._store.read(space, keys, prefix)

    async def write_records(self, space: str, change: Change) -> bool:
        """Make the change, or return False if a record is not as it expects."""
        return await self._store.write(space, change)

    async def reserve(self, space: str, reservation: Reservation) -> Verdict:
        """Take from rate limits' records, or say how long to wait."""
        return await self._store.reserve(space, reservation)

    async def groups(self, topic: str) -> list[str]:
        """The topic's groups, in order of name."""
        name = stored_name("topic", topic)
        return await self._usable().read(partial(_copying.groups_of, name=name))

    async def copy_group(self, topic: str, source: str, new: str) -> None:
        """Unless the group `new` exists, make it with all that `source` has yet to ack."""
        names = stored_name("topic", topic), stored_name("source", source)
        copy = stored_name("new", new)
        await self._usable().write(
            lambda sql: _copying.copy_group(sql, *names, copy), lock_of(*names)
        )

    async def trim(self, topic: str, older_than: Duration) -> None:
        """Drop the messages that are older than so many seconds, unless a group needs them."""
        name, age = (
            stored_name("topic", topic),
            check_duration("older_than", older_than, allow_zero=True),
        )
        while await self._usable().write(partial(_retention.trim, name=name, retention=age)):
            pass

    async def topics(self) -> dict[str, list[str]]:
        """Every topic, with its groups."""
        return await self._usable().read(_inventory.all_groups)

    async def written(self, topic: str) -> int:
        """How many messages the topic has ever been given."""
        name = stored_name("topic", topic)
        return await self._usable().read(partial(_inventory.written, topic=name))

    def history(
        self, topic: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> AsyncIterator[list[Message]]:
        """What the topic holds now, in batches: from `since` on, and before `until`."""
        self._usable()
        return history(self._topics, stored_name("topic", topic), *period_of(since, until))

    def subscribe_since(
        self, topic: str, since: datetime
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read privately, from the first message of that time or later."""
        reader = PrivateReader(self._topics, stored_name("topic", topic))
        return reader.opened(epoch_of("since", since))

    async def seek(
        self, topic: str, group: str, to: Start | datetime, *, dry_run: bool = False
    ) -> SeekResult:
        """Move a group that has no live members, making it if need be. A dry run only counts."""
        names, time = (stored_name("topic", topic), stored_name("group", group)), target_of(to)
        database = self._usable()
        await self._topics.catch_up(names[0], create=False)
        if dry_run:
            return await database.read(lambda sql: _seeking.preview(sql, *names, time))
        return await database.write(lambda sql: _seeking.seek(sql, *names, time), lock_of(*names))

    async def stuck(
        self, topic: str, group: str, *, key: str | None = None, limit: int = 100
    ) -> list[StuckKey]:
        """The group's messages that were handed back to wait, oldest first; or that of `key`."""
        names = stored_name("topic", topic), stored_name("group", group)
        wanted = check_key(key), check_count("limit", limit)
        return await self._usable().read(lambda sql: _stuck.stuck(sql, *names, *wanted))

    async def retry_now(self, topic: str, group: str, position: str) -> bool:
        """Make a message that `stuck` lists due now. Returns False if it is not stuck."""
        names = stored_name("topic", topic), stored_name("group", group)
        if not re.fullmatch("[0-9]{1,18}", check_name("position", position)):
            return False
        return await self._usable().write(
            lambda sql: _stuck.retry_now(sql, *names, int(position)), lock_of(*names)
        )

    def position_of(self, message: Message) -> str:
        """The message's position in its topic."""
        return str(message.receipt)

    async def run_transaction(self, step: Callable[[Any], T], *, lock: str | None = None) -> T:
        """Call `step(sql)` in a thread and a transaction, for code that keeps state here.

        `sql(statement, **values)` returns rows, and `sql.defer` saves a round trip if none are
        wanted. In a statement, `:name` is a value, `:now` the database's time in epoch seconds, and
        `{jobs}` the table of that name. Steps with the same `lock` take turns, in all processes,
        from their first statement on. One with none may only read, and after `sql.snapshot()` sees
        one moment. Raises `BrokerError`.
        """
        if lock is None:
            return await self._usable().read(step)
        return await self._usable().write(step, b"user " + encode_text(lock))

    async def aclose(self) -> None:
        """Finish the publishes under way, and drop every connection."""
        await self._topics.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._database.driver.name}>"

    def _usable(self) -> Database:
        self._database.check_usable()
        return self._database

    def _is_same_database(self, other: object) -> bool:
        return isinstance(other, _SqlPubSub) and self._identity() == _SqlPubSub._identity(other)

    def _identity(self) -> object:
        return self._database.driver.identity


class SqlitePubSub(_SqlPubSub):
    """Topics in a SQLite file, which the processes of one machine may share.

    Args:
        path: The file. It is made if need be, and may hold your own tables too.
        lease: Seconds after which a silent consumer's messages pass to another.
        retention: Delete messages older than this many seconds, unless a group still needs them.
            None keeps everything.
        inbox_ttl: Seconds for which `mark_handled` remembers a message.
        timeout: Seconds that a transaction may take, with its wait for the file's lock.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        lease: Duration = 30.0,
        retention: Duration | None = None,
        inbox_ttl: Duration = _WEEK,
        timeout: Duration = 10.0,
    ) -> None:
        database = Database(Sqlite(path), check_duration("timeout", timeout))
        super().__init__(database, SqliteGuest(database.driver), lease, retention, inbox_ttl)

    def run_transaction_in(self, connection: sqlite3.Connection, step: Callable[[Any], T]) -> T:
        """As `run_transaction`, on a connection that has the file's lock, and so keeps ours out.

        Its rows must be tuples. What the step writes is committed or rolled back with the rest.
        """
        self._run_in_here(connection, "SELECT 1")  # It checks the transaction and the tables.
        return step(joined(connection))


class PostgresPubSub(_SqlPubSub):
    """Topics in Postgres 14 or later, over at most seven connections.

    Four connections write and two read. They open on demand, and close after a minute of disuse.
    One more listens, in each event loop.

    The `NOTIFY` that wakes consumers is sent after the commit, since one inside a transaction would
    make all of the server's commits take turns. For `publish_in`, this process watches for the
    commit on one of the bus's connections.

    `publish_in` and `mark_handled` use the caller's connection. They borrow one of the bus's only
    to create the tables, or to check a connection that was made to another address. Behind a
    pooler, they wait at most a second for it.

    Args:
        url: A `postgresql://` URL, with libpq's options. SQLAlchemy's `+driver` is ignored.
        schema: Where the tables are. It is made if need be.
        lease: Seconds after which a silent consumer's messages pass to another.
        retention: Delete messages older than this many seconds, unless a group still needs them.
            None keeps everything.
        inbox_ttl: Seconds for which `mark_handled` remembers a message.
        timeout: Seconds that a transaction may take, with its wait for a connection.
    """

    def __init__(
        self,
        url: str,
        *,
        schema: str = "headrace",
        lease: Duration = 30.0,
        retention: Duration | None = None,
        inbox_ttl: Duration = _WEEK,
        timeout: Duration = 10.0,
    ) -> None:
        # Only now, since they need the extra.
        from headrace.pubsub.sql._postgres import Postgres
        from headrace.pubsub.sql._postgres_guest import PostgresGuest

        # A frozen process must lose a group's lock before the others lose their leases, or give up.
        seconds = check_duration("timeout", timeout)
        patience = min(check_duration("lease", lease) / 3, seconds / 2)
        driver = Postgres(url, schema, seconds, max(patience, 0.5))
        self.server_address = driver.address
        database = Database(driver, seconds)
        super().__init__(database, PostgresGuest(database, driver), lease, retention, inbox_ttl)


def sqlite_from_url(url: str, **options: Any) -> SqlitePubSub:
    """The backend for a `sqlite://` URL."""
    return SqlitePubSub(sqlite_path(url), **options)
