"""The tasks that call a handler's function."""

import asyncio
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Sequence
from contextlib import asynccontextmanager
from contextvars import Context, copy_context
from time import monotonic
from typing import Any, cast

import anyio
import anyio.lowlevel
from structlog.contextvars import bind_contextvars

from headrace._context import HandlerFunc
from headrace._errors import RetryLater
from headrace._flow import Flow
from headrace._message import Message
from headrace._outbox import Outbox
from headrace._tasks import is_cancelled, stray_error, task_group

_Call = Coroutine[Any, Any, Sequence[Message]]

_TIME_SLICE = 0.001


class Workers:
    """Up to `concurrency` long-lived tasks, each taking one message after another.

    A task for each message would cap a router near 20,000 a second. Another worker is woken only
    when all that are awake are waiting inside a call, so a function that never awaits uses one.

    Attributes:
        interrupted: The uuids of the calls that a forced close cancelled.
    """

    def __init__(self, flow: Flow, handle: HandlerFunc, outbox: Outbox) -> None:
        self.interrupted: list[str] = []
        self._flow = flow
        self._handle = cast(Callable[[Message], _Call], handle)
        self._outbox = outbox
        self._context = copy_context()
        # Setting structlog's variable directly costs a tenth of `bind_contextvars`.
        self._set_uuid = self._context.run(bind_contextvars, uuid=None)["uuid"].var.set
        self._unborn = flow.window.concurrency
        self._asleep: list[anyio.Event] = []
        self._seeking = 0  # workers that are awake and not waiting inside a call
        self._open = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Make calls during the block. Leaving it starts no more, and waits for the rest."""
        async with task_group() as self._tasks:
            self._open = True
            try:
                yield
            finally:
                self._open = False
                for alarm in self._asleep:
                    alarm.set()

    def rouse(self) -> None:
        """See that some worker will take what is runnable."""
        if not self._seeking:
            self._wake(1)

    def _wake(self, wanted: int) -> None:
        if not self._open or self._flow.paused:
            return
        for _ in range(min(wanted, self._flow.lanes.runnable - self._seeking)):
            if self._asleep:
                self._asleep.pop().set()
            elif self._unborn:
                self._unborn -= 1
                self._tasks.start_soon(self._work)
            else:
                return
            self._seeking += 1

    async def _work(self) -> None:
        while self._open:
            try:
                if not await self._work_one_slice():
                    await self._rest()
            except asyncio.CancelledError:
                # A function may keep `asyncio.current_task()`, and cancel it long after its call.
                if is_cancelled():
                    raise

    async def _rest(self) -> None:
        if self._flow.lanes.runnable and not self._flow.paused:
            await anyio.lowlevel.checkpoint()
        elif self._open:
            self._seeking -= 1
            self._asleep.append(alarm := anyio.Event())
            try:
                await alarm.wait()
            finally:
                if not alarm.is_set():
                    self._asleep.remove(alarm)
                    self._seeking += 1

    async def _work_one_slice(self) -> bool:
        """Make calls until one has waited (True), time is up or nothing is runnable."""
        flow, window, new_context = self._flow, self._flow.window, self._context.copy
        began = now = monotonic()
        calls, waited = 0, False
        while not waited and now - began < _TIME_SLICE and (message := flow.take(now)) is not None:
            # Each call is stepped inside its own context, or it would leak variables to the next.
            context = new_context()
            context.run(self._set_uuid, message._uuid)
            calls += 1
            window.running += 1
            try:
                call = self._handle(message)
                try:
                    awaited = context.run(call.send, None)
                except StopIteration as returned:
                    outputs = returned.value
                else:
                    waited = True
                    outputs = await self._finish(call, context, awaited)
            except Exception as error:
                flow.settle(message, error)
            except (asyncio.CancelledError, anyio.get_cancelled_exc_class()) as cancellation:
                self._settle_cancelled(message, cancellation)
            else:
                if outputs:
                    self._outbox.put(message, outputs)
                else:
                    flow.settle(message)
            finally:
                window.running -= 1
            now = monotonic()
        if calls:
            window.record_calls(calls, now - began)
            flow.changed.ring()
        return waited

    async def _finish(self, call: _Call, context: Context, awaited: object) -> Sequence[Message]:
        self._flow.changed.ring()  # Earlier calls of this slice may have made room.
        self._seeking -= 1
        self._wake(2)  # The number of busy workers doubles with each turn of the event loop.
        try:
            return await _resume(call, context, awaited)
        finally:
            self._seeking += 1

    def _settle_cancelled(self, message: Message, cancellation: BaseException) -> None:
        if is_cancelled():
            self.interrupted.append(message.uuid)
            self._flow.settle(message, None if message._acked else RetryLater(0))
            raise cancellation
        self._flow.settle(message, stray_error(cancellation))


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
