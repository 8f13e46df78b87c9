"""Running all that is due, on the thread of a test.

A copy of the project's router runs under `async_to_sync`. Whatever is sent to `sync_to_async` from
there runs on the waiting thread, and so sees that thread's transaction.
"""

import inspect
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import anyio
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connections

from headrace import ArgumentError, HandlerFunc, Message, RetryLater, Router
from headrace.integrations.django._bus import bus
from headrace.integrations.django._care import draining
from headrace.integrations.django._router import add_workers, discover, router
from headrace.integrations.django._testing import is_testing
from headrace.jobs import JobQueue
from headrace.lowlevel import check_duration, handler_context, router_context
from headrace.pubsub.cron import Cron

_POLL_INTERVAL = 0.002


def drain(*, advance: float | timedelta = 0) -> None:
    """Run every task and handler that is due, and all that they start, on this thread.

    A test's transaction never commits, so its `on_commit` callbacks are run too. A task's error
    goes to its result, and a handler's is raised.

    Do not also run those callbacks with `captureOnCommitCallbacks`. Plugins, and handlers that read
    another bus, are left out. A function under `in_processes` cannot query the database.

    Args:
        advance: Also run what comes due within this long, without waiting for it.
    """
    seconds = check_duration("advance", advance, allow_zero=True)
    if seconds and not is_testing():
        raise ArgumentError("advance= works only under a test runner, where the bus is in memory")
    discover()
    _run_commit_callbacks()
    async_to_sync(_Drain().run)(seconds)


def _run_commit_callbacks() -> bool:
    """Returns whether there were any."""
    found = False
    for connection in connections.all(initialized_only=True) if is_testing() else ():
        while connection.run_on_commit:
            _, callback, _ = connection.run_on_commit.pop(0)
            callback()
            found = True
    return found


class _Drain:
    """The copy has the router's middleware and overrides, but no plugin or other backend."""

    def __init__(self) -> None:
        self._errors: list[Exception] = []
        self._copy = copy = Router(
            router.name, bus.__wrapped__, close_pubsubs=False, close_when_idle=False
        )
        copy.add_middleware(self._note_errors, *router_context(router).middlewares)
        copy.overrides.update(router.overrides)
        for name, (func, options) in router.added.items():
            original: Any = handler_context(router.handlers[name])
            if _reads_bus(original) or inspect.unwrap(original.subscriber) is bus.__wrapped__:
                options = options | {"middlewares": original.middlewares}
                added = handler_context(copy.add_handler(name, func, **options))
                added.observers[:] = original.observers
        add_workers(copy, concurrency=1)

    async def run(self, seconds: float) -> None:
        token = draining.set(True)
        try:
            async with self._copy:
                await self._settle()
                if seconds and not self._errors:
                    await bus.advance(seconds)
                    await self._settle()
        finally:
            draining.reset(token)
        if self._errors:
            raise self._errors[0]

    async def _settle(self) -> None:
        """One handler may give work to another that has just been looked at, so it looks twice."""
        quiet_looks = 0
        while quiet_looks < 2 and not self._errors:
            await anyio.sleep(_POLL_INTERVAL)
            is_busy = await self._has_work() or await sync_to_async(_run_commit_callbacks)()
            quiet_looks = 0 if is_busy else quiet_looks + 1

    async def _has_work(self) -> bool:
        for handler in self._copy.handlers.values():
            context: Any = handler_context(handler)
            topic, group = context.info.subscribe_topic, context.info.group
            backlog = group and await context.subscriber.backlog(topic, group)
            if not backlog or backlog.waiting + backlog.pending <= backlog.set_aside:
                continue
            if backlog.pending or _reads_bus(context) or await _has_due_job(topic):
                return True
        return False

    def _note_errors(self, handle: HandlerFunc) -> HandlerFunc:
        async def noting(message: Message) -> Sequence[Message]:
            try:
                return await handle(message)
            except RetryLater:
                raise
            except Exception as error:
                self._errors.append(error)
                raise

        return noting if _reads_bus(handler_context()) else handle


async def _has_due_job(queue: str) -> bool:
    """A backlog also counts jobs that wait for their next attempt, and those behind them."""
    queued = await JobQueue(queue, bus).list(state="queued", limit=sys.maxsize)
    held_keys = {job.key for job in queued if job.due_at and job.key and job.attempts}
    return any(j.position is not None and not j.due_at and j.key not in held_keys for j in queued)


def _reads_bus(context: Any) -> bool:
    """Whether the handler reads a topic or a schedule of the bus, and not a queue of jobs."""
    return context.subscriber in (bus, bus.__wrapped__) or isinstance(context.subscriber, Cron)
