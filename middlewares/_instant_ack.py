"""Acking before the call."""

from collections.abc import Sequence

from headrace import HandlerFunc, Message


class InstantAck:
    """Acks each message before its call, and so gives up redelivery and order by key.

    A call that fails, or that a crash cuts short, is not repeated.
    """

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        async def instant_ack(message: Message) -> Sequence[Message]:
            message.ack()
            return await handle(message)

        return instant_ack
