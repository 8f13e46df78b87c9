"""Steps that say what the database holds, and one that forgets a group."""

from headrace.backend import Backlog
from headrace.pubsub.sql._driver import Sql
from headrace.pubsub.sql._log import IN_OUTBOX
from headrace.pubsub.sql._rows import text_of

_OUTBOX_COUNT = f"(SELECT count(*) FROM (SELECT due {IN_OUTBOX}) AS waiting WHERE due = 0)"
_GROUP = "{groups} g WHERE name = :group AND topic = (SELECT id FROM {topics} WHERE name = :name)"
_PENDING = "FROM {pending} WHERE group_id = g.id AND position > g.done"


def backlog(sql: Sql, topic: bytes, group: bytes) -> Backlog | None:
    """The group's backlog. It is one statement, so that no message is missed as it moves on."""
    found = sql(
        f"""SELECT (SELECT written FROM {{topics}} WHERE id = g.topic) - seen
                + {_OUTBOX_COUNT},
            (SELECT count(*) {_PENDING}), (SELECT count(member) {_PENDING}),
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
    [(unread, unacked, held, age)] = found
    return Backlog(unread + unacked - held, held, age and max(age, 0.0), unacked - held)


def written(sql: Sql, topic: bytes) -> int:
    """How many messages the topic has ever been given."""
    [(count,)] = sql(
        f"""SELECT coalesce((SELECT written FROM {{topics}} WHERE name = :name), 0)
            + {_OUTBOX_COUNT}""",
        name=topic,
    )
    return int(count)


def count_delayed(sql: Sql, topic: bytes) -> int:
    """How many messages have yet to join the topic."""
    [(count,)] = sql(
        f"""SELECT (SELECT count(*) FROM (SELECT due {IN_OUTBOX}) AS waiting WHERE due > 0) + (
                SELECT count(*) FROM {{delayed}}
                WHERE topic = (SELECT id FROM {{topics}} WHERE name = :name)
            )""",
        name=topic,
    )
    return int(count)


def all_groups(sql: Sql) -> dict[str, list[str]]:
    """Every topic with its groups, in order of name."""
    groups: dict[str, list[str]] = {}
    for topic, group in sql(
        """SELECT t.name, g.name FROM {topics} t LEFT JOIN {groups} g ON g.topic = t.id
           UNION SELECT topic, NULL FROM {outbox}"""
    ):
        groups.setdefault(text_of(topic), []).extend([text_of(group)] if group else [])
    return {topic: sorted(groups[topic]) for topic in sorted(groups)}


def delete_group(sql: Sql, topic: bytes, group: bytes) -> None:
    """Forget a group, with its members and what it had not acked."""
    for (found,) in sql(f"SELECT id FROM {_GROUP}", name=topic, group=group):
        sql("DELETE FROM {pending} WHERE group_id = :id", id=found)
        sql("DELETE FROM {members} WHERE group_id = :id", id=found)
        sql("DELETE FROM {groups} WHERE id = :id", id=found)
