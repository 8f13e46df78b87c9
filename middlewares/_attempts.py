"""What middleware asks about the current attempt."""

from headrace import Message, RetryLater
from headrace.lowlevel import delivery_of


def is_undecided(message: Message, acked_before: bool | None = None) -> bool:
    """Whether the message has not been acked, nacked or withdrawn since it was `acked_before`.

    An ack from further out, as by `InstantAck`, does not mean that the function has finished.
    """
    return message.acked is acked_before and not message.withdrawn


def stop_if_withdrawn(message: Message) -> None:
    """End the attempt if the message has passed to another consumer, as it can in any wait."""
    if message.withdrawn:
        raise RetryLater(0)


def keep_here(message: Message) -> None:
    """If this attempt fails, have the message wait for the next in this process."""
    if (delivery := delivery_of(message)) is not None:
        delivery.stays = True
