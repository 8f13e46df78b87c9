"""Tasks that are cheap enough to start one for each message.

An anyio task costs about 50 microseconds and a bare asyncio one 5, while a whole message has 10. So
on asyncio these are bare tasks, unless the loop has a task factory, each inside a cancel scope of
its own. They are owned all the same: an error in one fails the block, and none outlives it.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import copy_context
from typing import Any

import anyio

from headrace._loops import EventLoop
from headrace._tasks import task_group

_InScope = Callable[[anyio.CancelScope], Awaitable[None]]

_NAME = "headrace"


class Tasks:
    """A task group. Its tasks inherit context variables from where it was made."""

    def __init__(self) -> None:
        loop = EventLoop()
        self._bare = loop.is_asyncio and loop.native.get_task_factory() is None
        self._context = copy_context()
        self._running: dict[anyio.CancelScope, asyncio.Task[None] | None] = {}
        self._loop = loop.native
        self._new_scope = type(anyio.CancelScope())  # spares anyio finding its backend each time
        self.cancelled = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Allow `start` during the block. Leaving it waits for the tasks."""
        async with task_group() as self._group:
            try:
                yield
                await self._join()
            except BaseException:
                self.cancel()
                with anyio.CancelScope(shield=True):
                    await self._join()
                raise

    def start(self, function: Callable[..., Awaitable[None]], *args: Any) -> anyio.CancelScope:
        """Run `function(*args)` in a new task, inside the scope that is returned."""
        return self.start_in_scope(lambda _: function(*args))

    def start_in_scope(self, function: _InScope) -> anyio.CancelScope:
        """As `start`, for a function that takes that scope."""
        scope, task = self._new_scope(), None
        if self.cancelled:
            scope.cancel()
        if self._bare:
            run = self._run(scope, function)
            task = asyncio.Task(run, loop=self._loop, name=_NAME, context=self._context.copy())
        else:
            self._context.run(self._group.start_soon, self._run, scope, function)
        self._running[scope] = task
        return scope

    def cancel(self) -> None:
        """Cancel every task, present and future."""
        self.cancelled = True
        for scope in self._running:
            scope.cancel()

    async def _run(self, scope: anyio.CancelScope, function: _InScope) -> None:
        try:
            with scope:
                await function(scope)
        except BaseException as error:
            interrupts = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)
            if not self._bare or isinstance(error, interrupts):
                raise
            self._group.start_soon(_raise, error)
        finally:
            del self._running[scope]

    async def _join(self) -> None:
        while tasks := [task for task in self._running.values() if task and not task.done()]:
            await asyncio.wait(tasks)


async def _raise(error: BaseException) -> None:
    raise error
