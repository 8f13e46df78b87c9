"""Running a plain `def` in a thread."""

import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.to_thread

from headrace._context import current_context
from headrace._errors import describe

_POLL_INTERVAL = 0.005


def in_threads(func: Callable[..., Any], limit: int) -> Callable[..., Awaitable[Any]]:
    """`func` as an async function, with up to `limit` threads of its own.

    A thread cannot be cancelled, so a cancelled call waits for it: otherwise the next message of
    its key would run beside it. Only a close that is out of time abandons it.
    """
    limiter = anyio.CapacityLimiter(limit)

    async def call(*args: object, **kwargs: object) -> Any:
        running = threading.Lock()
        cancelled, cancellation = False, anyio.get_cancelled_exc_class()

        def run() -> tuple[Any]:  # Boxed, since trio refuses a coroutine as a thread's result.
            with running:
                try:
                    return (None if cancelled else func(*args, **kwargs),)
                except BaseException as error:
                    # A future refuses to carry StopIteration, and SystemExit ends only a thread.
                    if isinstance(error, Exception) and not isinstance(error, StopIteration):
                        raise
                    if isinstance(error, cancellation):  # from `anyio.from_thread`
                        raise
                    raise RuntimeError(f"the function raised {describe(error)}") from error

        try:
            (result,) = await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=limiter)
        except cancellation:
            cancelled = True
            with anyio.CancelScope(shield=True), current_context().overdue.scope():
                while running.locked():
                    await anyio.sleep(_POLL_INTERVAL)
            raise
        # A lambda or a decorator may have hidden an async function.
        return await result if inspect.isawaitable(result) else result

    return call
