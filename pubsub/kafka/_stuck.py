"""The records that were handed back, as the notes beside a group's offsets have them."""

from time import time

from headrace.backend import StuckKey
from headrace.pubsub.kafka import _notes
from headrace.pubsub.kafka._client import Client
from headrace.pubsub.kafka._cluster import Marks
from headrace.pubsub.kafka._consumer import Consumer
from headrace.pubsub.kafka._inventory import read_page, spans

_ACTION = "retry a key, since Kafka lets only its members change a running group"


async def stuck(
    client: Client, topic: str, group: str, key: str | None, limit: int
) -> list[StuckKey]:
    """The first few of each partition. A note has only a key's digest, so each record is read."""
    stored = await spans(client, topic)
    marks = await client.call(client.cluster.marks, group, topic, stored)
    waiting = sorted(
        (rank, number, each.offset, each.records, each.wait)
        for number, mark in marks.items()
        for rank, each in enumerate(_notes.read(*mark).behind)
        if each.wait and each.wait.due and each.offset in stored[number]
        if key is None or each.digest == _notes.digest_of(key)
    )
    keys = []
    async with Consumer(client, topic, fetch_bytes=1).opened() as consumer:  # a batch at a time
        for _, number, offset, records, (attempt, due, error) in waiting[:limit]:
            messages, _ = await read_page(client, consumer, number, range(offset, offset + 1), 1)
            for message in messages:  # none, if compaction has removed it
                each = StuckKey(
                    key=message.key,
                    position=f"{number}-{offset}",
                    age=message.published_at and max(time() - message.published_at, 0.0),
                    due_in=max(due - time(), 0.0),
                    attempts=attempt - 1,
                    error=None if error is None else str(error),
                    behind=records - 1,
                )
                keys.append(each)
    return sorted(keys, key=lambda each: -(each.age or 0))


async def retry_now(client: Client, topic: str, group: str, position: str) -> bool:
    """Rewrite the note that has the record. Kafka allows that only while the group is stopped."""
    marks = await client.call(client.cluster.marks, group, topic, await spans(client, topic))
    for number, (offset, text) in marks.items():
        note = _notes.read(offset, text)
        for index, each in enumerate(note.behind):
            if each.wait and f"{number}-{each.offset}" == position:
                # A second early, since a note rounds times up.
                note.behind[index] = each._replace(wait=each.wait._replace(due=time() - 1))
                changed: Marks = {number: (offset, _notes.write(offset, note)[0])}
                await client.call(client.cluster.overwrite, group, topic, changed, _ACTION)
                return True
    return False
