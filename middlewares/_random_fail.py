"""For tests: failing by chance."""

import random
from collections.abc import Sequence

from headrace import ArgumentError, HandlerFunc, HeadraceError, Message


class RandomFail:
    """Fails the share `rate` of calls, from 0 to 1, before they reach the function.

    It draws from the `random` module, so `random.seed` applies.
    """

    def __init__(self, rate: float) -> None:
        if not isinstance(rate, int | float) or not 0 <= rate <= 1:
            raise ArgumentError(f"rate must be a number from 0 to 1, not {rate!r}")
        self._rate = rate

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        async def random_fail(message: Message) -> Sequence[Message]:
            if random.random() < self._rate:
                raise HeadraceError("RandomFail chose this call")
            return await handle(message)

        return random_fail
