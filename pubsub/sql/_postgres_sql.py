"""An open transaction on Postgres: our statements in its dialect, and their values."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import psycopg

from headrace.pubsub.sql import _tables
from headrace.pubsub.sql._driver import Row, Vendor

_TYPES = {float: "float8", int: "bigint", str: "text", bytes: "bytea"}

# Before version 17, `= ANY` on an index's second column may be planned as a filter.
_AMONG = r"""ctid = ANY(ARRAY(
    SELECT (SELECT ctid FROM \1 WHERE \2 AND position = wanted)
    FROM unnest(CAST(:positions AS bigint[])) AS wanted
))"""


class PostgresSql:
    """An `Sql` on a cursor whose transaction has begun."""

    vendor: Vendor = "postgresql"

    def __init__(self, cursor: psycopg.Cursor[Row], schema: str, *, prepare: bool) -> None:
        self._cursor = cursor
        self._schema = schema
        self._prefix = f'"{schema}".'
        self._prepare = prepare
        self._deferred: list[tuple[str, Any]] = []
        self._announced: set[bytes] = set()

    def __call__(self, statement: str, /, **parameters: object) -> list[Row]:
        self.defer(statement, **parameters)
        self._send()
        return self._cursor.fetchall() if self._cursor.rownumber is not None else []

    def defer(self, statement: str, /, **parameters: object) -> None:
        values = {name: _parameter(value) for name, value in parameters.items()}
        self._deferred.append((_translated(statement, self._prefix), values))

    def insert(
        self, table: str, columns: str, rows: Sequence[Row], then: str = "", /, **shared: object
    ) -> None:
        if not rows:
            return
        types, arrays = [], []
        for name, values in zip(columns.split(", "), zip(*rows, strict=True), strict=True):
            found = set(map(type, values))
            # A column of nulls has no type to send, and is left to its default.
            if kind := next((kind for kind in _TYPES if kind in found), None):
                types.append((name, _TYPES[kind]))
                is_text = kind is str and name != "lane"
                arrays.append(list(values) if is_text or kind is bytes else _array(values))
        statement = _insertion(self._prefix + table, tuple(types), then, *shared)
        self._deferred.append((statement, [*shared.values(), *arrays]))

    def announce(self, topic: bytes) -> None:
        self._announced.add(topic)

    def commit(self) -> None:
        """Commit, and then notify: within a transaction, that makes all commits take turns."""
        notices = [f"NOTIFY \"{self._schema}\", '{topic.hex()}'" for topic in self._announced]
        if self._deferred:
            self._deferred += [(statement, None) for statement in ("COMMIT", *notices)]
            self._send()
        else:
            self._cursor.execute("; ".join(["COMMIT", *notices]), prepare=False)

    def _send(self) -> None:
        statements, self._deferred = self._deferred, []
        with self._cursor.connection.pipeline() if len(statements) > 1 else nullcontext():
            for statement, values in statements:
                prepare = self._prepare and values is not None
                self._cursor.execute(statement, values, prepare=prepare, binary=True)


@lru_cache(1024)
def _translated(statement: str, prefix: str) -> str:
    statement = re.sub(r":(now|uptime)\b", _tables.NOW["postgresql"], statement)
    statement = re.sub(r"AMONG\((\S+), (.+?)\)", _AMONG, statement)
    statement = re.sub(r"ANY_BYTES\((:\w+)\)", r"ANY(CAST(\1 AS bytea[]))", statement)
    statement = re.sub(r"unnest\((:\w+)\)", r"unnest(CAST(\1 AS text[]))", statement)
    return _tables.with_tables(re.sub(r":(\w+)", r"%(\1)s", statement), prefix)


@lru_cache(256)
def _insertion(table: str, types: tuple[tuple[str, str], ...], then: str, *shared: str) -> str:
    arrays = [f"{'%b' if kind == 'bytea' else '%s'}::{kind}[]" for _, kind in types]
    return (
        f"INSERT INTO {table} ({', '.join([*shared, *dict(types)])}) "
        f"SELECT {'%s, ' * len(shared)}* FROM unnest({', '.join(arrays)}) {then}"
    )


def _parameter(value: object) -> object:
    if isinstance(value, list) and not (value and isinstance(value[0], bytes)):
        return _array(value)
    return value


def _array(values: Sequence[object]) -> str:
    """Numbers or hex digits as an array, in a fifth of the time that psycopg takes for a list."""
    return "{" + ",".join(map(str, values)).replace("None", "NULL") + "}"
