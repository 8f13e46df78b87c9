"""Steps that say what the database holds, and one that forgets a group."""

from headrace.backend import Backlog, decode_text
from headrace.pubsub.sql._driver import Sql
from headrace.pubsub.sql._log import IN_OUTBOX

_OUTBOX_COUNT = f"(SELECT count(*) FROM (SELECT due {IN_OUTBOX}) AS waiting WHERE due = 0)"
_GROUP = "{groups} g WHERE name = :group AND topic = (SELECT id FROM {topics} WHERE name = :name)"
_PENDING = "FROM {pending} WHERE group_id = g.id AND position > g.done"


def backlog(sql: Sql, topic: bytes, group: bytes) -> Backlog | None:
    """The group's backlog. It is one statement, so that no message is missed as it moves on."""
    found = sql(
        f"""SELECT (SELECT written FROM {{topics}} WHERE id = g.topic) - seen
                + {_OUTBOX_COUNT},
            (SELECT count(*) {_PENDING}), (SELECT count(member) {_PENDING}),
            (SELECT coalesce(CAST(sum(runs_size) AS bigint), 0) FROM {{members}}
             WHERE group_id = g.id),
            :now - coalesce(
                (SELECT published_at FROM {{messages}}
                 WHERE topic = g.topic AND position = done + 1),
                (SELECT CASE WHEN due = 0 THEN published_at END {IN_OUTBOX} LIMIT 1)
            ) FROM {_GROUP}""",
        name=topic,
        group=group,
    )
    if not found:
        return None
    [(unread, rows, held_rows, in_runs, age)] = found
    set_aside = rows - held_rows
    return Backlog(unread + set_aside, held_rows + in_runs, age and max(age, 0.0), set_aside)


def written(sql: Sql, topic: bytes) -> int:
    """How many messages the topic has ever been given."""
    [(count,)] = sql(
        f"""SELECT coalesce((SELECT written FROM {{topics}} WHERE name = :name), 0)
            + {_OUTBOX_COUNT}""",
        name=topic,
    )
    return int(count)


def count_delayed(sql: Sql, topic: bytes) -> int:
    """How many delayed messages the topic has, apart from any in the outbox."""
    of_topic = "topic = (SELECT id FROM {topics} WHERE name = :name)"
    return int(sql(f"SELECT count(*) FROM {{delayed}} WHERE {of_topic}", name=topic)[0][0])


def has_delays_in_outbox(sql: Sql, topic: bytes) -> bool:
    """Whether the outbox has rows that add, replace or cancel the topic's delayed messages."""
    return bool(
        sql(f"SELECT 1 FROM (SELECT due {IN_OUTBOX}) AS o WHERE due <> 0 LIMIT 1", name=topic)
    )


def all_groups(sql: Sql) -> dict[str, list[str]]:
    """Every topic with its groups, in order of name."""
    groups: dict[str, list[str]] = {}
    for topic, group in sql(
        """SELECT t.name, g.name FROM {topics} t LEFT JOIN {groups} g ON g.topic = t.id
           UNION SELECT topic, NULL FROM {outbox}"""
    ):
        groups.setdefault(decode_text(topic), []).extend([decode_text(group)] if group else [])
    return {topic: sorted(groups[topic]) for topic in sorted(groups)}


def delete_group(sql: Sql, topic: bytes, group: bytes) -> None:
    """Forget a group, with its members and what it had not acked."""
    for (found,) in sql(f"SELECT id FROM {_GROUP}", name=topic, group=group):
        sql("DELETE FROM {pending} WHERE group_id = :id", id=found)
        sql("DELETE FROM {members} WHERE group_id = :id", id=found)
        sql("DELETE FROM {groups} WHERE id = :id", id=found)
