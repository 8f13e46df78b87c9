"""The tasks that call a handler's function.

Libraries tie state to the running task: SQLAlchemy its scoped sessions, asyncio its cancellations.
So a call that has waited or failed is the last in its task, and nothing that it left there reaches
another message. While a handler's calls wait, each therefore gets a task of its own.

Calls that return without waiting follow each other in one task, for up to a millisecond, since a
task for each would double their cost. That task takes each call's first step by hand, to see
whether it waits.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any, cast

import anyio

from headrace._call import call_failed, set_uuid
from headrace._context import HandlerFunc
from headrace._engine.flow import Flow
from headrace._engine.held import Held
from headrace._engine.outputs import Outputs
from headrace._engine.tasks import Tasks
from headrace._errors import RetryLater
from headrace._log import Log
from headrace._message import Message
from headrace._tasks import as_failure, is_cancelled, stepped

_Call = Coroutine[Any, Any, Sequence[Message]]

_TIME_SLICE = 0.001


def noting_failures(handle: HandlerFunc) -> HandlerFunc:
    """Have the worker learn of an error even if middleware further out hides it."""

    async def noted(message: Message) -> Sequence[Message]:
        try:
            return await handle(message)
        except Exception:
            call_failed.set(True)
            raise

    return noted


class Workers:
    """Up to `concurrency` tasks that take messages from the flow, and call the function.

    Attributes:
        interrupted: The uuids of the calls that a forced close cancelled.
    """

    def __init__(self, flow: Flow, handle: HandlerFunc, outputs: Outputs, log: Log) -> None:
        self.interrupted: list[str] = []
        self._flow = flow
        self._handle = self._usual = cast(Callable[[Message], _Call], handle)
        self._outputs = outputs
        self._log = log
        self._tasks = Tasks()
        self._start = self._tasks.start_in_scope
        self._context = copy_context()
        self._ends = (
            Exception,
            SystemExit,
            BaseExceptionGroup,  # A task group in the call wraps the others in one.
            asyncio.CancelledError,
            anyio.get_cancelled_exc_class(),
        )
        self._waiting_since: dict[Message, float] = {}  # the calls that are last in their tasks
        self._calling_since = math.inf  # a call that has not waited yet, and may be blocking
        self._taking = 0  # the workers that are about to take a message
        self._newest: Message | None = None
        self._calls_wait = self._open = False

    @property
    def longest_call(self) -> float:
        """For how many seconds the oldest call in progress has run. Any thread may ask."""
        return max(monotonic() - min([*self._waiting_since.values(), self._calling_since]), 0.0)

    def longest_calls(self, count: int) -> list[tuple[Message, float]]:
        """The oldest calls that wait, and for how many seconds each has run."""
        oldest = sorted(self._waiting_since.items(), key=lambda call: call[1])[:count]
        return [(message, monotonic() - since) for message, since in oldest]

    def divert(self, detour: Callable[[HandlerFunc, Message], _Call] | None) -> None:
        """Give each message, with the function, to `detour`. None ends that, and its cost."""
        self._handle = self._usual if detour is None else partial(detour, self._usual)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Make calls during the block. Leaving it starts no more, and waits for the rest."""
        async with self._tasks.running():
            self._open = True
            try:
                yield
            finally:
                self._open = False

    def wake(self) -> bool:
        """See that workers will take what is runnable. Returns whether it started one.

        Each call that begins wakes two more, unless those about to begin outnumber those that
        wait. Otherwise calls would begin and end in waves, and each wave of new objects sets off
        the garbage collector.
        """
        flow, taking, waiting = self._flow, self._taking, len(self._waiting_since)
        if (
            taking + waiting < flow.window.concurrency
            and taking <= (waiting + 1 if self._calls_wait else 0)
            and taking < flow.runnable
            and self._open
        ):
            self._taking += 1
            self._start(self._make_one_call if self._calls_wait else self._make_quick_calls)
            return True
        return False

    async def _make_one_call(self, scope: anyio.CancelScope) -> None:
        flow, began = self._flow, monotonic()
        self._taking -= 1
        if not self._open or (message := flow.take(began)) is None:
            return
        held: Held = message._delivery  # type: ignore[assignment]
        set_uuid(message._uuid)
        self._newest, self._waiting_since[message], held.call = message, began, scope
        flow.window.begin_calls()
        if self.wake():
            self.wake()
        try:
            outputs = await self._handle(message)
        except self._ends as end:
            self._fail(message, end)
        else:
            self._finish(message, outputs)
        finally:
            held.call = None
            del self._waiting_since[message]
            flow.window.end_calls(1, monotonic() - began)
        if self._newest is message:  # No call began or ended meanwhile: it may not have waited.
            self._calls_wait = False
        self._newest = None
        flow.recheck()

    async def _make_quick_calls(self, scope: anyio.CancelScope) -> None:
        flow, new_context = self._flow, self._context.copy
        self._calling_since = began = now = monotonic()
        calls, reusable = 0, self._open
        flow.window.begin_calls()
        try:
            while reusable and now - began < _TIME_SLICE and (message := flow.take(now)):
                # Each call is stepped in its own context, or it would leak variables to the next.
                context = new_context()
                context.run(set_uuid, message._uuid)
                calls += 1
                try:
                    call = self._handle(message)
                    try:
                        awaited = context.run(call.send, None)
                    except StopIteration as returned:
                        outputs, reusable = returned.value, call_failed not in context
                    else:
                        reusable = False
                        rest = stepped(call, context.run, awaited)
                        outputs = await self._wait_for(message, rest, scope)
                except self._ends as end:
                    reusable = False
                    self._fail(message, end)
                else:
                    self._finish(message, outputs)
                    reusable = reusable and message._acked is not False
                self._calling_since = now = monotonic()
        finally:
            self._calling_since = math.inf
            self._taking -= 1
            flow.window.end_calls(calls, now - began)
        flow.recheck()

    async def _wait_for(self, message: Message, rest: Any, scope: anyio.CancelScope) -> Any:
        held = cast(Held, message._delivery)
        held.call, self._calls_wait, self._newest = scope, True, None
        self._waiting_since[message], self._calling_since = self._calling_since, math.inf
        self._taking -= 1
        self._flow.recheck()
        try:
            return await rest
        finally:
            held.call = None
            self._taking += 1
            del self._waiting_since[message]

    def _finish(
        self, message: Message, outputs: Sequence[Message], error: Exception | None = None
    ) -> None:
        held: Held = message._delivery  # type: ignore[assignment]
        if held.early is not None:
            finish = partial(self._finish, message, outputs, error)
            self._flow.early_starts.wait_for_turn(held, finish, error)
        elif error is None and (outputs or held.unsent):
            self._outputs.put(message, outputs)
        else:
            self._flow.settle(message, error)

    def _fail(self, message: Message, error: BaseException) -> None:
        if isinstance(error, BaseExceptionGroup) and error.subgroup(KeyboardInterrupt):
            raise error
        if not is_cancelled():
            self._finish(message, (), as_failure(error))
            return
        if not message.withdrawn or self._tasks.cancelled:
            self.interrupted.append(message.uuid)
        self._finish(message, (), None if message._acked else RetryLater(0))
        if isinstance(error, Exception):
            self._log.warning("a cancelled call failed in its clean-up", error, uuid=message.uuid)
