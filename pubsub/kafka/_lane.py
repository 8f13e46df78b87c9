"""The records of one key that wait while their partition is read on."""

from collections import deque

from headrace import Message
from headrace.pubsub.kafka._notes import Wait
from headrace.pubsub.kafka._wire import size_of


class Lane:
    """Keeps the first of them in memory. The rest stay in Kafka, to be read a second time.

    Attributes:
        key: Or the offset of a record that waits alone. From a note, None until one is read.
        queue: The records in memory, which take `size` bytes.
        unread: The offset from which the rest begins, if there is any.
        records: How many there are in all, as far as the partition has been read.
        full: Whether a record did not fit, and the queue has not run low since.
        moved_at: When it was made, or its queue last ran low.
        wait: What was handed back with the record at the offset `first`, until that is finished.
    """

    def __init__(self, key: str | int | None, now: float) -> None:
        self.key = key
        self.queue: deque[Message] = deque()
        self.size = self.records = 0
        self.unread: int | None = None
        self.full = False
        self.moved_at = now
        self.first = -1
        self.wait: Wait | None = None

    @property
    def start(self) -> int | None:
        """The offset from which its records wait, or None if none does."""
        return self.queue[0].receipt.offset if self.queue else self.unread

    def add(self, message: Message, capacity: int, *, needed: bool = False) -> bool:
        """Queue the key's next record, if it fits or is `needed` now."""
        if self.size + (size := size_of(message)) > capacity and not needed:
            self.full = True
            return False
        self.queue.append(message)
        self.size += size
        return True

    def put_back(self, messages: list[Message], capacity: int) -> None:
        """Queue copies of records that were given out, ahead of the others."""
        for message in reversed(messages):
            copy = message.copy()
            copy.receipt, copy.published_at = message.receipt, message.published_at
            self.queue.appendleft(copy)
            self.size += size_of(copy)
        self.records += len(messages)
        while self.size > capacity:
            self.size -= size_of(dropped := self.queue.pop())
            self.unread, self.full = dropped.receipt.offset, True

    def pop(self, capacity: int, now: float) -> Message:
        """The first record, with the attempt and the error that it was handed back with."""
        self.size -= size_of(message := self.queue.popleft())
        self.records -= 1
        if 2 * self.size < capacity:
            self.full, self.moved_at = False, now
        if self.wait is not None and message.receipt.offset == self.first:
            message.attempt, _, message.last_error = self.wait
        return message
