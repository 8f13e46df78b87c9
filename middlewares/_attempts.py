"""What middleware asks about the attempt in hand."""

from headrace import Message, RetryLater


def is_undecided(message: Message) -> bool:
    """Whether the message is still this call's to settle: not acked, nacked or withdrawn."""
    return message._acked is None and not _is_withdrawn(message)


def stop_if_withdrawn(message: Message) -> None:
    """End the attempt if the message has passed to another consumer, as it can in any wait."""
    if _is_withdrawn(message):
        raise RetryLater(0)


def _is_withdrawn(message: Message) -> bool:
    return message._delivery is not None and message._delivery.record._withdrawn
