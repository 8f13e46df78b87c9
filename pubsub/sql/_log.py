"""Steps on a topic's log.

Positions count from 1, have no gaps, and are given out under the lock on the topic's row. So they
become visible in order, and a reader needs only the last one that it has seen.

A user's transaction cannot take that lock, since it may stay open for long. It writes to the outbox
instead, and whoever reads the topic moves what has been committed there to the log. A row that
commits late just gets a later position, and holds up nothing meanwhile.

A delayed message passes through the outbox too, to a table of its own, and from there to the log.
So that table changes only under the topic's lock, and a cancellation is exact.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

from headrace import Message
from headrace.pubsub.sql import _delayed
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._rows import COLUMNS, WIDTH, messages_of

BATCH_ROWS = 1000
BATCH_BYTES = 4 * 1024 * 1024

IN_OUTBOX = "FROM {outbox} o WHERE o.topic = :name ORDER BY o.id"
FIRST_TO_MOVE = f"""coalesce(
    (SELECT o.id {IN_OUTBOX.replace(":name", "t.name")} LIMIT 1),
    (SELECT d.id {_delayed.DUE.replace(":topic", "t.id")} LIMIT 1)
)"""
"""For a statement in which `t` is a topic: null unless `empty_outbox` has something to move."""

_NUMBER = f"""UPDATE {{topics}} AS t SET written = written + :count
              WHERE name = :name AND {FIRST_TO_MOVE} IS NULL RETURNING id, written"""
_APPEND_ONE = f"""
    WITH numbered AS ({_NUMBER}) INSERT INTO {{messages}} (topic, position, {COLUMNS})
    SELECT id, written, :size, :uuid, :key, :metadata, :payload FROM numbered RETURNING 1
"""

# A row that commits late takes the time of the one before it, so that times rise with positions.
# A time from a clock that ran ahead is not passed on.
_LATEST = "max(published_at) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING)"
_LAST = "(SELECT m.published_at FROM {messages} m WHERE m.topic = :topic AND m.position = :written)"
_NEVER_EARLIER = f"CASE WHEN {_LAST} BETWEEN {_LATEST} AND :now + 1 THEN {_LAST} ELSE {_LATEST} END"

# Sizes are added up first, so that no payload is loaded in vain.
_READ = """
    SELECT position, published_at, uuid, key, metadata, payload FROM {messages}
    WHERE WANTED AND position + 0 <= (
        SELECT max(position) FROM (
            SELECT position, sum(size) OVER (ORDER BY position ROWS UNBOUNDED PRECEDING) - size AS b
            FROM {messages} WHERE WANTED
        ) AS sizes WHERE b < :room
    ) ORDER BY position
"""
_READ_RANGE = _READ.replace("WANTED", "topic = :topic AND position > :after AND position <= :last")
_READ_THESE = _READ.replace("WANTED", "AMONG({messages}, topic = :topic)")


def find(sql: Sql, name: bytes) -> Row | None:
    """The topic's id, the counts `trimmed` and `written`, and `FIRST_TO_MOVE`."""
    query = f"SELECT id, trimmed, written, {FIRST_TO_MOVE} FROM {{topics}} t WHERE name = :name"
    return next(iter(sql(query, name=name)), None)


def lock_topic(sql: Sql, name: bytes) -> Row:
    """Make the topic if need be, and return its id and the counts `trimmed` and `written`."""
    lock = "UPDATE {topics} SET written = written WHERE name = :name RETURNING id, trimmed, written"
    while not (found := sql(lock, name=name)):
        sql("INSERT INTO {topics} (name) VALUES (:name) ON CONFLICT DO NOTHING", name=name)
    return found[0]


def append(sql: Sql, name: bytes, rows: Sequence[Row]) -> None:
    """Add messages to the topic, behind any that wait in the outbox."""
    if max(map(len, rows)) > WIDTH:
        timed = _delayed.with_due_times(sql, rows)
        sql.insert("outbox", f"{COLUMNS}, due, timer", timed, topic=name)
        empty_outbox(sql, name)
        sql.announce(name)
        return
    if not _append_directly(sql, name, rows):
        sql.insert("outbox", COLUMNS, rows, topic=name)
        empty_outbox(sql, name)
    sql.announce(name)


def _append_directly(sql: Sql, name: bytes, rows: Sequence[Row]) -> bool:
    """Returns False, with nothing done, if the topic is new or has messages yet to be moved."""
    if len(rows) == 1 and sql.vendor == "postgresql":  # The commonest publish is one statement.
        values = dict(zip(COLUMNS.split(", "), rows[0], strict=True))
        return bool(sql(_APPEND_ONE, name=name, count=1, **values))
    for topic, written in sql(_NUMBER, name=name, count=len(rows)):
        numbered = [(n, *row) for n, row in enumerate(rows, written - len(rows) + 1)]
        sql.insert("messages", f"position, {COLUMNS}", numbered, topic=topic)
        return True
    return False


def empty_outbox(sql: Sql, name: bytes) -> tuple[int, bool]:
    """Move a batch from the outbox, and one of the delayed messages that are due.

    Returns `written`, and whether more may be left.
    """
    topic, _, written = before = lock_topic(sql, name)
    batch, has_more = _batch(sql, f"SELECT id, size, due, published_at {IN_OUTBOX}", name=name)
    # What is left in the outbox may replace a message, or be due before it, from this time on.
    known_until = batch[-1][3] if has_more else math.inf
    # By id, since the next statement may see rows that have been committed since.
    if ids := [row_id for row_id, _, due, _ in batch if due]:
        _delayed.take_in(sql, topic, ids)
    if ids := [row_id for row_id, _, due, _ in batch if not due]:
        written = _move(sql, "{outbox}", ids, topic, written, "id", _NEVER_EARLIER)
    batch, has_more_due = _batch(sql, f"SELECT id, size, due {_delayed.DUE}", topic=topic)
    if ids := [row_id for row_id, _, due in batch if due <= known_until]:
        written = _move(sql, "{delayed}", ids, topic, written, "due, id", ":now")
    if written != before[2]:
        sql.defer("UPDATE {topics} SET written = :n WHERE id = :topic", topic=topic, n=written)
    return written, has_more or has_more_due


def _batch(sql: Sql, query: str, **values: object) -> tuple[list[Row], bool]:
    """The first rows, whose second column is a size, and whether more may be left."""
    # More than a publish adds, so that publishers alone empty the outbox too.
    rows = sql(f"{query} LIMIT :most", most=2 * BATCH_ROWS, **values)
    before = accumulate((row[1] for row in rows), initial=0)
    batch = [row for row, size in zip(rows, before, strict=False) if size < 2 * BATCH_BYTES]
    return batch, len(batch) < len(rows) or len(batch) == 2 * BATCH_ROWS


def _move(
    sql: Sql, table: str, ids: list[int], topic: int, written: int, order: str, time: str
) -> int:
    sql.defer(
        f"""INSERT INTO {{messages}} (topic, position, published_at, {COLUMNS})
            SELECT :topic, :written + row_number() OVER (ORDER BY {order}), {time}, {COLUMNS}
            FROM {table} WHERE id = ANY(:ids)""",
        topic=topic,
        written=written,
        ids=ids,
    )
    sql.defer(f"DELETE FROM {table} WHERE id = ANY(:ids)", ids=ids)
    return written + len(ids)


def read_range(
    sql: Sql, topic: int, after: int, last: int, room: int = BATCH_BYTES, deliveries: int | None = 1
) -> list[Message]:
    """The messages in a range of positions, up to the one that fills `room` bytes."""
    return messages_of(sql(_READ_RANGE, topic=topic, after=after, last=last, room=room), deliveries)


def read_these(sql: Sql, topic: int, positions: list[int], room: int) -> list[Message]:
    """As `read_range`, for a list of positions."""
    return messages_of(sql(_READ_THESE, topic=topic, positions=positions, room=room), 1)
