"""Deadlines, task groups and cancellation, where anyio's own do not suffice."""

import asyncio
import math
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup

from headrace._errors import HeadraceError, describe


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

    def exempt(self, scope: anyio.CancelScope) -> None:
        """Let a block that has not been cancelled yet run on past the moment."""
        del self._scopes[scope]
        scope.deadline = math.inf


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """An anyio task group that raises a single error as itself, not in an `ExceptionGroup`."""
    with _ungrouped():
        async with anyio.create_task_group() as tasks:
            yield tasks


@contextmanager
def _ungrouped() -> Iterator[None]:
    try:
        yield
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error, context = group.exceptions[0], group.exceptions[0].__context__
        try:
            raise error
        finally:
            error.__context__ = context  # and not the group


@asynccontextmanager
async def background(*loops: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[TaskGroup]:
    """Run `loops`, and whatever is added to the yielded task group, until the block ends."""
    async with task_group() as tasks:
        for loop in loops:
            tasks.start_soon(loop)
        yield tasks
        tasks.cancel_scope.cancel()


@asynccontextmanager
async def supervised(
    serve: Callable[[], Awaitable[None]], stop: Callable[[float | None], None]
) -> AsyncIterator[None]:
    """Run `serve` beside the block, and let it wind down however the block ends.

    Leaving calls `stop(None)`, being cancelled `stop(0)`, and both wait for `serve` to return. It
    runs in a shielded task of its own, because no shield can protect the caller's task from
    asyncio's `Task.cancel`. If `serve` fails, the block is cancelled and the error is raised.

    The block may end in another task than it began in, as a pytest-asyncio fixture's does.
    """
    host, finished = anyio.get_current_task(), anyio.Event()
    errors: list[Exception] = []

    async def run_shielded() -> None:
        with anyio.CancelScope(shield=True):
            try:
                await serve()
            except Exception as error:
                errors.append(error)
                if host in anyio.get_running_tasks():
                    tasks.cancel_scope.cancel()
            finally:
                finished.set()

    async with AsyncExitStack() as stack:
        tasks = await anyio.create_task_group().__aenter__()

        @stack.push_async_exit
        async def leave(*exc_info: Any) -> bool | None:
            # Only the task that entered a group can leave it. Left open, this one holds nothing.
            with _ungrouped():
                return anyio.get_current_task() == host and await tasks.__aexit__(*exc_info)

        tasks.start_soon(run_shielded)
        try:
            try:
                yield
            except Exception as error:
                if error not in errors:
                    errors.append(error)
            stop(None)
            await finished.wait()
        finally:
            if not finished.is_set():
                stop(0)
    raise_all(errors)


def is_cancelled() -> bool:
    """Whether a scope around the caller is cancelled."""
    return anyio.current_effective_deadline() == -math.inf


class CatchUnexpectedCancel:
    """Turns a `CancelledError` that no scope asked for into an error like any other.

    Code raises one when it awaits a task or a future that something else has cancelled, and anyio
    would cancel a whole task group over it.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, asyncio.CancelledError) and not is_cancelled():
            raise as_failure(error)


def as_failure(raised: BaseException) -> Exception:
    """What a user's code raised, as an error that fails its attempt and nothing else."""
    if isinstance(raised, Exception) and not isinstance(raised, StopIteration):
        return raised
    error: Exception = RuntimeError(f"the function raised {describe(raised)}")
    if isinstance(raised, asyncio.CancelledError):
        error = HeadraceError("CancelledError was raised, though nothing here was cancelled")
    error.__cause__ = raised
    return error


@types.coroutine
def stepped(
    call: Coroutine[Any, Any, Any], run: Callable[..., Any], awaited: object
) -> Generator[Any, Any, Any]:
    """Await the rest of a call that has yielded `awaited`. `run(step, value)` takes each step."""
    step: Any
    while True:
        try:
            step, value = call.send, (yield awaited)
        except BaseException as thrown:
            step, value = call.throw, thrown
        try:
            awaited = run(step, value)
        except StopIteration as returned:
            return returned.value
        finally:
            value = None


def raise_all(errors: list[Exception]) -> None:
    """Raise a single error as itself, and several as a group."""
    if len(errors) > 1:
        raise ExceptionGroup("several things went wrong", errors)
    if errors:
        raise errors[0]
