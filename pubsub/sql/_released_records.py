"""What version 1 of the tables kept elsewhere, and is now a record in the store."""

from headrace.pubsub.sql._driver import Sql

SPACES = ("headrace.cron.v1:", "headrace.telegram.v1:")


def take(sql: Sql, topic: bytes) -> list[tuple[bytes, bytes, float | None]]:
    """Remove a schedule's last tick or a spool's uuids, and give each key, value and expiry."""
    found = sql("SELECT id, last_number FROM {topics} WHERE name = :name", name=topic)
    if not found:
        return []
    [(topic_id, number)] = found
    if number >= 0:
        sql("UPDATE {topics} SET last_number = -1 WHERE id = :id", id=topic_id)
        return [(b"last", b"%d" % number, None)]
    head = b"once %016x " % topic_id
    uuids = sql(
        "DELETE FROM {inbox} WHERE digest BETWEEN :first AND :last RETURNING digest, expires",
        first=head,
        last=head + b"\xff",
    )
    return [(digest[len(head) :], b"", expires) for digest, expires in uuids]
