"""Handling only some of a topic's messages."""

import inspect
from collections.abc import Callable, Sequence

from headrace import HandlerFunc, Message
from headrace.lowlevel import check_callable


class Filter:
    """Acks, without a call, each message for which `predicate`, plain or async, is false."""

    def __init__(self, predicate: Callable[[Message], object]) -> None:
        check_callable("predicate", predicate, "message")
        self._predicate = predicate

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        async def filter_(message: Message) -> Sequence[Message]:
            if inspect.isawaitable(wanted := self._predicate(message)):
                wanted = await wanted
            return await handle(message) if wanted else ()

        return filter_
