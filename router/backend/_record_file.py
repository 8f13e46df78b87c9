"""A temporary file for the records of a limit that has too many keys to keep in memory."""

import math
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import finalize

from headrace._errors import BrokerError
from headrace._text import encode_text


class RecordFile:
    """SQLite keeps a 2 MB cache of it, never syncs it, and deletes it when it is closed.

    Attributes:
        expires: When its last record does.
        pid: The process that may use it. A forked child must not write to its parent's file.
    """

    def __init__(self) -> None:
        self.expires, self.pid = -math.inf, os.getpid()
        with _as_outage():
            self._database = database = sqlite3.connect("", check_same_thread=False)
            finalize(self, database.close)
            database.execute("CREATE TABLE records (key PRIMARY KEY, value, expires) WITHOUT ROWID")
            database.execute("CREATE INDEX by_expiry ON records (expires)")

    def find(self, key: str) -> tuple[bytes, float] | None:
        """The record's value, and when it expires."""
        select = "SELECT value, expires FROM records WHERE key = ?"
        with _as_outage():
            return next(self._database.execute(select, [encode_text(key)]), None)

    def add(self, records: dict[str, tuple[bytes, float]], now: float) -> None:
        """Store the records, and delete up to twice as many that have expired."""
        rows = [(encode_text(key), *record) for key, record in records.items()]
        expired = "SELECT key FROM records WHERE expires <= ? LIMIT ?"
        with _as_outage(), self._database as database:
            database.executemany("REPLACE INTO records VALUES (?, ?, ?)", rows)
            database.execute(f"DELETE FROM records WHERE key IN ({expired})", [now, 2 * len(rows)])
        self.expires = max(self.expires, *(expires for _, expires in records.values()))


@contextmanager
def _as_outage() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise BrokerError(
            f"a limit with this many keys needs a temporary file ({error}): set TMPDIR to a folder "
            "with free space, or pass store="
        ) from None
