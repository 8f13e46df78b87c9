"""Steps on the messages that were handed back to wait for a time."""

from headrace.backend import StuckKey, decode_text
from headrace.pubsub.sql._driver import Sql
from headrace.pubsub.sql._group import lane_of
from headrace.pubsub.sql._rows import texts_of

_MOST_COUNTED = 10_000

_COLUMNS = "position, lane, not_before, attempt, hopeless, error"
_OLDEST = f"""SELECT {_COLUMNS} FROM {{pending}} WHERE group_id = :group AND not_before > 0
              ORDER BY position LIMIT :limit"""
_FIRST_IN_LANE = f"""SELECT {_COLUMNS} FROM {{pending}} WHERE lane = :lane AND position > :done
                     ORDER BY position LIMIT 1"""
_MESSAGE = "FROM {messages} m WHERE m.topic = :topic AND m.position = s.position"


def stuck(sql: Sql, topic: bytes, group: bytes, key: str | None, limit: int) -> list[StuckKey]:
    """The oldest of them, or the one with that key."""
    if (found := _find(sql, topic, group)) is None:
        return []
    group_id, topic_id, done = found
    rows = sql(
        f"""SELECT position, (SELECT key {_MESSAGE}), (SELECT metadata {_MESSAGE}),
                :now - (SELECT published_at {_MESSAGE}), not_before - :now,
                attempt, hopeless, error,
                (SELECT count(*) FROM (
                    SELECT 1 FROM {{pending}} p WHERE p.lane = s.lane AND p.position > s.position
                    ORDER BY p.position LIMIT {_MOST_COUNTED}
                ) AS behind)
            FROM ({_OLDEST if key is None else _FIRST_IN_LANE}) AS s WHERE not_before > 0""",
        group=group_id,
        topic=topic_id,
        done=done,
        lane=key and lane_of(group_id, key),
        limit=limit,
    )
    return [
        StuckKey(
            key=texts_of(b"", *texts)[1],
            position=str(position),
            age=max(age, 0.0),
            due_in=max(due_in, 0.0),
            attempts=attempt - 1,
            error=None if hopeless is None else decode_text(error),
            behind=behind,
        )
        for position, *texts, age, due_in, attempt, hopeless, error, behind in sorted(rows)
    ]


def retry_now(sql: Sql, topic: bytes, group: bytes, position: int) -> bool:
    """Make one due. It needs the group's lock."""
    found = _find(sql, topic, group)
    changed = found and sql(
        """UPDATE {pending} SET not_before = :now,
               turn = CASE WHEN turn > :now THEN :now ELSE turn END
           WHERE group_id = :group AND position = :position AND not_before > 0 RETURNING 1""",
        group=found[0],
        position=position,
    )
    if changed:
        sql.announce(topic)
    return bool(changed)


def _find(sql: Sql, topic: bytes, group: bytes) -> tuple[int, int, int] | None:
    rows = sql(
        """SELECT id, topic, done FROM {groups}
           WHERE name = :group AND topic = (SELECT id FROM {topics} WHERE name = :topic)""",
        topic=topic,
        group=group,
    )
    return next(iter(rows), None)
