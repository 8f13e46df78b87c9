"""The parent's end of a worker process."""

import multiprocessing
import pickle
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
from anyio.abc import SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from headrace._calling import process_child
from headrace._calling.process_frames import HEADER, frame, unpack_error, unpack_message
from headrace._errors import HeadraceError
from headrace._message import Message
from headrace._tasks import background
from headrace.backend._batching import Batcher

_CANCEL_GRACE = 2.0
_EXIT_POLL = 0.5
_HUNG_UP = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError)

_setups: list[Callable[[], object]] = []


def on_worker_start(setup: Callable[[], object]) -> None:
    """Have each later worker of `in_processes` call `setup` before it imports its function.

    It is for settings that a new process does not inherit, such as the log's. It must be picklable.
    """
    _setups.append(setup)


class WorkerTraceback(Exception):
    """Stands as the cause of an error from a worker process, to show where it was raised."""


@dataclass(slots=True)
class Call:
    """A message given to a worker, and how its call ended."""

    message: Message
    second: Any = None
    alone: bool = False
    crashed_with_others: bool = False
    ended: anyio.Event = field(default_factory=anyio.Event)
    outputs: Sequence[Message] = ()
    error: Exception | None = None


class WorkerProcess:
    """One process, and the calls that it has been given."""

    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}
        self.exit_reason = "a worker process died"

    @asynccontextmanager
    async def running(self, pickled: bytes) -> AsyncIterator["WorkerProcess"]:
        ours, theirs = socket.socketpair()
        # Spawned, since a fork would copy the event loop, its sockets and any lock that is held.
        self._process = process = multiprocessing.get_context("spawn").Process(
            target=process_child.main, args=(theirs, pickled, _setups), name="headrace-worker"
        )
        with ours:
            with theirs:
                process.start()
            try:
                async with await SocketStream.from_socket(ours) as self._stream:
                    self._frames = BufferedByteReceiveStream(self._stream)
                    async with background(partial(self._notice_exit, ours)) as tasks:
                        self._unsent: Batcher[None, bytes] = Batcher(self._write, tasks.start_soon)
                        yield self
            finally:
                ours.close()
                with anyio.move_on_after(process_child.EXIT_GRACE, shield=True):
                    while process.is_alive():
                        await anyio.sleep(0.005)
                process.kill()
                process.join()
                self.exit_reason = (
                    f"worker process {process.pid} died, with status {process.exitcode}"
                )
                for call in self.calls.values():
                    call.error = HeadraceError(self.exit_reason)
                    call.crashed_with_others = len(self.calls) > 1
                    call.ended.set()

    def send(self, *parts: object) -> None:
        with suppress(RuntimeError):  # The worker has gone, and its calls are about to be ended.
            self._unsent.add(None, frame(*parts))

    async def cancel(self, number: int, call: Call) -> None:
        """Have a call end, by killing the process if it does not react."""
        self.send("cancel", number, call.second and call.second.__getstate__())
        with anyio.move_on_after(_CANCEL_GRACE):
            await call.ended.wait()
            return
        self._process.kill()
        await call.ended.wait()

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
                if kind == "relayed":
                    await call.second.relay(*details)
                    continue
                if kind == "returned":
                    call.outputs = [unpack_message(Message(), m) for m in details[0]]
                elif kind == "raised":
                    call.error = unpack_error(details[0])
                    call.error.__cause__ = WorkerTraceback(f"\n{details[1].rstrip()}")
                self.calls.pop(number).ended.set()

    async def _next_frame(self) -> Any:
        (size,) = HEADER.unpack(await self._frames.receive_exactly(HEADER.size))
        return pickle.loads(await self._frames.receive_exactly(size))

    async def _write(self, _key: None, frames: list[bytes]) -> None:
        with suppress(*_HUNG_UP):
            await self._stream.send(b"".join(frames))

    async def _notice_exit(self, connection: socket.socket) -> None:
        """A process that the worker has forked keeps the socket open after the worker's death."""
        while self._process.is_alive():
            await anyio.sleep(_EXIT_POLL)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RD)
