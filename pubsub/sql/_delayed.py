"""Steps on the messages that have yet to join their topic. A change needs that topic's lock."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from hashlib import sha256
from itertools import accumulate

from headrace import ArgumentError, Message
from headrace.backend import decode_text, encode_text
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._released import for_digest
from headrace.pubsub.sql._rows import COLUMNS, WIDTH, stored_texts, texts_of

DUE = "FROM {delayed} d WHERE d.topic = :topic AND d.due <= :now ORDER BY d.due, d.id"

_CANCELLED = -1.0  # the `due` of an outbox row that only cancels
_PAGE_BYTES = 8 * 1024 * 1024


def with_due_times(sql: Sql, rows: Sequence[Row]) -> list[Row]:
    """The values of `COLUMNS`, `due` and `timer`. `due` is 0 for a message that is not delayed."""
    [(now,)] = sql("SELECT :now")

    def timing(wait: float = 0.0, is_time: bool = True, timer: bytes | None = None) -> Row:
        return wait if is_time else float(now + wait), timer

    return [(*row[:WIDTH], *timing(*row[WIDTH:])) for row in rows]


def cancellation(uuid: str | None, timer: str | None) -> Row:
    """A row for the outbox, in the form that `rows_of` gives, which cancels on its way out."""
    return 0, *stored_texts(uuid or "", "", {}), b"", _CANCELLED, True, timer and encode_text(timer)


def take_in(sql: Sql, topic: int, ids: list[int]) -> None:
    """Move rows here from the outbox. Each replaces any earlier one of its timer, or else uuid."""
    taken = sql(
        f"""DELETE FROM {{outbox}} WHERE id = ANY(:ids)
            RETURNING id, due, published_at, timer, {COLUMNS}""",
        ids=ids,
    )
    rows: dict[bytes, Row] = {}
    replaced: set[bytes] = set()
    cancelled: dict[bytes, int] = {}  # each digest, with the id of its last cancellation
    for row_id, due, published_at, timer, *columns in sorted(taken):
        of_uuid = _uuid_digest(topic, texts_of(*columns[1:4])[0])
        replaced.add(digest := _timer_digest(topic, timer) if timer else of_uuid)
        rows.pop(digest, None)
        if due == _CANCELLED:
            cancelled[digest] = row_id
        else:
            rows[digest] = (
                row_id,
                digest,
                timer and of_uuid,
                timer,
                max(due, published_at),
                *columns,
            )
    _delete(sql, "digest", list(replaced))
    _delete(sql, "uuid_digest", list(cancelled))
    kept = [
        row[1:] for row in rows.values() if row[2] not in cancelled or cancelled[row[2]] < row[0]
    ]
    sql.insert("delayed", f"digest, uuid_digest, timer, due, {COLUMNS}", kept, topic=topic)


def cancel(sql: Sql, topic: int, uuid: str | None, timer: str | None) -> bool:
    """Drop the timer's message, or all with the uuid, and say whether there was one."""
    if timer is not None:
        return bool(_delete(sql, "digest", [_timer_digest(topic, encode_text(timer))]))
    digests = [_uuid_digest(topic, uuid or "")]
    return bool(_delete(sql, "digest", digests) + _delete(sql, "uuid_digest", digests))


def place_of(cursor: str | None) -> tuple[float, int]:
    """The due time and the id that the receipt of a listed message stands for."""
    if cursor is None:
        return 0.0, 0
    if not (found := re.fullmatch(r"([0-9]{1,12}\.[0-9]+)/(-?[0-9]{1,18})", str(cursor))):
        raise ArgumentError("after must be the receipt of a message that list_delayed gave")
    return float(found[1]), int(found[2])


def page(sql: Sql, name: bytes, after: tuple[float, int], limit: int) -> list[Message]:
    """The topic's next messages, soonest first."""
    sizes = sql(
        """SELECT id, size FROM {delayed} WHERE topic = (SELECT id FROM {topics} WHERE name = :name)
           AND (due, id) > (:due, :id) ORDER BY due, id LIMIT :most""",
        name=name,
        due=after[0],
        id=after[1],
        most=limit,
    )
    before = accumulate((size for _, size in sizes), initial=0)
    ids = [row[0] for row, size in zip(sizes, before, strict=False) if size < _PAGE_BYTES]
    query = f"SELECT due, id, timer, {COLUMNS} FROM {{delayed}} WHERE id = ANY(:ids)"
    messages = []
    for due, row_id, timer, _, *texts, payload in sorted(sql(query, ids=ids)):
        uuid, key, metadata = texts_of(*texts)
        message = Message.received(payload, uuid=uuid, metadata=metadata, key=key)
        message.receipt, message.timer = f"{due!r}/{row_id}", timer and decode_text(timer)
        message.deliver_at = datetime.fromtimestamp(due, UTC)
        messages.append(message)
    # Only an empty page may end a listing, and these may all have come due between the two reads.
    return messages or (page(sql, name, after, limit) if ids else [])


def _delete(sql: Sql, column: str, digests: list[bytes]) -> int:
    statement = f"DELETE FROM {{delayed}} WHERE {column} = ANY_BYTES(:digests) RETURNING 1"
    return len(sql(statement, digests=digests)) if digests else 0


def _uuid_digest(topic: int, uuid: str) -> bytes:
    """A uuid may be too long to index."""
    return sha256(b"%d %b" % (topic, for_digest(uuid))).digest()


def _timer_digest(topic: int, timer: bytes) -> bytes:
    return sha256(b"timer %d %b" % (topic, timer)).digest()
