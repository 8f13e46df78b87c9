"""A fetched message's stay in this process, over all its attempts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from headrace._lanes import Ticket
from headrace._message import Message

if TYPE_CHECKING:
    from headrace._flow import Flow


class Delivery(Ticket):
    """Keeps the backend's message untouched, and makes a fresh copy of it for each attempt.

    Attributes:
        record: The message as it was fetched. The backend gets it back in `commit`.
        current: The attempt that has not been settled yet, if any.
        started: Whether an attempt is under way or has been acked.
        held: Whether it still counts against the window as unacked.
        backing_off: Whether it waits out a delay before its next attempt.
        retries: How many calls a `Retry` has repeated in place.
        poisoned: Whether a `PoisonQueue` has taken it.
    """

    __slots__ = (
        "flow",
        "record",
        "size",
        "current",
        "started",
        "held",
        "backing_off",
        "failures",
        "last_error",
        "retries",
        "poisoned",
    )

    def __init__(self, flow: Flow, record: Message) -> None:
        self.flow = flow
        self.record = record
        self.size = len(record.payload)
        if record.metadata:
            self.size += sum(map(len, record.metadata.values()))
        self.current: Message | None = None
        self.started = self.backing_off = self.poisoned = False
        self.held = True
        self.failures = self.retries = 0
        self.last_error: Exception | None = None
        record._delivery = self

    def begin_attempt(self) -> Message:
        """The message that the next call gets."""
        record = self.record
        self.current = message = record._copy_as(record._uuid or record.uuid)
        self.started = True
        message._delivery = self
        message.receipt = record.receipt
        message.published_at = record.published_at
        message.deliveries = record.deliveries
        if self.failures:
            message.attempt = self.failures + 1
            message.last_error = self.last_error
        return message
