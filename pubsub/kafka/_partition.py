"""One partition's records, from the broker's bytes to the offset that may be committed."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from headrace import BrokerError, Message
from headrace._errors import describe
from headrace.pubsub.kafka import _wire
from headrace.pubsub.kafka._batches import Batch, records_in, split
from headrace.pubsub.kafka._watermark import Watermark

MAX_HELD_BACK = 10_000


class Partition:
    """Buffers fetched batches, and decodes them only as they are asked for.

    Attributes:
        wanted: The offset to fetch next.
        buffered: The bytes of the batches that wait here.
    """

    def __init__(self, topic: str, number: int, offset: int, note: str = "") -> None:
        self.number = number
        self.watermark: Watermark[Message] = Watermark(offset, note)
        self.wanted = offset
        self.buffered = 0
        self._topic = topic
        self._batches: deque[Batch] = deque()
        self._records: list[Any] = []
        self._records_end = offset

    @property
    def paused(self) -> bool:
        """Whether too many acks wait behind an unfinished record, so that no more may start."""
        return self.watermark.held_back >= MAX_HELD_BACK

    @property
    def ready(self) -> bool:
        """Whether `take` can move on."""
        return bool(self._records or self._batches) and not self.paused

    def receive(self, data: bytes, aborted: Iterable[tuple[int, int]] | None) -> None:
        """Buffer what a fetch from `wanted` has returned."""
        for batch in split(data, aborted or ()):
            if batch.end > self.wanted:
                if self._batches and not (batch.data or self._batches[-1].data):
                    self._batches.pop()  # Hidden ones count for no bytes, so must not pile up.
                self._batches.append(batch)
                self.buffered += len(batch.data)
                self.wanted = batch.end

    def take(self, limit: int) -> Iterable[Message]:
        """Up to `limit` messages, which are unfinished from now on."""
        records = self._records
        while self._batches and len(records) < limit:
            try:
                self._unpack()
            except BrokerError:
                if not records:
                    raise
                break
        taken, self._records = records[:limit], records[limit:]
        position = self._records[0].offset if self._records else self._records_end
        return self.watermark.open(_wire.decode(self._topic, self.number, taken), position).values()

    def _unpack(self) -> None:
        batch = self._batches[0]
        try:
            records = records_in(batch)
        except Exception as error:
            # To skip it would lose it. Fetching it again helps if it was harmed on the way.
            self._batches.clear()
            self.buffered, self.wanted = 0, self._records_end
            raise BrokerError(
                f"the batch before offset {batch.end} in partition {self.number} of "
                f"{self._topic!r} cannot be read: {describe(error)}"
            ) from None
        if records and records[0].offset < self._records_end:  # A fetch returns whole batches.
            records = [record for record in records if record.offset >= self._records_end]
        self._records += records
        self._records_end = batch.end
        self.buffered -= len(self._batches.popleft().data)
