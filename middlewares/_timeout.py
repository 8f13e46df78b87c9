"""Cancelling a call that takes too long."""

from collections.abc import Callable, Sequence

import anyio

from headrace import HandlerFunc, HeadraceError, Message
from headrace.lowlevel import check_seconds
from headrace.middlewares._callbacks import Hook


class CallTimeoutError(HeadraceError, TimeoutError):
    """A call was cancelled by a `Timeout`."""


class Timeout:
    """Cancels a call after `seconds`, and fails it with a `TimeoutError`.

    A thread cannot be cancelled: a plain `def` fails only once it has returned.

    Args:
        seconds: The time allowed for the function, and for the middleware inside this one.
        on_timeout: Called with the message, after the call has ended.
    """

    def __init__(
        self, seconds: float, *, on_timeout: Callable[[Message], object] | None = None
    ) -> None:
        self._seconds = check_seconds("seconds", seconds)
        self._on_timeout = Hook("on_timeout", on_timeout, "message")

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        async def timeout(message: Message) -> Sequence[Message]:
            with anyio.move_on_after(self._seconds):
                return await handle(message)
            await self._on_timeout(message)
            raise CallTimeoutError(f"the call did not finish within {self._seconds:g} s")

        return timeout
