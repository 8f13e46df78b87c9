"""What a spool needs: publishing a uuid once, and starting a group where another is."""

from collections.abc import Sequence
from hashlib import sha256

from headrace.backend import decode_text
from headrace.pubsub.sql import _log, _retention, _runs
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._group import lane_of
from headrace.pubsub.sql._rows import texts_of

_LOOKED_UP_AT_ONCE = 100
_LONGEST_UUID = 32  # bytes; a longer one is hashed


def append_once(sql: Sql, name: bytes, rows: Sequence[Row], remember: float) -> None:
    """Add the messages whose uuids have no record in the inbox, and record them there."""
    topic = _log.lock_topic(sql, name)[0]
    new: dict[bytes, Row] = {}
    for row in rows:
        # Not hashed, so that uuids which count up share the index's pages.
        uuid = row[1] if len(row[1]) <= _LONGEST_UUID else sha256(row[1]).digest()
        new.setdefault(b"once %016x %b" % (topic, uuid), row)
    digests = list(new)
    inserted: set[bytes] = set()
    for start in range(0, len(digests), _LOOKED_UP_AT_ONCE):
        some = {f"d{n}": each for n, each in enumerate(digests[start:][:_LOOKED_UP_AT_ONCE])}
        values = ", ".join(f"(:{parameter}, :now + :remember)" for parameter in some)
        found = sql(
            f"""INSERT INTO {{inbox}} AS i (digest, expires) VALUES {values}
                ON CONFLICT (digest) DO UPDATE SET expires = excluded.expires
                WHERE i.expires <= :now RETURNING digest""",
            remember=remember,
            **some,
        )
        inserted.update(digest for (digest,) in found)
    if inserted:
        _log.append(sql, name, [row for digest, row in new.items() if digest in inserted])


def append_next(sql: Sql, name: bytes, number: int, rows: Sequence[Row]) -> None:
    """As `append`, unless a number as high has been given. It trims what has been acked."""
    _log.lock_topic(sql, name)
    if sql(
        "UPDATE {topics} SET last_number = :n WHERE name = :name AND last_number < :n RETURNING 1",
        name=name,
        n=number,
    ):
        _retention.trim(sql, name, 0.0)
        _log.append(sql, name, rows)


def groups_of(sql: Sql, name: bytes) -> list[str]:
    """The topic's groups, in order of name."""
    query = "SELECT name FROM {groups} WHERE topic = (SELECT id FROM {topics} WHERE name = :name)"
    return sorted(decode_text(group) for (group,) in sql(query, name=name))


def copy_group(sql: Sql, name: bytes, source: bytes, new: bytes) -> None:
    """Make a group that has yet to do what `source` has. It needs the lock of `source`."""
    topic = _log.lock_topic(sql, name)[0]
    of_source = "FROM {groups} WHERE topic = :topic AND name = :source"
    made = sql(
        f"""INSERT INTO {{groups}} (topic, name, done, seen) SELECT topic, :new, done, seen
            {of_source} ON CONFLICT DO NOTHING RETURNING id""",
        topic=topic,
        source=source,
        new=new,
    )
    if not made:
        return
    [(group,)], [(original,)] = made, sql(f"SELECT id {of_source}", topic=topic, source=source)
    rows: list[Row] = [(position, None, 0.0) for position in _runs.of_group(sql, original)]
    begun: set[str | None] = set()
    of_message = "FROM {messages} WHERE topic = :topic AND position = p.position"
    for position, *texts in sql(
        f"""SELECT position, (SELECT key {of_message}), (SELECT metadata {of_message})
            FROM {{pending}} p WHERE group_id = :original ORDER BY position""",
        topic=topic,
        original=original,
    ):
        lane = lane_of(group, key) if (key := texts_of(b"", *texts)[1]) else None
        rows.append((position, lane, None if lane and lane in begun else 0.0))
        begun.add(lane)
    sql.insert("pending", "position, lane, turn", rows, group_id=group)
