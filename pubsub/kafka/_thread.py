"""A thread with an event loop of its own, on which aiokafka's clients run.

Those clients retry without a deadline, in tasks that nobody can reach, and a `stop()` that is cut
short leaves heartbeats running. On a loop of their own that does no harm: callers keep their
deadlines from outside, and ending the thread ends every task and connection on it. Heartbeats also
go on while the application's loop is blocked.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakSet

import anyio

from headrace import BrokerError
from headrace.pubsub.kafka._internals import creating_no_topic, holds_password

T = TypeVar("T")
Args = TypeVarTuple("Args")

_OWNER_CHECK_INTERVAL = 5.0
_CLOSED = "the connection to Kafka was closed"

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
        if not self.is_open:
            raise BrokerError(_CLOSED)
        # `run_coroutine_threadsafe` would add a future with locks, which a publish can feel.
        owner, tasks = asyncio.get_running_loop(), []
        answer: asyncio.Future[asyncio.Task[T]] = owner.create_future()

        def start() -> None:
            tasks.append(self._loop.create_task(function(*args)))
            tasks[0].add_done_callback(lambda task: _call_on(owner, settle, task))

        def settle(task: asyncio.Task[T]) -> None:
            if not answer.done():
                answer.set_result(task)

        self._loop.call_soon_threadsafe(start)
        try:
            task = await answer
        except asyncio.CancelledError:
            _call_on(self._loop, lambda: tasks[0].cancel())
            raise
        if task.cancelled():
            raise BrokerError(_CLOSED)
        return task.result()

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
        _call_on(self._loop, self._ending.set)

    def run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        finally:
            self.ended.set_result(None)

    async def _serve(self) -> None:
        while not (self._ending.is_set() or self._owner.is_closed()):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), _OWNER_CHECK_INTERVAL)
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


def _call_on(
    loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: object
) -> None:
    with suppress(RuntimeError):  # That loop has ended.
        loop.call_soon_threadsafe(function, *args)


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
        transport.write = lambda request: write(creating_no_topic(request))
        return transport, protocol


def _filter_log(record: logging.LogRecord) -> bool:
    """Drop the request that holds the password, and move aiokafka's other lines to DEBUG.

    In an outage it logs every retry, and headrace reports the outage itself. Lines with a traceback
    stay as they are, as do those of clients that are not ours.
    """
    if not isinstance(threading.current_thread(), LoopThread) or record.exc_info:
        return True
    if any(map(holds_password, record.args or ())):
        return False
    record.levelno, record.levelname = logging.DEBUG, "DEBUG"
    return logging.getLogger(record.name).isEnabledFor(logging.DEBUG)
