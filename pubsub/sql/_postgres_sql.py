"""An open transaction on Postgres: our statements in its dialect, and their values."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from headrace.pubsub.sql import _tables
from headrace.pubsub.sql._driver import Row, Vendor
from headrace.pubsub.sql._postgres_pipeline import Pipeline, Statement

_TYPES = {float: "float8", int: "bigint", str: "text", bytes: "bytea"}

# Before version 17, `= ANY` on an index's second column may be planned as a filter.
_AMONG = r"""ctid = ANY(ARRAY(
    SELECT (SELECT ctid FROM \1 WHERE \2 AND position = wanted)
    FROM unnest(CAST(:positions AS bigint[])) AS wanted
))"""


class PostgresSql:
    """An `Sql` that begins in the round trip of its first statement.

    Args:
        begin: Sends those statements, and gives the session and the last one's rows. It is also
            told the isolation level, which is None if they need no transaction.
    """

    vendor: Vendor = "postgresql"

    def __init__(
        self,
        begin: Callable[[str | None, list[Statement]], tuple[Pipeline, list[Row]]],
        schema: str,
        *,
        writes: bool,
    ) -> None:
        self._begin = begin
        self._schema = schema
        self._prefix = f'"{schema}".'
        # In a stricter mode, what the lock's last holder wrote would be hidden.
        self._isolation = "READ COMMITTED" if writes else None
        self._pipeline: Pipeline | None = None
        self._deferred: list[Statement] = []
        self._announced: set[bytes] = set()

    def __call__(self, statement: str, /, **parameters: object) -> list[Row]:
        self.defer(statement, **parameters)
        return self._send()

    def defer(self, statement: str, /, **parameters: object) -> None:
        text, names = _translated(statement, self._prefix)
        self._deferred.append((text, [_parameter(parameters[name]) for name in names]))

    def snapshot(self) -> None:
        self._isolation = "REPEATABLE READ"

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

    def delete(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        if rows:
            types = tuple(_TYPES[type(value)] for value in rows[0])
            arrays = list(map(list, zip(*rows, strict=True)))
            self._deferred.append((_deletion(self._prefix + table, columns, types), arrays))

    def announce(self, topic: bytes) -> None:
        self._announced.add(topic)

    def commit(self, check: Callable[[], None]) -> None:
        """Commit, and then notify: within a transaction, that makes all commits take turns."""
        if self._pipeline is None:  # Its lock must be held before its commit can be on the way.
            self._send()
            check()
        self._deferred += [("COMMIT", None)] if self._isolation else []
        for topic in self._announced:
            self._deferred.append((f"NOTIFY \"{self._schema}\", '{topic.hex()}'", None))
        if self._deferred:
            self._send()

    def roll_back(self) -> None:
        if self._pipeline is not None and self._isolation:
            list(self._pipeline.run([("ROLLBACK", None)]))

    def _send(self) -> list[Row]:
        statements, self._deferred = self._deferred, []
        if self._pipeline is None:
            self._pipeline, rows = self._begin(self._isolation, statements)
        else:
            *_, rows = self._pipeline.run(statements)
        return rows


@lru_cache(1024)
def _translated(statement: str, prefix: str) -> tuple[str, list[str]]:
    """The statement with numbered parameters, and their names."""
    statement = re.sub(r":(now|uptime)\b", _tables.NOW["postgresql"], statement)
    statement = re.sub(r"AMONG\((\S+), (.+?)\)", _AMONG, statement)
    statement = re.sub(r"ANY_BYTES\((:\w+)\)", r"ANY(CAST(\1 AS bytea[]))", statement)
    statement = re.sub(r"unnest\((:\w+)\)", r"unnest(CAST(\1 AS text[]))", statement)
    names = list(dict.fromkeys(re.findall(r":(\w+)", statement)))
    statement = re.sub(r":(\w+)", lambda name: f"${names.index(name[1]) + 1}", statement)
    return _tables.with_tables(statement, prefix), names


@lru_cache(256)
def _insertion(table: str, types: tuple[tuple[str, str], ...], then: str, *shared: str) -> str:
    values = [f"${number}" for number in range(1, len(shared) + 1)]
    arrays = [f"${number}::{kind}[]" for number, (_, kind) in enumerate(types, len(shared) + 1)]
    return (
        f"INSERT INTO {table} ({', '.join([*shared, *dict(types)])}) "
        f"SELECT {', '.join([*values, '*'])} FROM unnest({', '.join(arrays)}) {then}"
    )


@lru_cache(16)
def _deletion(table: str, columns: str, types: tuple[str, ...]) -> str:
    """Each row is looked up by itself, for the same reason as in `_AMONG`."""
    arrays = ", ".join(f"${number}::{kind}[]" for number, kind in enumerate(types, 1))
    same = " AND ".join(f"t.{name} = given.{name}" for name in columns.split(", "))
    return f"""DELETE FROM {table} WHERE ctid = ANY(ARRAY(
        SELECT (SELECT ctid FROM {table} t WHERE {same}) FROM unnest({arrays}) AS given ({columns})
    ))"""


def _parameter(value: object) -> object:
    if isinstance(value, list) and not (value and isinstance(value[0], bytes)):
        return _array(value)
    return value


def _array(values: Sequence[object]) -> str:
    """Numbers or hex digits as an array, in a fifth of the time that psycopg takes for a list."""
    return "{" + ",".join(map(str, values)).replace("None", "NULL") + "}"
