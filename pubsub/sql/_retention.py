"""The step that deletes a topic's old messages."""

import math
from collections.abc import AsyncIterator
from datetime import datetime
from itertools import accumulate, takewhile
from typing import cast

from headrace import Message
from headrace.backend import ReadsHistory, decode_text, encode_text
from headrace.pubsub._poison import POISONED, RESOLVED, spare_poison
from headrace.pubsub.sql import _log
from headrace.pubsub.sql._driver import Sql
from headrace.pubsub.sql._seeking import last_before
from headrace.pubsub.sql._transactions import run_here

_MOST_ROWS = 5000
_MOST_BYTES = 16 * 1024 * 1024

_SPAN = "FROM {messages} WHERE topic = :topic AND position > :after AND position <= :last"


def trim(sql: Sql, name: bytes, retention: float) -> bool:
    """Delete a batch of the old messages that nobody needs. Returns whether more may be left."""
    topic, trimmed, written = _log.lock_topic(sql, name)  # or a new group could start among them
    [(done, cutoff)] = sql(
        "SELECT min(done), :now - :retention FROM {groups} WHERE topic = :topic",
        topic=topic,
        retention=retention,
    )
    acked = written if done is None else done
    # A message that is older than an old one is old too, even if a clock ran ahead at its time.
    rows = sql(
        f"""SELECT position, published_at, size {_SPAN} ORDER BY position""",
        topic=topic,
        after=trimmed,
        last=min(acked, trimmed + _MOST_ROWS),
    )
    while rows and rows[-1][1] > cutoff:
        rows.pop()
    before = accumulate((size for _, _, size in rows), initial=0)
    batch = [row for row, size in zip(rows, before, strict=False) if size < _MOST_BYTES]
    if batch and _concerns_poison(sql, name, topic, trimmed, batch[-1][0]):
        history = cast(ReadsHistory, _History(sql, name, batch[-1][0]))
        end = math.nextafter(max(published_at for _, published_at, _ in batch), math.inf)
        if (spared := run_here(spare_poison(history, decode_text(name), end))) < end:
            rows = batch = list(takewhile(lambda row: row[1] < spared, batch))
    if batch:
        sql(f"DELETE {_SPAN}", topic=topic, after=trimmed, last=(last := batch[-1][0]))
        sql("UPDATE {topics} SET trimmed = :last WHERE id = :topic", topic=topic, last=last)
    return len(batch) < len(rows) or len(batch) == _MOST_ROWS


def _concerns_poison(sql: Sql, name: bytes, topic: int, after: int, last: int) -> bool:
    if name.endswith(RESOLVED.encode()):
        return True
    query = f"SELECT metadata {_SPAN} AND length(metadata) > {len(POISONED)}"
    found, wanted = sql(query, topic=topic, after=after, last=last), POISONED.encode()
    return any(wanted in metadata for (metadata,) in found)


class _History:
    """What `spare_poison` reads, within the step. The topic that is trimmed ends at `last`."""

    def __init__(self, sql: Sql, name: bytes, last: int) -> None:
        self._sql = sql
        self._ends = {name: last}

    async def history(
        self, topic: str, *, until: datetime | None = None
    ) -> AsyncIterator[list[Message]]:
        sql, name = self._sql, encode_text(topic)
        topic_id, seen, *_ = _log.find(sql, name) or (0, 0)
        time = until.timestamp() + 1 if until else math.inf  # A datetime rounds.
        end = self._ends.get(name) or last_before(sql, name, time)
        while seen < end:
            last = min(seen + _log.BATCH_ROWS, end)
            yield (messages := _log.read_range(sql, topic_id, seen, last))
            seen = messages[-1].receipt if messages else last

    def position_of(self, message: Message) -> str:
        return str(message.receipt)
