"""What the backends that can delay have in common."""

import math
from datetime import UTC, datetime

from headrace import ArgumentError, Message
from headrace.lowlevel import check_name


def is_delayed(message: Message) -> bool:
    """Whether the message is to join its topic later."""
    return message.delay is not None or message.deliver_at is not None


def due_time(message: Message, now: float) -> float:
    """When a delayed message is due, in epoch seconds. A time in the past is `now`."""
    if message.deliver_at is not None:
        return max(message.deliver_at.timestamp(), now)
    return now + (message.delay or 0.0)


def with_delay_keys(message: Message, now: float) -> Message:
    """A copy with the metadata by which Go's Watermill describes a delay."""
    due, copy = due_time(message, now), message.copy()
    until = datetime.fromtimestamp(math.ceil(due), UTC)
    copy.metadata["_watermill_delayed_until"] = f"{until:%Y-%m-%dT%H:%M:%SZ}"
    copy.metadata["_watermill_delayed_for"] = f"{due - now:.3f}".rstrip("0").rstrip(".") + "s"
    return copy


def check_cancel(uuid: str | None, timer: str | None) -> None:
    """Require the arguments of `cancel_delayed`: a uuid or a timer."""
    if (uuid is None) == (timer is None):
        raise ArgumentError("cancel_delayed takes a uuid or a timer=, and not both")
    check_name("uuid" if timer is None else "timer", uuid if timer is None else timer)
