"""Starting a group where another is."""

from headrace.backend import decode_text
from headrace.pubsub.sql import _log, _runs
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._group import lane_of
from headrace.pubsub.sql._rows import texts_of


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
