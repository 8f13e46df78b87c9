"""Calling a function in other processes."""

import importlib
import itertools
import multiprocessing
import pickle
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import anyio
from anyio.abc import SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from headrace import _frames, _process_worker
from headrace._arguments import check_count
from headrace._backoff import Backoff
from headrace._context import handler_context
from headrace._errors import ArgumentError, HeadraceError, describe
from headrace._function import Function
from headrace._log import SparingLog, default_logger
from headrace._message import Message
from headrace._tasks import Bell, background

_ASYNC_CALLS_PER_WORKER = 8
_RESTART = Backoff(initial=0.05, maximum=10.0)
_HUNG_UP = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError)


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


class WorkerTraceback(Exception):
    """Stands as the cause of an error from a worker process, to show where it was raised."""


@dataclass(slots=True)
class _Call:
    message: Message
    ended: anyio.Event = field(default_factory=anyio.Event)
    outputs: Sequence[Message] = ()
    error: Exception | None = None


class _Pool:
    def __init__(self, function: Function, size: int) -> None:
        each = _ASYNC_CALLS_PER_WORKER if function.signature.is_async else 1
        self.handler_defaults = {"concurrency": size * each}
        self.func = function.signature.func
        self._name = function.signature.name
        self._size = size
        self._numbers = itertools.count()
        self._ready: list[_Worker] = []
        self._changed = Bell()
        self._log = SparingLog(default_logger(), function=self._name)

    async def __aenter__(self) -> None:
        self._running: AbstractAsyncContextManager[None] = self._run()
        await self._running.__aenter__()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._running.__aexit__(*exc_info)

    async def __call__(self, message: Message) -> Sequence[Message]:
        context = handler_context()
        if not self._ready:
            with context.unless_closing():
                await self._changed.until(lambda: self._ready)
        worker = min(self._ready, key=lambda worker: len(worker.calls))
        caller = (replace(context.info, publisher=None), context.identity, context.concurrency)
        last_error = message.last_error and _frames.pack_error(message.last_error)
        number, call = next(self._numbers), _Call(message)
        worker.send("call", number, caller, _frames.pack_message(message), last_error)
        worker.calls[number] = call
        try:
            await call.ended.wait()
        except anyio.get_cancelled_exc_class():
            # The message must not come back while the worker is still busy with it.
            worker.send("cancel", number)
            with anyio.CancelScope(shield=True), context.overdue.scope():
                await call.ended.wait()
            raise
        if call.error is not None:
            raise call.error
        return call.outputs

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        pickled = self._pickle_function()
        outcomes: list[str | None] = []
        async with background() as tasks:
            for _ in range(self._size):
                tasks.start_soon(self._keep_a_worker, pickled, outcomes)
            await self._changed.until(lambda: any(outcomes) or len(outcomes) == self._size)
            if reason := next(filter(None, outcomes), None):
                raise self._refusal(reason)
            yield

    async def _keep_a_worker(self, pickled: bytes, outcomes: list[str | None]) -> None:
        """Run one worker after another. The first's start, good or bad, goes in `outcomes`."""
        failures = 0
        for generation in itertools.count():
            async with _Worker().running(pickled) as worker:
                refusal = await worker.wait_ready()
                if generation == 0:
                    outcomes.append(refusal)
                self._changed.ring()
                if refusal is None:
                    failures = 0
                    self._ready.append(worker)
                    try:
                        await worker.receive()
                    finally:
                        self._ready.remove(worker)
            if generation or refusal is None:
                self._log.error("replacing a worker process", reason=refusal or worker.fate)
            failures += 1
            await anyio.sleep(_RESTART.delay(failures))

    def _pickle_function(self) -> bytes:
        with suppress(ImportError, AttributeError):
            name = (self.func.__module__, self.func.__qualname__)
            if _resolve(*name) is self:  # As a decorator, we have taken the function's name.
                return pickle.dumps(_Undecorated(*name))
        try:
            return pickle.dumps(self.func)
        except Exception as error:
            raise self._refusal(describe(error)) from None

    def _refusal(self, reason: str) -> ArgumentError:
        return ArgumentError(
            f"a worker process cannot import {self._name} ({reason}). Define it at the top level "
            'of a module, and start a script under `if __name__ == "__main__":`'
        )


class _Worker:
    """The parent's end of one worker process."""

    def __init__(self) -> None:
        self.calls: dict[int, _Call] = {}
        self.fate = "a worker process died"
        self._unsent: list[bytes] = []
        self._more_to_send = Bell()

    @asynccontextmanager
    async def running(self, pickled: bytes) -> AsyncIterator["_Worker"]:
        ours, theirs = socket.socketpair()
        # Spawned, since a fork would copy the event loop, its sockets and any lock that is held.
        process = multiprocessing.get_context("spawn").Process(
            target=_process_worker.main, args=(theirs, pickled), name="headrace-worker"
        )
        with ours:
            with theirs:
                process.start()
            try:
                async with await SocketStream.from_socket(ours) as self._stream:
                    self._frames = BufferedByteReceiveStream(self._stream)
                    async with background(self._keep_sending):
                        yield self
            finally:
                ours.close()
                with anyio.move_on_after(_process_worker.EXIT_GRACE, shield=True):
                    while process.is_alive():
                        await anyio.sleep(0.005)
                process.kill()
                process.join()
                self.fate = f"worker process {process.pid} died, with status {process.exitcode}"
                for call in self.calls.values():
                    call.error = HeadraceError(self.fate)
                    call.ended.set()

    def send(self, *parts: object) -> None:
        self._unsent.append(_frames.frame(*parts))
        self._more_to_send.ring()

    async def wait_ready(self) -> str | None:
        """None once the worker can take calls, else why it cannot."""
        try:
            kind, *reason = await self._next_frame()
        except _HUNG_UP:
            return "it exited while starting; its own error is on standard error"
        return None if kind == "ready" else reason[0]

    async def receive(self) -> None:
        """Act on what the worker sends, until it dies."""
        with suppress(*_HUNG_UP):
            while True:
                kind, number, *details = await self._next_frame()
                if (call := self.calls.get(number)) is None:
                    continue
                if kind == "decided":
                    call.message._decide(*details)
                    continue
                if kind == "returned":
                    call.outputs = [_frames.unpack_message(Message(), m) for m in details[0]]
                elif kind == "raised":
                    call.error = _frames.unpack_error(details[0])
                    call.error.__cause__ = WorkerTraceback(f"\n{details[1].rstrip()}")
                self.calls.pop(number).ended.set()

    async def _next_frame(self) -> Any:
        (size,) = _frames.HEADER.unpack(await self._frames.receive_exactly(_frames.HEADER.size))
        return pickle.loads(await self._frames.receive_exactly(size))

    async def _keep_sending(self) -> None:
        with suppress(*_HUNG_UP):
            while True:
                await self._more_to_send.until(lambda: self._unsent)
                frames, self._unsent = self._unsent, []
                await self._stream.send(b"".join(frames))


@dataclass
class _Undecorated:
    """Unpickles as the function inside the pool that goes by this name."""

    module: str
    qualname: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _resolve, (self.module, f"{self.qualname}.func")


def _resolve(module: str, qualname: str) -> Any:
    return attrgetter(qualname)(importlib.import_module(module))
