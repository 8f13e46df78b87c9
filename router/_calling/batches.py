"""Calling a function with many messages at once."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio
from structlog.contextvars import unbind_contextvars

from headrace._call import running_message
from headrace._calling.function import Function
from headrace._calling.wrapper import Wrapper
from headrace._checks import check_count, check_seconds
from headrace._context import Context, current_context
from headrace._errors import HeadraceError, RetryLater
from headrace._loops import Notifier
from headrace._message import Message
from headrace._tasks import CatchUnexpectedCancel, background

_UNLIMITED = 10_000  # threads; a handler's concurrency limits how many batches run


def in_batches(
    func: Callable[..., Any], size: int = 100, wait: float = 1.0
) -> Callable[[Message], Awaitable[Any]]:
    """A handler function that gathers messages and calls `func` with a list of them.

    A batch goes when it has `size` messages, `wait` seconds after its first, or at a close.
    Middleware, acks and retries stay per message. `concurrency` counts messages and defaults to
    `size`, and keys are ignored unless the handler is given `order_by`.

    Args:
        func: Takes a `list[T]`, for any `T` that a handler can take. It returns None, or one
            result for each input; a result that is an exception fails that input alone.
        size: The most messages in a batch.
        wait: The longest that a message waits for others.
    """
    check_seconds("wait", wait, allow_zero=True)
    return _InBatches(Function(func, reads="batch"), check_count("size", size), wait)


class _Batch:
    def __init__(self) -> None:
        self.inputs: dict[Message, object] = {}
        self.results: dict[Message, object] | None = None
        self.started = False
        self.cancelled = 0
        self.changed = Notifier()
        self.filled = anyio.Event()
        self.scope = anyio.CancelScope()


class _InBatches(Wrapper):
    def __init__(self, function: Function, size: int, wait: float) -> None:
        self.handler_defaults = {"concurrency": size, "order_by": None}
        self.handler_functions = [function]
        self._function = function
        self._size = size
        self._wait = wait
        self._gathering: dict[Context, _Batch] = {}

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        self._caller = self._function.caller(threads=_UNLIMITED)
        async with background() as self._tasks:
            yield

    async def __call__(self, message: Message) -> Any:
        self._require_entered()
        if self._function._skips(message):
            return None
        value = self._function.decode(message)
        context = current_context()
        if (batch := self._gathering.get(context)) is None:
            batch = self._gathering[context] = _Batch()
            # In a task of its own, so that one member's timeout does not fail the others.
            self._tasks.start_soon(self._gather_and_call, batch, context)
        batch.inputs[message] = value
        # No more can come when every worker is waiting here.
        if len(batch.inputs) >= min(self._size, context.concurrency):
            self._close(batch, context)
        try:
            await batch.changed.until(lambda: batch.results is not None)
        except anyio.get_cancelled_exc_class():
            await self._leave(batch, message, context)
            raise
        assert batch.results is not None
        if isinstance(result := batch.results[message], _Failure):
            raise result.error.with_traceback(result.traceback)
        return result

    def _close(self, batch: _Batch, context: Context) -> None:
        if self._gathering.get(context) is batch:
            del self._gathering[context]
        batch.filled.set()

    async def _leave(self, batch: _Batch, message: Message, context: Context) -> None:
        if not batch.started:
            del batch.inputs[message]
            return
        batch.cancelled += 1
        if batch.cancelled == len(batch.inputs):
            batch.scope.cancel()
        # The function is still at work on this message, so it must not come back yet.
        with anyio.CancelScope(shield=True), context.overdue.scope():
            await batch.changed.until(lambda: batch.results is not None)

    async def _gather_and_call(self, batch: _Batch, context: Context) -> None:
        unbind_contextvars("uuid")
        running_message.set(None)
        results: Sequence[object] = ()
        try:
            with context.closing.scope(), anyio.move_on_after(self._wait):
                await batch.filled.wait()
            self._close(batch, context)
            batch.started = True
            with batch.scope:
                results = await self._call(list(batch.inputs.values())) if batch.inputs else ()
        finally:
            results = results or [_Failure(RetryLater(0))] * len(batch.inputs)
            batch.results = dict(zip(batch.inputs, results, strict=True))
            batch.changed.notify()

    async def _call(self, values: list[object]) -> Sequence[object]:
        try:
            with CatchUnexpectedCancel():
                results = await self._caller(values, None, None)
            if results is None:
                return [None] * len(values)
            if not isinstance(results, list | tuple) or len(results) != len(values):
                raise HeadraceError(
                    f"{self._function.name} was given {len(values)} inputs: it must return None, "
                    "or a list with one result for each"
                )
        except Exception as error:
            results = [error] * len(values)
        return [_Failure(r) if isinstance(r, Exception) else r for r in results]


class _Failure:
    """An error that many inputs may raise, each with the traceback that it began with."""

    def __init__(self, error: Exception) -> None:
        self.error = error
        self.traceback = error.__traceback__
