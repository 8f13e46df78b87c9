"""One partition's records, from the broker's bytes to the offset that may be committed."""

from collections import deque
from collections.abc import Iterable

from headrace import BrokerError, Message
from headrace.lowlevel import describe
from headrace.pubsub.kafka._batches import Batch, messages_in, split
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
        self._batches: deque[tuple[int, Batch]] = deque()  # each with its first wanted offset
        self._decoded: list[Message] = []
        self._decoded_end = offset

    @property
    def paused(self) -> bool:
        """Whether too many acks wait behind an unfinished record, so that no more may start."""
        return self.watermark.held_back >= MAX_HELD_BACK

    @property
    def ready(self) -> bool:
        """Whether `take` can move on."""
        return bool(self._decoded or self._batches) and not self.paused

    def receive(self, data: bytes, aborted: Iterable[tuple[int, int]] | None) -> None:
        """Buffer what a fetch from `wanted` has returned."""
        for batch in split(data, aborted or ()):
            if batch.end > self.wanted:
                if self._batches and not (batch.data or self._batches[-1][1].data):
                    self._batches.pop()  # Hidden ones count for no bytes, so must not pile up.
                self._batches.append((self.wanted, batch))
                self.buffered += len(batch.data)
                self.wanted = batch.end

    def take(self, limit: int) -> Iterable[Message]:
        """Up to `limit` messages, which are unfinished from now on."""
        decoded = self._decoded
        while self._batches and len(decoded) < limit:
            try:
                self._unpack()
            except BrokerError:
                if not decoded:
                    raise
                break
        taken = {message.receipt.offset: message for message in decoded[:limit]}
        del decoded[:limit]
        position = decoded[0].receipt.offset if decoded else self._decoded_end
        return self.watermark.open(taken, position).values()

    def _unpack(self) -> None:
        wanted, batch = self._batches.popleft()
        self.buffered -= len(batch.data)
        try:
            messages = messages_in(batch, self._topic, self.number)
        except Exception as error:
            # To skip it would lose it. Fetching it again helps if it was harmed on the way.
            self._batches.clear()
            self.buffered, self.wanted = 0, wanted
            raise BrokerError(
                f"the batch before offset {batch.end} in partition {self.number} of "
                f"{self._topic!r} cannot be read: {describe(error)}"
            ) from None
        if messages and messages[0].receipt.offset < wanted:  # Batches come whole.
            messages = [m for m in messages if m.receipt.offset >= wanted]
        self._decoded += messages
        self._decoded_end = batch.end
