"""Dropping messages that are too old to matter."""

import time
from collections.abc import Sequence
from datetime import timedelta

from headrace import HandlerFunc, Message
from headrace.lowlevel import check_duration, handler_context


class Expire:
    """Logs and acks, without a call, a message published more than `max_age` seconds ago.

    One whose backend gives no `published_at` is handled.
    """

    def __init__(self, max_age: float | timedelta) -> None:
        self._max_age = check_duration("max_age", max_age)

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        log = handler_context().log

        async def expire(message: Message) -> Sequence[Message]:
            age = 0.0 if message.published_at is None else time.time() - message.published_at
            if age <= self._max_age:
                return await handle(message)
            log.warning("message expired", uuid=message.uuid, age=round(age, 3))
            return ()

        return expire
