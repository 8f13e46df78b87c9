"""Running a plain `def` in a thread.

Passing one call to an anyio thread costs as much as ten quick calls. So each thread is one long
`anyio.to_thread.run_sync`, in which `anyio.from_thread` works, and takes its calls from a queue.
Calls that end close together wake the event loop once.
"""

import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any

import anyio
import anyio.to_thread

from headrace._calling.wrapping import wrapped
from headrace._context import Context, current_context
from headrace._loops import EventLoop, Signal
from headrace._tasks import as_failure

_IDLE_TIMEOUT = 10.0
_POLL_INTERVAL = 0.005


class _Call:
    """One call, which its caller and a thread share.

    Attributes:
        thread: While it runs, what cancels the `run_sync` that it runs in.
    """

    __slots__ = ("args", "kwargs", "variables", "ended", "thread", "cancelled", "result", "error")

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object], ended: Signal) -> None:
        self.args = args
        self.kwargs = kwargs
        self.variables = copy_context()
        self.ended = ended
        self.thread: anyio.CancelScope | None = None
        self.cancelled = False
        self.result: Any = None
        self.error: BaseException | None = None


def in_threads(func: Callable[..., Any], limit: int) -> Callable[..., Any]:
    """`func` as an async function, with up to `limit` threads of its own in each handler.

    A thread cannot be cancelled, so a cancelled call waits for it: otherwise the next message of
    its key would run beside it. Only a close that is out of time abandons it.
    """
    pools: dict[Context, _Pool] = {}

    async def call(*args: object, **kwargs: object) -> Any:
        context = current_context()
        if (pool := pools.get(context)) is None:
            pool = _Pool(func, limit, context, on_empty=lambda: pools.pop(context, None))
            if context.spawn is not None:
                pools[context] = pool
        made = pool.submit(args, kwargs)
        try:
            await (made.ended if context.spawn else pool.serve_one())
        except BaseException:
            await pool.cancel(made)
            raise
        if made.error is not None:
            raise made.error
        # A lambda or a decorator may have hidden an async function.
        result = made.result
        return await result if result is not None and inspect.isawaitable(result) else result

    return call


class _Pool:
    """The threads of one function in one handler. They end when idle, or with the handler."""

    def __init__(
        self, func: Callable[..., Any], limit: int, context: Context, on_empty: Callable[[], object]
    ) -> None:
        self._func = wrapped(func, in_thread=True)
        self._limit = limit
        self._context = context
        self._on_empty = on_empty
        self._loop = EventLoop()
        self._cancellation = anyio.get_cancelled_exc_class()
        self._limiter = anyio.CapacityLimiter(sys.maxsize)
        self._queue: SimpleQueue[_Call | None] = SimpleQueue()
        self._ended: deque[_Call] = deque()
        self._lock = threading.Lock()  # for a call's `thread` and `cancelled`
        self._threads = self._calls = 0
        self._is_woken = False

    def submit(self, args: tuple[object, ...], kwargs: dict[str, object]) -> _Call:
        self._queue.put(call := _Call(args, kwargs, self._loop.new_signal()))
        self._calls += 1
        if self._calls > self._threads:
            self._add_thread()
        return call

    async def serve_one(self) -> None:
        """Where no handler runs, nothing could own a thread that outlasts its call."""
        self._queue.put(None)
        await self._run_thread()

    async def cancel(self, call: _Call) -> None:
        """Keep the call from starting, or else tell it and wait for its end."""
        with self._lock:
            call.cancelled = True
            thread = call.thread
        if thread is not None:
            thread.cancel()  # for `anyio.from_thread`. The thread takes no other call.
            with anyio.CancelScope(shield=True), self._context.overdue.scope():
                while call.thread is not None:
                    await anyio.sleep(_POLL_INTERVAL)

    def _add_thread(self) -> None:
        if self._threads < self._limit and self._context.spawn is not None:
            self._threads += 1
            self._context.spawn(self._keep_thread)

    async def _keep_thread(self) -> None:
        try:
            await self._run_thread()
        except BaseException:  # The handler has ended, and all of these tasks are cancelled.
            self._queue.put(None)
            self._on_empty()
            raise
        self._threads -= 1
        if not self._queue.empty():
            self._add_thread()
        elif not self._threads:
            self._on_empty()

    async def _run_thread(self) -> None:
        with anyio.CancelScope() as scope:
            await anyio.to_thread.run_sync(
                self._take_calls, scope, abandon_on_cancel=True, limiter=self._limiter
            )

    def _take_calls(self, scope: anyio.CancelScope) -> None:
        with suppress(Empty):
            while (call := self._queue.get(timeout=_IDLE_TIMEOUT)) is not None:
                with self._lock:
                    call.thread = None if call.cancelled else scope
                if call.thread is not None:
                    call.variables.run(self._make, call)
                with self._lock:
                    is_retired, call.thread = call.cancelled and call.thread is not None, None
                self._ended.append(call)
                del call  # or its payload would last while this thread is idle
                if not self._is_woken:
                    self._is_woken = True
                    self._loop.call_soon(self._tell_callers)
                if is_retired:
                    return

    def _make(self, call: _Call) -> None:
        if (sniffio := sys.modules.get("sniffio")) is not None:
            sniffio.current_async_library_cvar.set(None)  # or the thread would seem to have a loop
        try:
            call.result = self._func(*call.args, **call.kwargs)
        except BaseException as error:  # A cancellation comes from `anyio.from_thread`.
            call.error = error if isinstance(error, self._cancellation) else as_failure(error)

    def _tell_callers(self) -> None:
        self._is_woken = False
        while self._ended:
            self._calls -= 1
            if not (ended := self._ended.popleft().ended).done():
                ended.set_result(None)
