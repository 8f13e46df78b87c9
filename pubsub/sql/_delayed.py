"""Steps on the messages that have yet to join their topic. Each needs that topic's lock."""

from collections.abc import Sequence
from hashlib import sha256

from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._rows import COLUMNS, WIDTH

DUE = "FROM {delayed} d WHERE d.topic = :topic AND d.due <= :now ORDER BY d.due, d.id"


def with_due_times(sql: Sql, rows: Sequence[Row]) -> list[Row]:
    """The values of `COLUMNS` and `due`, which is 0 for a message that is not delayed."""
    [(now,)] = sql("SELECT :now")

    def due_of(wait: float = 0.0, is_time: bool = True) -> float:
        return wait if is_time else float(now + wait)

    return [(*row[:WIDTH], due_of(*row[WIDTH:])) for row in rows]


def take_in(sql: Sql, topic: int, ids: list[int]) -> None:
    """Move rows here from the outbox. Each replaces any earlier one of its uuid."""
    taken = sql(
        f"DELETE FROM {{outbox}} WHERE id = ANY(:ids) RETURNING id, due, published_at, {COLUMNS}",
        ids=ids,
    )
    rows: dict[bytes, Row] = {}
    for _, due, published_at, size, uuid, *rest in sorted(taken):
        rows.pop(digest := _digest(topic, uuid), None)
        rows[digest] = (digest, max(due, published_at), size, uuid, *rest)
    sql("DELETE FROM {delayed} WHERE digest = ANY_BYTES(:digests)", digests=list(rows))
    sql.insert("delayed", f"digest, due, {COLUMNS}", list(rows.values()), topic=topic)


def cancel(sql: Sql, topic: int, uuid: bytes) -> bool:
    """Drop a message, and say whether there was one."""
    statement = "DELETE FROM {delayed} WHERE digest = :digest RETURNING 1"
    return bool(sql(statement, digest=_digest(topic, uuid)))


def _digest(topic: int, uuid: bytes) -> bytes:
    """A uuid may be too long to index."""
    return sha256(b"%d %b" % (topic, uuid)).digest()
