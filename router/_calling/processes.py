"""Calling a function in other processes."""

import importlib
import itertools
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import anyio

from headrace._backoff import Backoff
from headrace._calling.function import Function
from headrace._calling.process_frames import pack_error, pack_message
from headrace._calling.process_parent import Call, WorkerProcess
from headrace._calling.wrapper import WrappedFunction
from headrace._checks import check_count
from headrace._context import current_context
from headrace._errors import ArgumentError, RetryLater, describe
from headrace._log import Log
from headrace._loops import Notifier
from headrace._message import Message
from headrace._tasks import background

_ASYNC_CALLS_PER_WORKER = 8
_RESTART = Backoff(initial=0.05, maximum=10.0)


def in_processes(
    func: Callable[..., Any], workers: int = 4
) -> Callable[[Message], Awaitable[Sequence[Message]]]:
    """A handler function that runs `func` in worker processes, each with its own event loop.

    Middleware, order and acks stay in this process. A worker that dies is replaced, and its
    messages are nacked. `concurrency` defaults to one call a worker, or eight if `func` is async.

    Args:
        func: A handler function, `def` or `async def`, at the top level of a module. Each worker
            imports that module, so a script must keep its start under `if __name__ == "__main__"`.
        workers: How many processes to run.
    """
    return _Pool(Function(func), check_count("workers", workers))


class _Pool(WrappedFunction):
    def __init__(self, function: Function, size: int) -> None:
        each = _ASYNC_CALLS_PER_WORKER if function.is_async else 1
        self.handler_defaults = {"concurrency": size * each}
        self.handler_functions = [function]
        self.func = function.func
        self._function = function
        function._runs_here = False
        self._name = function.name
        self._size = size
        self._numbers = itertools.count()
        self._ready: list[WorkerProcess] = []
        self._waiting_to_run_alone = 0
        self._changed = Notifier()
        self._log = Log(function=self._name)

    async def __call__(self, message: Message) -> Sequence[Message]:
        self._require_entered()
        if self._function._skips(message):
            return ()
        return await self._outputs_of(message, None)

    async def _call_with(self, second: Any, message: Message) -> Message:
        """Call the function with JSON and `second`. The payload is its result, as JSON.

        The process gets a copy of `second`. What it sends with `relay` is given to the original's,
        and at a cancel its state is brought up to date.
        """
        self._require_entered()
        return (await self._outputs_of(message, second))[0]

    async def _outputs_of(self, message: Message, second: Any) -> Sequence[Message]:
        call = await self._dispatch(Call(message, second))
        if call.crashed_with_others and message._acked is None:
            # Any of that worker's calls may have killed it. Alone, the others lose no attempt.
            call = await self._dispatch(Call(message, second, alone=True))
        if call.error is not None:
            raise call.error
        return call.outputs

    async def _dispatch(self, call: Call) -> Call:
        context, message = current_context(), call.message
        self._waiting_to_run_alone += call.alone
        try:
            if not self._workers_for(call):
                with context.unless_stopping():
                    await self._changed.until(lambda: self._workers_for(call))
        finally:
            self._waiting_to_run_alone -= call.alone
            self._changed.notify()
        worker = min(self._workers_for(call), key=lambda worker: len(worker.calls))
        info = replace(context.info, publisher=None)
        caller = (info, context.identity, context.concurrency, pickle.dumps(context.codec))
        given = context.router_scope.overrides
        overrides = pickle.dumps(self._function._plan(given).overridden) if given else None
        last_error = message.last_error and pack_error(message.last_error)
        number = next(self._numbers)
        details = (
            pack_message(message),
            last_error,
            overrides,
            call.second and pickle.dumps(call.second),
        )
        worker.send("call", number, caller, *details)
        worker.calls[number] = call
        try:
            await call.ended.wait()
        except anyio.get_cancelled_exc_class():
            # The message must not come back while the worker is still busy with it.
            with anyio.CancelScope(shield=True), context.overdue.scope():
                await worker.cancel(number, call)
            if isinstance(call.error, RetryLater) and not (message.withdrawn or context.stopping):
                raise call.error from None  # It timed out while its codec was in an outage.
            raise
        finally:
            self._changed.notify()
        return call

    def _workers_for(self, call: Call) -> list[WorkerProcess]:
        if call.alone:
            return [worker for worker in self._ready if not worker.calls]
        if self._waiting_to_run_alone:
            return []
        return [w for w in self._ready if not any(other.alone for other in w.calls.values())]

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        pickled = self._pickle_function()
        outcomes: list[str | None] = []
        async with background() as tasks:
            for _ in range(self._size):
                tasks.start_soon(self._supervise_worker, pickled, outcomes)
            await self._changed.until(lambda: any(outcomes) or len(outcomes) == self._size)
            if reason := next(filter(None, outcomes), None):
                raise self._refusal(reason)
            yield

    async def _supervise_worker(self, pickled: bytes, outcomes: list[str | None]) -> None:
        """Run one worker after another. The first's start, good or bad, goes in `outcomes`."""
        failures = 0
        for generation in itertools.count():
            async with WorkerProcess().running(pickled) as worker:
                refusal = await worker.wait_ready()
                if generation == 0:
                    outcomes.append(refusal)
                self._changed.notify()
                if refusal is None:
                    failures = 0
                    self._ready.append(worker)
                    try:
                        await worker.receive()
                    finally:
                        self._ready.remove(worker)
            if generation or refusal is None:
                self._log.error("replacing a worker process", reason=refusal or worker.exit_reason)
            failures += 1
            await anyio.sleep(_RESTART.delay(failures))

    def _pickle_function(self) -> bytes:
        """With the codec's class, so that importing that takes none of the first call's time."""
        func: object = self.func
        with suppress(ImportError, AttributeError):
            name = (self.func.__module__, self.func.__qualname__)
            if _resolve(*name) is self:  # As a decorator, we have taken the function's name.
                func = _Undecorated(*name)
        try:
            return pickle.dumps((func, type(current_context().codec)))
        except Exception as error:
            raise self._refusal(describe(error)) from None

    def _refusal(self, reason: str) -> ArgumentError:
        return ArgumentError(
            f"a worker process cannot import {self._name} ({reason}). Define it at the top level "
            'of a module, and start a script under `if __name__ == "__main__":`'
        )


@dataclass
class _Undecorated:
    """Unpickles as the function inside the pool that goes by this name."""

    module: str
    qualname: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _resolve, (self.module, f"{self.qualname}.func")


def _resolve(module: str, qualname: str) -> Any:
    return attrgetter(qualname)(importlib.import_module(module))
