"""What middleware asks about the attempt in hand."""

from headrace import Message


def is_undecided(message: Message) -> bool:
    """Whether the message is still this call's to settle: not acked, nacked or withdrawn."""
    return message._acked is None and not is_withdrawn(message)


def is_withdrawn(message: Message) -> bool:
    """Whether the message has passed to another consumer, as can happen during any wait."""
    return message._delivery is not None and message._delivery.record._withdrawn
