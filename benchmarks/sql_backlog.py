"""Prefilled queues, each in a new database."""

import asyncio
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any

import psycopg

from benchmarks.rounds import paired
from benchmarks.sql_contenders import Queue
from benchmarks.trial import throughput

NewDatabase = Callable[[], AbstractContextManager[str]]


class SqlBacklog:
    def __init__(self, connection: Any, queue: Queue, size: int) -> None:
        self.size = size
        self._connection = connection
        self._queue = queue

    def rewind(self) -> None:
        pass  # It is used once.

    def begun(self) -> bool:
        return bool(self._connection.execute(self._queue.begun).fetchall()[0][0])

    def drained(self) -> bool:
        return bool(self._connection.execute(self._queue.drained).fetchall()[0][0])


def connect(url: str) -> Any:
    if url.startswith("sqlite:///"):
        return sqlite3.connect(url.removeprefix("sqlite:///"))
    return psycopg.connect(url, autocommit=True)


@contextmanager
def new_file() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        yield f"sqlite:///{folder}/bench.db"


def race(
    rounds: int, entrants: Mapping[str, tuple[Callable, Queue, int]], new_database: NewDatabase
) -> dict[str, list[float]]:
    """Messages a second for each contender, over as many messages as stand beside it."""

    def trial(contender: Callable, queue: Queue, count: int) -> float:
        with new_database() as url:
            asyncio.run(queue.fill(url, count))
            with closing(connect(url)) as connection:
                connection.execute("ANALYZE")
                return throughput(partial(contender, url), SqlBacklog(connection, queue, count))

    return paired(rounds, {name: partial(trial, *entrant) for name, entrant in entrants.items()})
