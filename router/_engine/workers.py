"""The tasks that call a handler's function.

Libraries tie state to the running task: SQLAlchemy its scoped sessions, asyncio its cancellations.
So a call that has waited or failed is the last in its task, and nothing that it left there reaches
another message. Calls that return without waiting follow each other in one task, for up to a
millisecond, since a task for each would double their cost. To tell the two apart, a worker takes a
call's first step by hand.

A worker starts others only when its call begins to wait, so a function that never waits uses one.
"""

import asyncio
import math
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Sequence
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar, copy_context
from time import monotonic
from typing import Any, cast

import anyio
from structlog.contextvars import bind_contextvars

from headrace._context import HandlerFunc
from headrace._engine.flow import Flow
from headrace._engine.held import Held
from headrace._engine.outputs import Outputs
from headrace._engine.tasks import Tasks
from headrace._errors import RetryLater
from headrace._log import Log
from headrace._message import Message
from headrace._tasks import is_cancelled, unexpected_cancel

_Call = Coroutine[Any, Any, Sequence[Message]]

_TIME_SLICE = 0.001

_call_failed = ContextVar[bool]("headrace.call_failed")


def noting_failures(handle: HandlerFunc) -> HandlerFunc:
    """Have the worker learn of an error even if middleware further out hides it."""

    async def noted(message: Message) -> Sequence[Message]:
        try:
            return await handle(message)
        except Exception:
            _call_failed.set(True)
            raise

    return noted


class Workers:
    """Up to `concurrency` tasks that take messages from the flow, and call the function.

    Attributes:
        interrupted: The uuids of the calls that a forced close cancelled.
    """

    def __init__(
        self, flow: Flow, handle: HandlerFunc, outputs: Outputs, log: Log, *, uses_threads: bool
    ) -> None:
        self.interrupted: list[str] = []
        self._flow = flow
        self._handle = cast(Callable[[Message], _Call], handle)
        self._outputs = outputs
        self._log = log
        # anyio may end its threads with the first task that used them, unless that has a parent.
        self._tasks = Tasks(bare=not uses_threads)
        self._context = copy_context()
        # Setting structlog's variable directly costs a tenth of `bind_contextvars`.
        self._set_uuid = self._context.run(bind_contextvars, uuid=None)["uuid"].var.set
        self._waiting_since: dict[Message, float] = {}  # the calls that wait
        self._calling_since = math.inf  # a call that has not waited yet, and may be blocking
        self._taking = 0  # the other workers, which are about to take a message
        self._open = False

    @property
    def longest_call(self) -> float:
        """For how many seconds the oldest call in progress has run. Any thread may ask."""
        return max(monotonic() - min([*self._waiting_since.values(), self._calling_since]), 0.0)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Make calls during the block. Leaving it starts no more, and waits for the rest."""
        async with self._tasks.running():
            self._open = True
            try:
                yield
            finally:
                self._open = False

    def wake(self) -> None:
        """See that some worker will take what is runnable."""
        if not self._taking:
            self._start(1)

    def _start(self, wanted: int) -> None:
        free = self._flow.window.concurrency - len(self._waiting_since)
        for _ in range(min(wanted, min(free, self._flow.runnable) - self._taking) * self._open):
            self._taking += 1
            self._tasks.start(self._work, scope := anyio.CancelScope(), scope=scope)

    async def _work(self, scope: anyio.CancelScope) -> None:
        flow, new_context = self._flow, self._context.copy
        self._calling_since = began = now = monotonic()
        calls, reusable = 0, self._open
        flow.window.begin_calls()
        try:
            while reusable and now - began < _TIME_SLICE and (message := flow.take(now)):
                # Each call is stepped in its own context, or it would leak variables to the next.
                context = new_context()
                context.run(self._set_uuid, message._uuid)
                calls += 1
                try:
                    call = self._handle(message)
                    try:
                        awaited = context.run(call.send, None)
                    except StopIteration as returned:
                        outputs, reusable = returned.value, _call_failed not in context
                    else:
                        reusable = False
                        rest = _resume(call, context, awaited)
                        outputs = await self._wait_for(message, rest, scope)
                except (Exception, asyncio.CancelledError, anyio.get_cancelled_exc_class()) as end:
                    reusable = False
                    self._settle_failed(message, end)
                else:
                    if outputs:
                        self._outputs.put(message, outputs)
                    else:
                        flow.settle(message)
                    reusable = reusable and message._acked is not False
                self._calling_since = now = monotonic()
        finally:
            self._calling_since = math.inf
            self._taking -= 1
            flow.window.end_calls(calls, now - began)
        self._start(1)
        flow.recheck()

    async def _wait_for(self, message: Message, rest: Any, scope: anyio.CancelScope) -> Any:
        held = cast(Held, message._delivery)
        held.call = scope
        self._waiting_since[message], self._calling_since = self._calling_since, math.inf
        self._taking -= 1
        self._start(2)  # The number of busy workers doubles with each turn of the event loop.
        self._flow.recheck()  # This worker's earlier calls may have made room.
        try:
            return await rest
        finally:
            held.call = None
            self._taking += 1
            del self._waiting_since[message]

    def _settle_failed(self, message: Message, error: BaseException) -> None:
        if not is_cancelled():
            failure = error if isinstance(error, Exception) else unexpected_cancel(error)
            self._flow.settle(message, failure)
            return
        if not message.withdrawn or self._tasks.cancelled:
            self.interrupted.append(message.uuid)
        self._flow.settle(message, None if message._acked else RetryLater(0))
        if isinstance(error, Exception):
            self._log.warning("a cancelled call failed in its clean-up", error, uuid=message.uuid)


@types.coroutine
def _resume(
    call: _Call, context: Context, awaited: object
) -> Generator[Any, Any, Sequence[Message]]:
    """Await the rest of a call that has begun, running each of its steps inside `context`."""
    step: Any
    while True:
        try:
            step, value = call.send, (yield awaited)
        except BaseException as thrown:
            step, value = call.throw, thrown
        try:
            awaited = context.run(step, value)
        except StopIteration as returned:
            return cast(Sequence[Message], returned.value)
        finally:
            value = None
