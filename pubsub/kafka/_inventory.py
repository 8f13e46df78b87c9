"""What a topic holds, where a group stands in it, and moving the group."""

import math
from collections.abc import AsyncGenerator, Collection
from time import monotonic, time

from headrace import BrokerError, Message
from headrace.backend import Backlog, SeekResult
from headrace.pubsub.kafka import _notes
from headrace.pubsub.kafka._client import Client
from headrace.pubsub.kafka._consumer import Consumer, Want
from headrace.pubsub.kafka._errors import MissingTopicError
from headrace.pubsub.kafka._notes import Note

_PAGE_BYTES = 4 * 1024 * 1024


async def spans(client: Client, topic: str) -> dict[int, range]:
    """Each partition's offsets. A missing topic has no partitions."""
    try:
        numbers = list((await client.call(client.cluster.layout, topic)).leaders)
    except MissingTopicError:
        return {}
    starts = await client.call(client.cluster.starts, topic, numbers)
    ends = await client.call(client.cluster.ends, topic, numbers)
    return {number: range(starts[number], ends[number]) for number in numbers}


async def notes(
    client: Client, topic: str, group: str, numbers: Collection[int]
) -> dict[int, Note]:
    """What the group has committed. A commit that was meant for an earlier topic counts as 0."""
    if not (marks := await client.call(client.cluster.marks, group, topic, numbers)):
        return {}
    topic_id = (await client.call(client.cluster.layout, topic)).topic_id
    read = {number: _notes.read(*mark) for number, mark in marks.items()}
    return {n: Note(0) if note.origin.predates(topic_id) else note for n, note in read.items()}


async def backlog(client: Client, topic: str, group: str, pending: int) -> Backlog | None:
    """The group's backlog. Kafka does not know what is `pending`, so the caller has to."""
    stored = await spans(client, topic)
    if not (committed := await notes(client, topic, group, stored)):
        return None
    left, set_aside, unfinished = {}, 0, {}
    for number, span in stored.items():
        note = committed.get(number, Note(0))
        rest = range(max(note.offset, span.start), span.stop)
        behind = sum(each.records for each in note.behind)
        if (count := min(len(rest) - note.passed(rest) + behind, len(rest))) > 0:
            left[number], unfinished[number] = count, rest
            set_aside += behind
    oldest = await _oldest(client, topic, unfinished) if unfinished else {}
    total = sum(left[number] for number in oldest)  # The others have only markers and aborted ones.
    pending = min(pending, total)
    times = [published_at for published_at in oldest.values() if published_at]
    age = max(time() - min(times), 0.0) if times else None
    return Backlog(total - pending, pending, age, min(set_aside, total - pending))


async def seek(client: Client, topic: str, group: str, time: float, *, dry_run: bool) -> SeekResult:
    """Commit each partition's offset for `time`, with no note. The counts are of offsets."""
    if not dry_run:
        await client.call(client.cluster.provide, topic)
    stored = await spans(client, topic)
    targets = await offsets_at(client, topic, stored, time)
    committed = await notes(client, topic, group, stored)
    repeated = skipped = 0
    for number, span in stored.items():
        note, target = committed.get(number, Note(0)), targets[number]
        offset = min(max(note.offset, span.start), span.stop)
        repeated += max(offset - target, 0) + _finished_in(note, range(target, span.stop))
        skipped += max(target - offset, 0) - _finished_in(note, range(offset, target))
    if not dry_run:
        moved = {number: (offset, "") for number, offset in targets.items()}
        await client.call(client.cluster.overwrite, group, topic, moved)
    return SeekResult(repeated, skipped)


def _finished_in(note: Note, offsets: range) -> int:
    """A note does not say where a waiting key's records lie, so they are taken to be spread out."""
    inside, in_all = note.passed(offsets), note.passed(range(note.end)) or 1
    return max(inside - round(sum(each.records for each in note.behind) * inside / in_all), 0)


async def offsets_at(
    client: Client, topic: str, stored: dict[int, range], time: float
) -> dict[int, int]:
    """In each span, the first offset of that time or later, or else its end."""
    if time <= 0 or math.isinf(time):
        return {number: span.stop if time > 0 else span.start for number, span in stored.items()}
    found = await client.call(client.cluster.offsets_at, topic, stored, time)
    return {n: span.stop if found[n] is None else found[n] for n, span in stored.items()}


async def history(
    client: Client, topic: str, since: float, until: float
) -> AsyncGenerator[list[Message], None]:
    """The records that the topic has now of that period, partition by partition, in pages."""
    stored = await spans(client, topic)
    starts = await offsets_at(client, topic, stored, since)
    ends = await offsets_at(client, topic, stored, until)
    stored = {number: range(starts[number], ends[number]) for number in stored}
    async with Consumer(client, topic).opened() as consumer:
        for number, span in stored.items():
            while span:
                messages, span = await read_page(client, consumer, number, span)
                yield messages


async def _oldest(client: Client, topic: str, spans: dict[int, range]) -> dict[int, float | None]:
    """When the first message of each span was published, if it has a message."""
    times = {}
    async with Consumer(client, topic, fetch_bytes=1).opened() as consumer:  # a batch at a time
        for number, span in spans.items():
            while span and number not in times:
                messages, span = await read_page(client, consumer, number, span)
                if messages:
                    times[number] = messages[0].published_at
    return times


async def read_page(
    client: Client, consumer: Consumer, number: int, span: range, room: int = _PAGE_BYTES
) -> tuple[list[Message], range]:
    """Some of the span's messages, and what is left of it."""
    give_up_at = monotonic() + client.options.timeout
    while not (read := await consumer.read({number: Want(span.start, room)}, room)):
        if monotonic() > give_up_at:
            raise BrokerError(f"Kafka sent no records within {client.options.timeout:g} s")
    messages = [m for page in read[number] for m in page.messages if m.receipt.offset in span]
    return messages, range(read[number][-1].end, span.stop)
