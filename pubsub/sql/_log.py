"""Steps on a topic's log.

Positions count from 1, have no gaps, and are given out under the lock on the topic's row. So they
become visible in order, and a reader needs only the last one that it has seen.

A user's transaction cannot take that lock, since it may stay open for long. It writes to the outbox
instead, and whoever reads the topic moves what has been committed there to the log. A row that
commits late just gets a later position, and holds up nothing meanwhile.
"""

from collections.abc import Sequence
from itertools import accumulate

from headrace import Message
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._rows import COLUMNS, messages_of

BATCH_ROWS = 1000
BATCH_BYTES = 4 * 1024 * 1024

IN_OUTBOX = "FROM {outbox} o WHERE o.topic = :name AND o.due <= 0 ORDER BY o.due, o.id"
FIRST_IN_OUTBOX = f"(SELECT o.id {IN_OUTBOX.replace(':name', 't.name')} LIMIT 1)"
"""For a statement in which `t` is a topic."""

_TRIM_ROWS = 5000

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
    """The topic's id, the counts `trimmed` and `written`, and its first id in the outbox."""
    query = f"SELECT id, trimmed, written, {FIRST_IN_OUTBOX} FROM {{topics}} t WHERE name = :name"
    return next(iter(sql(query, name=name)), None)


def lock_topic(sql: Sql, name: bytes) -> Row:
    """Make the topic if need be, and return its id and the counts `trimmed` and `written`."""
    lock = "UPDATE {topics} SET written = written WHERE name = :name RETURNING id, trimmed, written"
    while not (found := sql(lock, name=name)):
        sql("INSERT INTO {topics} (name) VALUES (:name) ON CONFLICT DO NOTHING", name=name)
    return found[0]


def append(sql: Sql, name: bytes, rows: Sequence[Row]) -> None:
    """Add messages to the topic, behind any that wait in the outbox."""
    found = sql(
        f"""UPDATE {{topics}} AS t SET written = written + :count
            WHERE name = :name AND {FIRST_IN_OUTBOX} IS NULL RETURNING id, written""",
        name=name,
        count=len(rows),
    )
    if found:
        [(topic, written)] = found
        numbered = [(n, *row) for n, row in enumerate(rows, written - len(rows) + 1)]
        sql.insert("messages", f"position, {COLUMNS}", numbered, topic=topic)
    else:
        sql.insert("outbox", COLUMNS, rows, topic=name)
        empty_outbox(sql, name)
    sql.announce(name)


def empty_outbox(sql: Sql, name: bytes) -> tuple[int, bool]:
    """Move a batch from the outbox to the log. Returns `written`, and whether more may be left."""
    topic, _, written = lock_topic(sql, name)
    waiting = sql(
        f"SELECT id, size {IN_OUTBOX} LIMIT :most",
        name=name,
        most=2 * BATCH_ROWS,  # more than a publish adds, so that publishers alone empty it too
    )
    before = accumulate((size for _, size in waiting), initial=0)
    if ids := [row[0] for row, b in zip(waiting, before, strict=False) if b < 2 * BATCH_BYTES]:
        # By id, since the next statement may see rows that have been committed since.
        sql(
            f"""INSERT INTO {{messages}} (topic, position, published_at, {COLUMNS})
                SELECT :topic, :written + row_number() OVER (ORDER BY id), published_at, {COLUMNS}
                FROM {{outbox}} WHERE id = ANY(:ids)""",
            topic=topic,
            written=written,
            ids=ids,
        )
        sql("DELETE FROM {outbox} WHERE id = ANY(:ids)", ids=ids)
        written += len(ids)
        sql("UPDATE {topics} SET written = :n WHERE id = :topic", topic=topic, n=written)
    return written, len(ids) < len(waiting) or len(ids) == 2 * BATCH_ROWS


def read_range(
    sql: Sql, topic: int, after: int, last: int, room: int = BATCH_BYTES, deliveries: int | None = 1
) -> list[Message]:
    """The messages in a range of positions, up to the one that fills `room` bytes."""
    return messages_of(sql(_READ_RANGE, topic=topic, after=after, last=last, room=room), deliveries)


def read_these(sql: Sql, topic: int, positions: list[int], room: int) -> list[Message]:
    """As `read_range`, for a list of positions."""
    return messages_of(sql(_READ_THESE, topic=topic, positions=positions, room=room), 1)


def trim(sql: Sql, name: bytes, retention: float) -> bool:
    """Delete a batch of the old messages that no group needs. Returns whether more may be left."""
    topic, trimmed, written = lock_topic(sql, name)  # or a new group could start among them
    [(done,)] = sql("SELECT min(done) FROM {groups} WHERE topic = :topic", topic=topic)
    last = min(written if done is None else done, trimmed + _TRIM_ROWS)
    span = "FROM {messages} WHERE topic = :topic AND position > :after AND position <= :last"
    [(young,)] = sql(
        f"SELECT min(position) {span} AND published_at > :now - :retention",
        topic=topic,
        after=trimmed,
        last=last,
        retention=retention,
    )
    if (last := last if young is None else young - 1) > trimmed:
        sql(f"DELETE {span}", topic=topic, after=trimmed, last=last)
        sql("UPDATE {topics} SET trimmed = :last WHERE id = :topic", topic=topic, last=last)
    return bool(last == trimmed + _TRIM_ROWS)
