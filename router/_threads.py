"""Running a plain `def` in a thread."""

import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.to_thread

from headrace._context import handler_context

_POLL_INTERVAL = 0.005


def in_threads(func: Callable[..., Any], limit: int) -> Callable[..., Awaitable[Any]]:
    """`func` as an async function, with up to `limit` threads of its own.

    A thread cannot be cancelled, so a cancelled call waits for it: otherwise the next message of
    its key would run beside it. Only a close that is out of time abandons it.
    """
    limiter = anyio.CapacityLimiter(limit)

    async def call(*args: object) -> Any:
        running = threading.Lock()
        cancelled = False

        def run() -> tuple[Any]:  # Boxed, since trio refuses a coroutine as a thread's result.
            with running:
                try:
                    return (None if cancelled else func(*args),)
                except StopIteration as error:  # An asyncio future refuses to carry one.
                    raise RuntimeError("the function raised StopIteration") from error

        try:
            (result,) = await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=limiter)
        except anyio.get_cancelled_exc_class():
            cancelled = True
            with anyio.CancelScope(shield=True), handler_context().overdue.scope():
                while running.locked():
                    await anyio.sleep(_POLL_INTERVAL)
            raise
        # A lambda or a decorator may have hidden an async function.
        return await result if inspect.isawaitable(result) else result

    return call
