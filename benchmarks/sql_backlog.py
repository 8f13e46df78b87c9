"""Prefilled queues, each in a new database."""

import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any

import psycopg

from benchmarks.environments import Environment, current
from benchmarks.rounds import sized
from benchmarks.sql_contenders import Queue
from benchmarks.trial import reported, throughput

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


def rate(
    new_database: NewDatabase,
    contender: Callable,
    queue: Queue,
    count: int,
    where: Environment = current,
) -> float:
    """Messages a second, over `count` of them."""
    with new_database() as url:
        reported(partial(queue.fill, url, count := sized(count)), where)
        with closing(connect(url)) as connection:
            connection.execute("ANALYZE")
            backlog = SqlBacklog(connection, queue, count)
            return throughput(partial(contender, url), backlog, where=where)
