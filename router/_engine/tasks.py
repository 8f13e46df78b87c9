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


class Tasks:
    """A task group. Its tasks inherit context variables from where it was made."""

    def __init__(self, *, bare: bool = True) -> None:
        loop = EventLoop()
        self._bare = bare and loop.is_asyncio and loop.native.get_task_factory() is None
        self._context = copy_context()
        self._running: dict[anyio.CancelScope, asyncio.Task[None] | None] = {}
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

    def start(
        self,
        function: Callable[..., Awaitable[None]],
        *args: Any,
        scope: anyio.CancelScope | None = None,
    ) -> anyio.CancelScope:
        """Run `function(*args)` in a new task, inside the scope that is returned."""
        scope, task = scope or anyio.CancelScope(), None
        if self.cancelled:
            scope.cancel()
        if self._bare:
            task = asyncio.Task(self._run(scope, function, args), context=self._context.copy())
        else:
            self._context.run(self._group.start_soon, self._run, scope, function, args)
        self._running[scope] = task
        return scope

    def cancel(self) -> None:
        """Cancel every task, present and future."""
        self.cancelled = True
        for scope in self._running:
            scope.cancel()

    async def _run(
        self, scope: anyio.CancelScope, function: Callable[..., Awaitable[None]], args: Any
    ) -> None:
        try:
            with scope:
                await function(*args)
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
