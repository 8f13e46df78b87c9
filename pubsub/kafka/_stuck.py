"""The records that were handed back, as the notes beside a group's offsets have them.

Kafka lets only its members change a running group. So a retry is asked for by committing the
record's offset in a second group, the mailbox, which has no members. The partition's owner answers
there, and whoever asked then deletes the mailbox.
"""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic, time

import anyio

from headrace import BrokerError, LifecycleError
from headrace.backend import StuckKey
from headrace.lowlevel import Notifier
from headrace.pubsub.kafka import _notes
from headrace.pubsub.kafka._client import Client
from headrace.pubsub.kafka._consumer import Consumer
from headrace.pubsub.kafka._inventory import notes, read_page, spans
from headrace.pubsub.kafka._partition import Partition

_MAILBOX = ".headrace-retry"
_ASKED, _DONE = "headrace-retry/1 asked", "headrace-retry/1 done"
_LOOK_INTERVAL, _REST_AFTER_ERROR = 1.0, 30.0


async def stuck(
    client: Client, topic: str, group: str, key: str | None, limit: int
) -> list[StuckKey]:
    """The first few of each partition. A note has only a key's digest, so each record is read."""
    stored = await spans(client, topic)
    committed = await notes(client, topic, group, stored)
    waiting = sorted(
        (rank, number, each.offset, each.records, each.wait)
        for number, note in committed.items()
        for rank, each in enumerate(note.behind)
        if each.wait and each.offset in stored[number]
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
    """Rewrite the note that has the record, or have the member that owns the note do so."""
    marks = await client.call(client.cluster.marks, group, topic, await spans(client, topic))
    for number, (offset, text) in marks.items():
        note = _notes.read(offset, text)
        behind = list(note.behind)
        for index, each in enumerate(behind):
            if each.wait and f"{number}-{each.offset}" == position:
                behind[index] = each._replace(wait=each.wait._replace(due=0))
                changed = {number: (offset, _notes.write(note._replace(behind=behind)))}
                try:
                    await client.call(client.cluster.overwrite, group, topic, changed)
                except LifecycleError:
                    await _ask(client, topic, group, number, each.offset, each.wait.due)
                return True
    return False


async def answer_retries(
    client: Client,
    topic: str,
    group: str,
    partitions: dict[int, Partition],
    handed_back: Notifier,
    wake: Callable[[], None],
) -> None:
    """As a member, look for requests for as long as any of its keys waits."""
    call, cluster, mailbox = client.call, client.cluster, group + _MAILBOX

    def sleeping() -> list[int]:
        return [n for n, p in partitions.items() if p.lanes and p.has_sleepers(time())]

    while True:
        await handed_back.until(sleeping)
        await anyio.sleep(_LOOK_INTERVAL)
        try:
            requests = await call(cluster.marks, mailbox, topic, sleeping())
            for number, (offset, text) in requests.items():
                if text == _ASKED:
                    partitions[number].make_due(offset, time())
                    wake()
                    await call(cluster.overwrite, mailbox, topic, {number: (offset, _DONE)})
        except (BrokerError, LifecycleError):  # An ACL may forbid it, and nothing else needs it.
            await anyio.sleep(_REST_AFTER_ERROR)


async def _ask(client: Client, topic: str, group: str, number: int, at: int, due: float) -> None:
    call, cluster, mailbox = client.call, client.cluster, group + _MAILBOX
    give_up_at = monotonic() + client.options.timeout + _LOOK_INTERVAL
    await call(cluster.overwrite, mailbox, topic, {number: (at, _ASKED)})
    try:
        while time() + _LOOK_INTERVAL < due:
            if await call(cluster.marks, mailbox, topic, [number]) == {number: (at, _DONE)}:
                return
            if monotonic() > give_up_at:
                raise BrokerError(
                    f"no member of group {group!r} answered the request to retry: try again, and "
                    f"check that they may use the group {mailbox!r}"
                )
            await anyio.sleep(_LOOK_INTERVAL / 5)
    finally:
        with suppress(BrokerError):  # Kafka forgets it in the end.
            await call(cluster.delete_group, mailbox, topic)
