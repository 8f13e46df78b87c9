"""Calling a function with many messages at once."""

import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from time import time
from typing import Any, cast

import anyio
from structlog.contextvars import unbind_contextvars

from headrace._call import running_message
from headrace._calling.function import Function
from headrace._calling.wrapper import WrappedFunction
from headrace._checks import check_count, check_duration
from headrace._context import Context, current_context
from headrace._engine.early_starts import OutOfTurn
from headrace._engine.held import EarlyStart, Held
from headrace._errors import HeadraceError, Reject, RetryLater
from headrace._loops import EventLoop, Signal
from headrace._message import Message
from headrace._tasks import as_failure, background, is_cancelled

_QUIET = 0.025
_WAKE_AT_ONCE = 16
_UNLIMITED = 10_000  # threads; a handler's concurrency limits how many batches run


def in_batches(
    func: Callable[..., Any], size: int = 100, wait: float | timedelta = 1.0
) -> Callable[[Message], Awaitable[Any]]:
    """A handler function that gathers messages and calls `func` with a list of them.

    A batch goes when it has `size` messages, `wait` seconds after its first, or at a close.
    Middleware, acks and retries stay per message. `concurrency` counts messages and defaults to
    `size`. A key's messages are in order, and when one fails, its later ones come again.

    Args:
        func: Takes a `list[T]`, for any `T` that a handler can take. It returns None, or one
            result for each input; a result that is an exception fails that input alone.
        size: The most messages in a batch.
        wait: The longest that a message waits for others.
    """
    seconds = check_duration("wait", wait, allow_zero=True)
    return _InBatches(Function(func, reads="batch"), check_count("size", size), seconds)


class _Member:
    """An input, and what became of it."""

    __slots__ = ("value", "keys", "ended", "result", "traceback")

    def __init__(self, value: object, keys: tuple[Hashable, ...], ended: Signal) -> None:
        self.value = value
        self.keys = keys
        self.ended = ended

    def end(self, result: object) -> None:
        self.result = result
        # Many inputs may raise one error, and each raise would make its traceback longer.
        self.traceback = result.__traceback__ if isinstance(result, Exception) else None
        if not self.ended.done():
            self.ended.set_result(None)


class _Batch:
    def __init__(self) -> None:
        self.members: list[_Member] = []
        self.is_open = True
        self.started = False
        self.cancelled = 0
        self.newest_keyed = math.inf  # when its latest message with a key was published
        self.filled, self.ended = anyio.Event(), anyio.Event()
        self.scope = anyio.CancelScope()

    def remove(self, member: _Member) -> None:
        """Take out an input, and the later ones of its keys."""
        if member in self.members:
            later = self.members[self.members.index(member) + 1 :]
            self.members.remove(member)
            for each in later:
                if not set(each.keys).isdisjoint(member.keys):
                    self.members.remove(each)
                    each.end(OutOfTurn())

    async def end(self, results: Sequence[object]) -> None:
        """Give each input its result. Of a key's failures, only the first spends an attempt.

        They go on a few at a time, so that the next batch's calls begin while these end. A wave of
        ends and then a wave of beginnings would keep setting off the garbage collector.
        """
        failed: set[Hashable] = set()
        members, self.members = deque(self.members), []
        for count, result in enumerate(results):
            if count and not count % _WAKE_AT_ONCE:
                await anyio.lowlevel.cancel_shielded_checkpoint()
            member = members.popleft()  # so that its value is freed as its call ends
            if isinstance(result, Exception):
                result = result if failed.isdisjoint(member.keys) else OutOfTurn()
                failed.update(member.keys)
            member.end(result)
        self.ended.set()


def _voided(early: EarlyStart) -> OutOfTurn:
    early.is_void = True  # or middleware that hides errors would ack a message that had no call
    return OutOfTurn()


class _InBatches(WrappedFunction):
    def __init__(self, function: Function, size: int, wait: float) -> None:
        self.handler_defaults = {"concurrency": size}
        self.handler_functions = [function]
        self._function = function
        self._size = size
        self._wait = wait
        self._gathering: dict[Context, _Batch] = {}

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        self._caller = self._function.caller(threads=_UNLIMITED)
        self._new_signal = EventLoop().new_signal
        self._ending: _Batch | None = None
        async with background() as self._tasks:
            yield

    async def __call__(self, message: Message) -> Any:
        self._require_entered()
        function, context = self._function, current_context()
        # Behind a function of the user's own, the engine knows of no batch to start others for.
        held = cast(Held, message._delivery) if context.in_batches else None
        if function.events and function._skips(message):
            return None
        try:
            if context.codec is None:
                value = function.decode(message)
            else:
                value = await function.read(message)
        except Reject:
            if held is None or held.early is None:
                raise
            raise _voided(held.early) from None  # It is poisoned in its turn, and so only once.
        batch, early = self._gathering.get(context), held.early if held else None
        if early is not None and (early.batch is not batch or early.is_void):
            raise _voided(early)
        if batch is None:
            batch = self._gathering[context] = _Batch()
            # In a task of its own, so that one member's timeout does not fail the others.
            self._tasks.start_soon(self._gather_and_call, batch, context)
        batch.members.append(
            member := _Member(value, held.keys if held else (), self._new_signal())
        )
        if member.keys and message.published_at:
            batch.newest_keyed = message.published_at
        # No more can come when every worker is waiting here.
        if (count := len(batch.members)) >= self._size or count >= context.concurrency:
            self._close(batch, context)
        if held is not None:
            held.flow.joined(held, batch)
        try:
            await member.ended
        except anyio.get_cancelled_exc_class():
            if held is not None:
                held.batch = None
            await self._leave(batch, member, context)
            raise
        if isinstance(result := member.result, Exception):
            raise result.with_traceback(member.traceback)
        return result

    def _close(self, batch: _Batch, context: Context) -> None:
        if batch.is_open:
            batch.is_open = False
            del self._gathering[context]
            batch.filled.set()

    async def _leave(self, batch: _Batch, member: _Member, context: Context) -> None:
        if not batch.started:
            batch.remove(member)
        elif member in batch.members:
            batch.cancelled += 1
            if batch.cancelled == len(batch.members):
                batch.scope.cancel()
            # The function is still at work on this message, so it must not come back yet.
            with anyio.CancelScope(shield=True), context.overdue.scope():
                await batch.ended.wait()

    async def _gather_and_call(self, batch: _Batch, context: Context) -> None:
        unbind_contextvars("uuid")
        running_message.set(True)
        results: Sequence[object] = ()
        try:
            if self._ending is not None:  # Its calls are making room for this batch's.
                await self._ending.ended.wait()
            with context.closing.scope(), anyio.move_on_after(self._wait):
                await self._gather(batch)
            self._close(batch, context)
            batch.started = True
            with batch.scope:
                results = await self._call(batch.members) if batch.members else ()
        finally:
            self._ending = batch
            await batch.end(results or [RetryLater(0)] * len(batch.members))

    async def _gather(self, batch: _Batch) -> None:
        """Wait until it is full. A backlog's batch goes once nothing more comes.

        A backend gives no more of a busy key until what it gave is acked, so waiting out `wait`
        each time would let that key fall ever further behind.
        """
        while batch.is_open:
            count = len(batch.members)
            until_old = batch.newest_keyed + self._wait - time()
            with anyio.move_on_after(max(until_old, _QUIET)):
                await batch.filled.wait()
            if len(batch.members) == count and until_old <= 0:
                return

    async def _call(self, members: list[_Member]) -> Sequence[object]:
        try:
            results = await self._caller([member.value for member in members], None, None)
        except BaseException as error:
            if is_cancelled() and not isinstance(error, Exception):
                raise
            return [as_failure(error)] * len(members)
        if results is None:
            return [None] * len(members)
        if isinstance(results, list | tuple) and len(results) == len(members):
            return results
        mistake = HeadraceError(
            f"{self._function.name} was given {len(members)} inputs: it must return None, or a "
            "list with one result for each"
        )
        return [mistake] * len(members)
