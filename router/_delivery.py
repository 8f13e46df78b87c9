"""A fetched message's stay in this process, over all its attempts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from headrace._lanes import Ticket
from headrace._message import Message

if TYPE_CHECKING:
    from headrace._flow import Flow

_received = Message.received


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
        self.current = message = _received(
            record.payload,
            uuid=record._uuid or record.uuid,
            metadata=record.metadata.copy() if record.metadata else None,
            key=record.key,
            receipt=record.receipt,
            published_at=record.published_at,
            deliveries=record.deliveries,
        )
        self.started = True
        message._delivery = self
        if self.failures:
            message.attempt = self.failures + 1
            message.last_error = self.last_error
        return message
