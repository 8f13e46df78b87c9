"""What differs between the two databases, as seen by the code that they share.

Statements are written once, in Postgres's SQL, and each driver rewrites these:

    {table}                           one of our tables
    :name                             a parameter
    :now                              the database's clock, in epoch seconds
    :uptime                           a clock that is never set, if the database has one
    = ANY(:name)                      is in a list of numbers
    = ANY_BYTES(:name)                is in a list of bytes
    unnest(:lanes) AS given (value)   a row for each lane in a list
    AMONG({table}, column = :name)    has that value, and a `position` in the list `:positions`

A queue's tables swing between empty and huge faster than their statistics do, and a plan that was
made for an empty one may read all of a full one. So statements leave the planner no choice. They
join no large table, and ask for an order that only one index has, which is why they say
`ORDER BY ... LIMIT 1` for `min`.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from headrace import BrokerError

Row = tuple[Any, ...]
Vendor = Literal["sqlite", "postgresql"]


class RefusedError(BrokerError):
    """The database refuses the login, or access to the tables."""


class ConnectError(Exception):
    """A connection could not be opened, so its transaction has not begun. `reason` says why."""

    def __init__(self, reason: BrokerError) -> None:
        super().__init__(reason)
        self.reason = reason


class Sql(Protocol):
    """An open transaction."""

    vendor: Vendor

    def __call__(self, statement: str, /, **parameters: object) -> list[Row]:
        """Run a statement, and return its rows."""

    def defer(self, statement: str, /, **parameters: object) -> None:
        """Run a statement whose rows nobody reads, in the round trip of the next or the commit."""

    def snapshot(self) -> None:
        """Before a read's first statement: have all its statements see the same moment."""

    def insert(
        self, table: str, columns: str, rows: Sequence[Row], then: str = "", /, **shared: object
    ) -> None:
        """Insert the rows in order. `shared` are further columns, with one value for all.

        `then` ends the statement, as with ON CONFLICT. It has no parameters.
        """

    def delete(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        """Delete the rows whose primary key, of these columns, has these values."""

    def announce(self, topic: bytes) -> None:
        """After the commit, tell those who listen that the topic has something to fetch."""


class Connection(Protocol):
    """Serves one thread. It opens when it is first used, and again after an error."""

    @property
    def is_open(self) -> bool:
        """Whether its next transaction needs no new connection, as far as is known."""

    def transaction(
        self, writes: bool, lock: bytes | None, check: Callable[[], None]
    ) -> AbstractContextManager[Sql]:
        """Commits at the end of the block, and raises the database's errors as `BrokerError`.

        Transactions that write and have the same `lock` take turns, from their first statement on.
        `check` raises if the caller no longer waits.
        """

    def interrupt(self) -> None:
        """From another thread, make the transaction fail if it is waiting for an answer."""

    def close(self) -> None:
        """Let go of the database."""


class Driver(Protocol):
    """One database.

    Attributes:
        name: For messages. It holds no secret.
        identity: Equal for drivers that lead to the same tables.
        prefix: What goes before the name of a table.
        writers: How many connections may write at a time.
        poll_interval: Seconds between looks for what nobody has announced.
        too_slow: What is likely to be wrong when a transaction times out.
    """

    vendor: Vendor
    name: str
    identity: object
    prefix: str
    writers: int
    poll_interval: float
    too_slow: str

    def connection(self) -> Connection:
        """A connection that is not open yet."""

    def check_storage(self) -> None:
        """Raise `BrokerError` unless the tables are there, and make nothing. It blocks."""

    def announcements(self) -> AsyncIterator[bytes | None]:
        """Each topic that is announced, and None to say that it listens. It ends if it cannot."""
