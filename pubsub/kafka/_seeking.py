"""Starting a private reader, or a group, at a time."""

from headrace.backend import SeekResult, Start
from headrace.lowlevel import Log
from headrace.pubsub.kafka import _notes
from headrace.pubsub.kafka._client import Client
from headrace.pubsub.kafka._inventory import offsets_at, spans
from headrace.pubsub.kafka._reader import Reader


class ReaderSince(Reader):
    """A private reader that begins at a time."""

    def __init__(self, client: Client, topic: str, log: Log, since: float) -> None:
        super().__init__(client, topic, log)
        self._since = since

    async def _prepare(self, start: Start | None) -> None:
        await super()._prepare(start)
        stored = await spans(self._client, self._topic)
        offsets = await offsets_at(self._client, self._topic, stored, self._since)
        for number, partition in list(self._partitions.items()):
            self._replace(partition, offsets.get(number, 0))


async def seek(client: Client, topic: str, group: str, time: float, *, dry_run: bool) -> SeekResult:
    """Commit each partition's offset for `time`, with no note. The counts are of offsets."""
    if not dry_run:
        await client.call(client.cluster.provide, topic)
    stored = await spans(client, topic)
    targets = await offsets_at(client, topic, stored, time)
    marks = await client.call(client.cluster.marks, group, topic, stored)
    repeated = skipped = 0
    for number, span in stored.items():
        offset, text = marks.get(number, (span.start, ""))
        note, target = _notes.read(offset, text), targets[number]
        offset = min(max(offset, span.start), span.stop)
        repeated += max(offset - target, 0) + _finished_in(note, range(target, span.stop))
        skipped += max(target - offset, 0) - _finished_in(note, range(offset, target))
    if not dry_run:
        moved = {number: (offset, "") for number, offset in targets.items()}
        await client.call(client.cluster.overwrite, group, topic, moved)
    return SeekResult(repeated, skipped)


def _finished_in(note: _notes.Note, offsets: range) -> int:
    """A note does not say where a waiting key's records lie, so they are taken to be spread out."""
    if not (noted := sum(map(len, note.finished))):
        return 0
    inside = sum(
        len(range(max(run.start, offsets.start), min(run.stop, offsets.stop)))
        for run in note.finished
    )
    return max(inside - round(sum(each.records for each in note.behind) * inside / noted), 0)
