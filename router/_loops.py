"""Crossing between threads and event loops."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol, TypeVar, TypeVarTuple, cast

import anyio
import anyio.lowlevel

from headrace._errors import LifecycleError

T = TypeVar("T")
Args = TypeVarTuple("Args")


def fork_safe_lock() -> "threading.RLock":
    """A re-entrant lock for a module, which a forked child never finds held by a lost thread."""
    lock = threading.RLock()
    if hasattr(os, "fork"):
        release = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
    return lock


class Signal(Protocol):
    """A wake-up for one task, at a fraction of an event's cost. asyncio's future is one."""

    def done(self) -> bool: ...

    def set_result(self, result: None, /) -> None: ...

    def __await__(self) -> Generator[Any, None, None]: ...


class _EventSignal:
    def __init__(self) -> None:
        self._event = event = anyio.Event()
        self.done = event.is_set

    def set_result(self, _result: None, /) -> None:
        self._event.set()

    def __await__(self) -> Generator[Any, None, None]:
        return self._event.wait().__await__()


class EventLoop:
    """A way back to the running event loop, for plain calls that may come from any thread."""

    def __init__(self) -> None:
        self.native: Any = anyio.lowlevel.current_token().native_token
        self.is_asyncio = isinstance(self.native, asyncio.AbstractEventLoop)
        self.new_signal: Callable[[], Signal] = (
            cast(Any, self.native).create_future if self.is_asyncio else _EventSignal
        )
        self._thread = threading.get_ident()

    def call(self, function: Callable[[*Args], object], *args: *Args) -> None:
        """Call `function` in a task of the loop: at once from such a task, else soon."""
        if threading.get_ident() == self._thread and (
            not self.is_asyncio or asyncio.current_task(self.native) is not None
        ):
            function(*args)
            return

        # anyio refuses to work in a bare asyncio callback, hence the short-lived task.
        async def in_task() -> None:
            function(*args)

        if self.is_asyncio:
            self.call_soon(lambda: self.native.create_task(in_task()))
        else:
            self.call_soon(lambda: function(*args))

    def call_soon(self, function: Callable[[], object]) -> None:
        """Call `function` on the loop, outside any task."""
        with suppress(RuntimeError):  # The loop has ended, and all that the call could affect.
            if self.is_asyncio:
                self.native.call_soon_threadsafe(function)
            else:
                self.native.run_sync_soon(function)


class Notifier:
    """Wakes the tasks that wait for something to change, in any thread or event loop."""

    __slots__ = ("_waiting",)

    def __init__(self) -> None:
        self._waiting: dict[object, tuple[EventLoop, anyio.Event]] = {}

    @property
    def has_waiters(self) -> bool:
        """Whether `notify` would wake anything."""
        return bool(self._waiting)

    def notify(self) -> None:
        """Wake every task that is waiting now. It is cheap when none is."""
        if self._waiting:
            for key in list(self._waiting):
                if waiting := self._waiting.pop(key, None):
                    waiting[0].call(waiting[1].set)

    async def wait(self) -> None:
        """Wait for the next `notify`. If another thread may call that, use `until`."""
        await self._next().wait()

    async def until(self, condition: Callable[[], T | None]) -> T:
        """Wait until `condition()` is true, and return it. It is checked at each `notify`."""
        while not (result := condition()):
            event = self._next()
            if result := condition():  # Another thread may have notified before we were listed.
                break
            await event.wait()
        return result

    def _next(self) -> anyio.Event:
        loop = EventLoop()
        if (waiting := self._waiting.get(loop.native)) is None:
            waiting = self._waiting[loop.native] = (loop, anyio.Event())
        return waiting[1]


async def on_shared_loop(function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Await `function(*args)` on an asyncio loop that runs in a thread, one for each process.

    What is used only there needs no lock, and its connections outlive the callers' loops. Context
    variables and cancellation are passed on.
    """
    future = asyncio.run_coroutine_threadsafe(_awaited(function, *args), _shared_loop())
    ended = Notifier()
    future.add_done_callback(lambda _: ended.notify())
    try:
        await ended.until(future.done)
    finally:
        future.cancel()
    return future.result()


def wait_on_shared_loop(awaitable: Awaitable[T]) -> T:
    """As `on_shared_loop`, for a thread that may block."""
    if isinstance(threading.current_thread(), _SharedLoopThread):
        raise LifecycleError("a blocking() call cannot be made inside another: await it instead")
    future: Future[T] = asyncio.run_coroutine_threadsafe(
        _awaited(lambda: awaitable), _shared_loop()
    )
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, or a timeout that a signal enforces


async def _awaited(function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    return await function(*args)


class _SharedLoopThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="headrace-loop", daemon=True)
        self.loop = asyncio.new_event_loop()

    def run(self) -> None:
        with suppress(ImportError):
            import sniffio

            # Or a context that was copied from a caller under trio would mislead anyio.
            sniffio.thread_local.name = "asyncio"
        self.loop.run_forever()


# By process id: after a fork the parent's thread is gone, and its loop must be left untouched.
_threads: dict[int, _SharedLoopThread] = {}


def _shared_loop() -> asyncio.AbstractEventLoop:
    if (thread := _threads.get(os.getpid())) is None:
        candidate = _SharedLoopThread()
        if (thread := _threads.setdefault(os.getpid(), candidate)) is candidate:
            thread.start()
        else:
            candidate.loop.close()
    return thread.loop
