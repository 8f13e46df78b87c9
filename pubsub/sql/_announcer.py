"""Telling Postgres's listeners of what a user's transaction has published, once it has committed.

A NOTIFY inside that transaction would make all of the server's commits take turns. So a thread
watches for its end. If that fails, or the process ends first, the consumers' poll finds the rows.
"""

import threading
import time
from contextlib import suppress
from functools import partial

from headrace import BrokerError
from headrace.lowlevel import fork_safe_lock
from headrace.pubsub.sql._database import Database
from headrace.pubsub.sql._driver import Sql

_FIRST_LOOK = 0.001
_PAUSE_WHEN_BUSY = 0.005
_LONGEST_WATCH = 5.0

_lock = fork_safe_lock()


class Announcer:
    """Serves any thread, and has a thread of its own only while a transaction is open."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._open: dict[tuple[int, bytes], float] = {}
        self._thread: threading.Thread | None = None
        self._added = threading.Event()

    def after_commit(self, transaction: int, topic: bytes) -> None:
        """Announce the topic when the transaction with this id has committed."""
        with _lock:
            self._open[transaction, topic] = time.monotonic()
            if self._thread is None or not self._thread.is_alive():  # None survives a fork.
                self._added = threading.Event()
                self._thread = threading.Thread(
                    target=self._watch, name="headrace-sql", daemon=True
                )
                self._thread.start()
            self._added.set()

    def _watch(self) -> None:
        while True:
            time.sleep(_FIRST_LOOK)
            with _lock:
                watched = dict(self._open)
                self._added.clear()
            still_open: set[int] = set()
            with suppress(BrokerError):
                self._database.check_usable()
                step = partial(_announce_ended, watched=list(watched))
                still_open = self._database.run_blocking(step, writes=False)
            if len(still_open) < len({transaction for transaction, _ in watched}):
                time.sleep(_PAUSE_WHEN_BUSY)
            else:
                self._added.wait((time.monotonic() - max(watched.values())) / 8)
            with _lock:
                for each, since in watched.items():
                    if each[0] not in still_open or time.monotonic() > since + _LONGEST_WATCH:
                        del self._open[each]
                if not self._open:
                    self._thread = None
                    return


def _announce_ended(sql: Sql, watched: list[tuple[int, bytes]]) -> set[int]:
    """Returns the transactions that are still open."""
    rows = sql(
        """SELECT id FROM unnest(CAST(:ids AS bigint[])) AS id
           WHERE txid_status(id) = 'in progress'""",
        ids=[transaction for transaction, _ in watched],
    )
    still_open = {transaction for (transaction,) in rows}
    for topic in {topic for transaction, topic in watched if transaction not in still_open}:
        sql.announce(topic)
    return still_open
