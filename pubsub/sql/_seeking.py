"""Steps that find a time in a topic, and move a group there."""

import math

from headrace.backend import SeekResult, decode_text
from headrace.pubsub._seeking import has_members
from headrace.pubsub.sql import _log, _runs
from headrace.pubsub.sql._driver import Sql
from headrace.pubsub.sql._inventory import delete_group


def last_before(sql: Sql, name: bytes, time: float) -> int:
    """The position after which the messages of `time` and later begin.

    Times rise with positions, so a binary search finds it with no index on them.
    """
    topic, low, high, _ = _log.find(sql, name) or (0, 0, 0, None)
    if math.isinf(time):
        return int(high if time > 0 else low)
    query = "SELECT published_at FROM {messages} WHERE topic = :topic AND position = :position"
    while low < high:
        found = sql(query, topic=topic, position=(middle := (low + high + 1) // 2))
        is_earlier = not found or found[0][0] < time  # It may have been trimmed just now.
        low, high = (middle, high) if is_earlier else (low, middle - 1)
    return int(low)


def preview(sql: Sql, topic: bytes, group: bytes, time: float) -> SeekResult:
    """What `seek` would do."""
    return _count(sql, topic, group, last_before(sql, topic, time))


def seek(sql: Sql, topic: bytes, group: bytes, time: float) -> SeekResult:
    """Make the group anew at `time`. It needs the group's lock."""
    topic_id = _log.lock_topic(sql, topic)[0]  # so that nothing is trimmed meanwhile
    [(members,)] = sql(
        """SELECT count(*) FROM {members} WHERE expires > :now
           AND group_id = (SELECT id FROM {groups} WHERE topic = :topic AND name = :group)""",
        topic=topic_id,
        group=group,
    )
    if members:
        raise has_members(decode_text(group), members)
    result = _count(sql, topic, group, target := last_before(sql, topic, time))
    delete_group(sql, topic, group)
    sql(
        "INSERT INTO {groups} (topic, name, done, seen) VALUES (:topic, :group, :target, :target)",
        topic=topic_id,
        group=group,
        target=target,
    )
    return result


def _count(sql: Sql, name: bytes, group: bytes, target: int) -> SeekResult:
    topic, trimmed, *_ = _log.find(sql, name) or (0, 0)
    pending = "SELECT count(*) FROM {pending} WHERE group_id = g.id AND position > g.done"
    [(group_id, seen, unacked_before, unacked_after)] = sql(
        f"""SELECT id, seen,
                ({pending} AND position <= :target), ({pending} AND position > :target)
            FROM {{groups}} g WHERE topic = :topic AND name = :group""",
        topic=topic,
        group=group,
        target=target,
    ) or [(None, trimmed, 0, 0)]
    in_runs = _runs.of_group(sql, group_id) if group_id else set()
    unacked_before += (before := sum(position <= target for position in in_runs))
    unacked_after += len(in_runs) - before
    return SeekResult(
        repeated=max(seen - target, 0) - unacked_after,
        skipped=max(target - seen, 0) + unacked_before,
    )
