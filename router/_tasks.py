"""The few concurrency tools that anyio does not have."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from headrace._errors import HeadraceError


class Bell:
    """Wakes the tasks that wait for something to change. Ringing is cheap when none does."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def ring(self) -> None:
        """Wake every task that is waiting now."""
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        """Wait for the next ring."""
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` holds, checking it at each ring."""
        while not condition():
            await self.wait()


class Deadline:
    """A moment, unknown at first, at which blocks in any number of tasks are cancelled."""

    def __init__(self) -> None:
        self._when = math.inf
        self._scopes: dict[anyio.CancelScope, float] = {}

    @property
    def passed(self) -> bool:
        """Whether the moment has come."""
        return anyio.current_time() >= self._when

    def set(self, seconds: float) -> None:
        """Put the moment `seconds` from now, unless it is sooner already."""
        self._when = min(self._when, anyio.current_time() + seconds)
        for scope, grace in self._scopes.items():
            scope.deadline = self._when + grace

    @contextmanager
    def scope(self, grace: float = 0.0) -> Iterator[anyio.CancelScope]:
        """A block that is cancelled `grace` seconds after the moment."""
        with anyio.CancelScope(deadline=self._when + grace) as scope:
            self._scopes[scope] = grace
            try:
                yield scope
            finally:
                self._scopes.pop(scope, None)

    def spare(self, scope: anyio.CancelScope) -> None:
        """Let a block that has not been cancelled yet run on past the moment."""
        del self._scopes[scope]
        scope.deadline = math.inf


class EventLoop:
    """A way back to the running event loop, for plain calls that may come from any thread."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._native: Any = anyio.lowlevel.current_token().native_token
        self._is_asyncio = isinstance(self._native, asyncio.AbstractEventLoop)

    def call(self, function: Callable[..., None], *args: object) -> None:
        """Call `function` in a task of the loop: at once from such a task, else soon."""
        if threading.get_ident() == self._thread and (
            not self._is_asyncio or asyncio.current_task(self._native) is not None
        ):
            function(*args)
            return

        # anyio refuses to work in a bare asyncio callback, hence the short-lived task.
        async def in_task() -> None:
            function(*args)

        with suppress(RuntimeError):  # The loop has ended, and all that the call could affect.
            if self._is_asyncio:
                self._native.call_soon_threadsafe(lambda: self._native.create_task(in_task()))
            else:
                self._native.run_sync_soon(function, *args)


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """An anyio task group that raises a single error as itself, not in an `ExceptionGroup`."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
        return
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    raise error  # Outside the except block, so that the group does not become its context.


@asynccontextmanager
async def background(*loops: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[TaskGroup]:
    """Run `loops`, and whatever is added to the yielded group, until the block ends."""
    async with task_group() as tasks:
        for loop in loops:
            tasks.start_soon(loop)
        yield tasks
        tasks.cancel_scope.cancel()


@asynccontextmanager
async def supervised(
    serve: Callable[[], Awaitable[None]], *, stop: Callable[[], None], force: Callable[[], None]
) -> AsyncIterator[None]:
    """Run `serve` beside the block, and let it wind down however the block ends.

    Leaving calls `stop`, being cancelled calls `force`, and both wait for `serve` to return. It
    runs in a shielded task of its own, because no shield can protect the caller's task from
    asyncio's `Task.cancel`. If `serve` fails, the block is cancelled and the error is raised.
    """
    finished = anyio.Event()
    errors: list[Exception] = []

    async def run_shielded() -> None:
        with anyio.CancelScope(shield=True):
            try:
                await serve()
            except Exception as error:
                errors.append(error)
                tasks.cancel_scope.cancel()
            finally:
                finished.set()

    async with task_group() as tasks:
        tasks.start_soon(run_shielded)
        try:
            try:
                yield
            except Exception as error:
                if error not in errors:
                    errors.append(error)
            stop()
            await finished.wait()
        finally:
            if not finished.is_set():
                force()
    raise_all(errors)


def is_cancelled() -> bool:
    """Whether a scope around the caller is cancelled. If not, a `CancelledError` is a stray."""
    return anyio.current_effective_deadline() == -math.inf


class _StraysAsErrors:
    """Turns a stray `CancelledError` into an error, before anyio cancels a task group over it.

    Code raises one when it awaits a task or a future that something else has cancelled.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, asyncio.CancelledError) and not is_cancelled():
            raise stray_error(error)


STRAYS_AS_ERRORS = _StraysAsErrors()


def stray_error(cancellation: BaseException) -> HeadraceError:
    """The error that stands for a stray `CancelledError`."""
    error = HeadraceError("CancelledError was raised, though nothing here was cancelled")
    error.__cause__ = cancellation
    return error


def raise_all(errors: list[Exception]) -> None:
    """Raise a single error as itself, and several as a group."""
    if len(errors) > 1:
        raise ExceptionGroup("several things went wrong", errors)
    if errors:
        raise errors[0]
