"""Cancelling a call that takes too long."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from time import monotonic

import anyio

from headrace import HandlerFunc, HeadraceError, Message
from headrace.lowlevel import check_duration, handler_context
from headrace.middlewares._callbacks import Hook

_SHORTEST_SWEPT = 1.0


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
        self, seconds: float | timedelta, *, on_timeout: Callable[[Message], object] | None = None
    ) -> None:
        self._seconds = check_duration("seconds", seconds)
        self._on_timeout = Hook("on_timeout", on_timeout, "message")

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        seconds, context = self._seconds, handler_context()
        new_scope = type(anyio.CancelScope()) if context.subscriber else anyio.CancelScope
        # A timer costs as much as a quick call, so only calls that last get one.
        untimed: dict[anyio.CancelScope, float] = {}
        can_add_loop = context.subscriber is not None and context.subscription is None
        is_swept = can_add_loop and seconds >= _SHORTEST_SWEPT

        async def set_timers() -> None:
            while True:
                await anyio.sleep(seconds / 2)
                while untimed:
                    scope, began = untimed.popitem()
                    scope.deadline = anyio.current_time() + began + seconds - monotonic()

        async def timeout(message: Message) -> Sequence[Message]:
            with new_scope() as scope:
                if is_swept:
                    untimed[scope] = monotonic()
                else:
                    scope.deadline = anyio.current_time() + seconds
                try:
                    return await handle(message)
                finally:
                    untimed.pop(scope, None)
            await self._on_timeout(message)
            raise CallTimeoutError(f"the call did not finish within {seconds:g} s")

        if is_swept:
            context.loops.append(set_timers)
        return timeout
