"""Running transactions off the event loop.

A step is a plain function that is given an open transaction. It runs in one of a few threads, each
with a connection, so a step serves both databases and any event loop, and no lock in the database
is ever held while a busy loop gets round to the next statement.

A step whose caller has timed out or been cancelled is rolled back, unless its commit has begun. So
whatever takes the same lock afterwards sees all that the step will ever do.

A server at its limit refuses new connections. A step then waits for one that is already open.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import copy_context
from time import monotonic
from typing import Any, Generic, TypeVar

import anyio

from headrace import BrokerError, LifecycleError
from headrace.pubsub.sql._driver import ConnectError, Connection, Driver, Sql

T = TypeVar("T")
Step = Callable[[Sql], T]

_READERS = 2
_IDLE_LIFE = 60.0
_CLOSE_WAIT = 1.0
_RECONNECT_AFTER = 1.0


class Database:
    """Runs steps, each in a transaction, and gives up on one after `timeout` seconds."""

    def __init__(self, driver: Driver, timeout: float) -> None:
        self.driver = driver
        self.closed = False
        self._timeout = timeout
        self._pools: dict[tuple[int, bool], _Pool] = {}  # by process: threads do not survive a fork

    async def write(self, step: Step[T], lock: bytes | None = None) -> T:
        """The step's result, once it is committed. Steps with the same `lock` take turns."""
        return await self._result_of(step, True, lock)

    async def read(self, step: Step[T]) -> T:
        """The result of a step that changes nothing, and so waits for no writer."""
        return await self._result_of(step, False, None)

    def run_blocking(self, step: Step[T], *, writes: bool = True) -> T:
        """As `write` or `read`, for a thread that may block."""
        future = self.start(step, writes)
        try:
            return future.result(self._timeout)
        except TimeoutError:
            raise self._timed_out() from None
        finally:
            future.cancel()

    def start(self, step: Step[T], writes: bool = True, lock: bytes | None = None) -> Future[T]:
        """Begin a step without waiting for it."""
        call = _Call(step, writes, lock, monotonic() + self._timeout, self._too_slow)
        pool = self._pool(writes)
        if pool.is_open or not pool.was_refused or not self._pass_on(call):
            pool.put(call)
        return call.future

    def check_usable(self) -> None:
        """Refuse new work after a close."""
        if self.closed:
            raise BrokerError(f"the backend for {self.driver.name} is closed", permanent=True)

    async def aclose(self) -> None:
        """Close each connection once it is idle. A member that is still open can yet leave."""
        self.closed = True
        pools = [self._pool(True), self._pool(False)]
        for pool in pools:
            pool.keep_nothing()
        with anyio.move_on_after(_CLOSE_WAIT, shield=True):
            while any(pool.threads for pool in pools):
                await anyio.sleep(0.002)

    async def _result_of(self, step: Step[T], writes: bool, lock: bytes | None) -> T:
        loop = running_loop()
        future = self.start(step, writes, lock)
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.wrap_future(future, loop=loop)
        except TimeoutError:
            raise self._timed_out() from None
        finally:
            future.cancel()

    def _pass_on(self, call: "_Call[Any]") -> bool:
        """Queue a call for a connection that is open. Returns False if none is."""
        for pool in (self._pool(call.writes), self._pool(not call.writes)):
            if pool.is_open:
                pool.put(call)
                return True
        return False

    def _timed_out(self) -> BrokerError:
        for writes in (True, False):
            self._pool(writes).interrupt_overdue()
        return self._too_slow()

    def _too_slow(self) -> BrokerError:
        driver = self.driver
        return BrokerError(
            f"{driver.name} gave no answer in {self._timeout:g} s: {driver.too_slow}"
        )

    def _pool(self, writes: bool) -> "_Pool":
        if (pool := self._pools.get(key := (os.getpid(), writes))) is None:
            size = self.driver.writers if writes else _READERS
            pool = self._pools.setdefault(key, _Pool(self.driver, size, self._pass_on))
        return pool


def running_loop() -> asyncio.AbstractEventLoop:
    """The caller's loop, which must be asyncio's."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise LifecycleError("the SQL backends run on asyncio only") from None


class _Call(Generic[T]):
    def __init__(
        self,
        step: Step[T],
        writes: bool,
        lock: bytes | None,
        deadline: float,
        late: Callable[[], BrokerError],
    ) -> None:
        self.future: Future[T] = Future()  # It is never marked as running, so it can be cancelled.
        self.writes = writes
        self.deadline = deadline
        self._step = step
        self._lock = lock
        self._late = late
        self._context = copy_context()

    def run(self, connection: Connection) -> None:
        """Settle the future, unless this raises `ConnectError`."""
        try:
            self._check()
            with connection.transaction(self.writes, self._lock, self._check) as sql:
                result = self._context.run(self._step, sql)
                self._check()
        except ConnectError:
            raise
        except BaseException as error:
            self.fail(error)
        else:
            with suppress(InvalidStateError):
                self.future.set_result(result)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def _check(self) -> None:
        if self.future.cancelled() or monotonic() > self.deadline:
            raise self._late()


class _Pool:
    """Threads that start on demand and end when idle.

    `ThreadPoolExecutor` would refuse work once the main thread has ended, and hold up an exit.
    """

    def __init__(self, driver: Driver, size: int, pass_on: Callable[[_Call[Any]], bool]) -> None:
        self.threads = 0
        self._driver = driver
        self._size = size
        self._pass_on = pass_on
        self._connections: set[Connection] = set()
        self._refused_until = 0.0
        self._calls: deque[_Call[Any]] = deque()
        self._running: dict[Connection, _Call[Any]] = {}
        self._idle = 0
        self._idle_life = _IDLE_LIFE
        self._changed = threading.Condition()

    @property
    def is_open(self) -> bool:
        """Whether any of its threads is connected."""
        return any(connection.is_open for connection in self._connections.copy())

    @property
    def was_refused(self) -> bool:
        """Whether it has just failed to open a connection."""
        return monotonic() < self._refused_until

    def put(self, call: _Call[Any]) -> None:
        with self._changed:
            self._calls.append(call)
            self._changed.notify()
            size = 1 if self.was_refused else self._size
            if len(self._calls) > self._idle and self.threads < size:
                threading.Thread(target=self._work, name="headrace-sql", daemon=True).start()
                self.threads += 1

    def interrupt_overdue(self) -> None:
        for connection, call in list(self._running.items()):
            if monotonic() >= call.deadline:
                connection.interrupt()

    def keep_nothing(self) -> None:
        with self._changed:
            self._idle_life = 0
            self._changed.notify_all()

    def _work(self) -> None:
        self._connections.add(connection := self._driver.connection())
        while True:
            is_spare = False
            while not is_spare and self._take(connection):
                is_spare = not self._run(self._running[connection], connection)
                del self._running[connection]
            connection.close()
            with self._changed:
                if not self._calls or (is_spare and self.threads > 1):
                    self._connections.remove(connection)
                    self.threads -= 1
                    return

    def _run(self, call: _Call[Any], connection: Connection) -> bool:
        """Returns False if it has left the call to another connection."""
        try:
            call.run(connection)
        except ConnectError as error:
            self._refused_until = monotonic() + _RECONNECT_AFTER
            if self._pass_on(call):
                return False
            call.fail(error.reason)
        return True

    def _take(self, connection: Connection) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._calls or not self._idle_life, self._idle_life)
            self._idle -= 1
            if self._calls:
                self._running[connection] = self._calls.popleft()
            return connection in self._running
