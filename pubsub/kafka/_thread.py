"""A thread with an event loop of its own, on which aiokafka's clients run.

Those clients retry without a deadline, in tasks that nobody can reach, and a `stop()` that is cut
short leaves heartbeats running. On a loop of their own that does no harm: callers keep their
deadlines from outside, and ending the thread ends every task and connection on it. Heartbeats also
go on while the application's loop is blocked.
"""

import asyncio
import logging
import struct
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakSet

import anyio

from headrace import BrokerError

T = TypeVar("T")
Args = TypeVarTuple("Args")

_METADATA_VERSIONS = [struct.pack(">hh", 3, version) for version in range(4, 8)]

_logger = logging.getLogger("aiokafka")


class LoopThread(threading.Thread):
    """Starts at once, and serves the event loop that made it until `end`, or until that closes."""

    def __init__(self) -> None:
        super().__init__(name="headrace-kafka", daemon=True)
        self._owner = asyncio.get_running_loop()
        self._loop = _Loop()
        self._ending = asyncio.Event()
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()
        self.is_open = True
        for name in list(logging.root.manager.loggerDict):
            if name.partition(".")[0] == "aiokafka":
                logging.getLogger(name).addFilter(_filter_log)
        self.start()

    async def call(self, function: Callable[[*Args], Coroutine[Any, Any, T]], *args: *Args) -> T:
        """Await `function(*args)` on the thread. Cancellation is passed on, and not waited for."""
        if self.is_open:
            call = asyncio.run_coroutine_threadsafe(function(*args), self._loop)
            try:
                await asyncio.wait([answer := asyncio.wrap_future(call)])
            finally:
                answer.cancel()
            if not answer.cancelled():
                return answer.result()
        raise BrokerError("the connection to Kafka was closed")

    def end(self, last_step: Callable[[], Coroutine[Any, Any, None]], seconds: float) -> None:
        """Give `last_step` that long, and then cancel all that is left."""

        async def step_and_end() -> None:
            try:
                await asyncio.wait([asyncio.create_task(last_step())], timeout=seconds)
            finally:
                self._ending.set()

        if self.is_open:
            self.is_open = False
            self._last = asyncio.run_coroutine_threadsafe(step_and_end(), self._loop)

    def abort(self) -> None:
        """Cut the last step short."""
        with suppress(RuntimeError):  # It has ended already.
            self._loop.call_soon_threadsafe(self._ending.set)

    def run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        finally:
            self.ended.set_result(None)

    async def _serve(self) -> None:
        while not (self._ending.is_set() or self._owner.is_closed()):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), 1.0)
        self.is_open = False
        # Over and over, since some of aiokafka's tasks catch a cancellation and wait again.
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.01)
        for transport in list(self._loop.transports):
            with suppress(AttributeError):  # which one with TLS raises if it is closed
                transport.abort()
        await asyncio.sleep(0)


async def wait_ended(threads: Iterable[LoopThread], seconds: float) -> None:
    """Wait until the threads are gone, or for that long."""
    threads = list(threads)
    with anyio.move_on_after(seconds):
        for thread in threads:
            await asyncio.wrap_future(thread.ended)
            thread.join()


class _Loop(asyncio.SelectorEventLoop):
    """Knows its connections, since a consumer that could not finish stopping leaves them open."""

    def __init__(self) -> None:
        super().__init__()
        self.transports: WeakSet[asyncio.Transport] = WeakSet()
        self.set_exception_handler(lambda _, context: _logger.debug("%s", context))

    async def create_connection(self, *args: Any, **options: Any) -> Any:
        transport: Any
        transport, protocol = await super().create_connection(*args, **options)
        self.transports.add(transport)
        write = transport.write
        transport.write = lambda request: write(_creating_no_topic(request))
        return transport, protocol


def _creating_no_topic(request: Any) -> Any:
    """Clear the flag that ends a request for metadata, for which aiokafka has no option.

    Otherwise a client's next refresh could have the broker make a deleted topic again.
    """
    return request[:-1] + b"\0" if request[4:8] in _METADATA_VERSIONS else request


def _filter_log(record: logging.LogRecord) -> bool:
    """Drop the request that holds the password, and move aiokafka's other lines to DEBUG.

    In an outage it logs every retry, and headrace reports the outage itself. Lines with a traceback
    stay as they are, as do those of clients that are not ours.
    """
    if not isinstance(threading.current_thread(), LoopThread) or record.exc_info:
        return True
    if any(type(arg).__name__.startswith("SaslAuthenticate") for arg in record.args or ()):
        return False
    record.levelno, record.levelname = logging.DEBUG, "DEBUG"
    return logging.getLogger(record.name).isEnabledFor(logging.DEBUG)
