"""For tests: handling every message twice."""

from collections.abc import Sequence

from headrace import HandlerFunc, Message


class Duplicator:
    """Makes each call twice and publishes both results, to show whether a handler is idempotent."""

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        async def duplicator(message: Message) -> Sequence[Message]:
            return [*await handle(message), *await handle(message)]

        return duplicator
