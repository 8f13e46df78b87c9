"""A connection that is opened when it is needed, and replaced after any failure.

Clients' own reconnection hides a loss from the code that must withdraw messages for it, and they do
not survive being cancelled at any `await`. So each step runs in a task of its own.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from headrace import BrokerError, HeadraceError
from headrace.lowlevel import describe

_CLOSE_TIMEOUT = 3.0


class Connection(Protocol):
    """One connection to a broker. It is never opened twice."""

    async def open(self, on_lost: Callable[[str], None]) -> None:
        """Connect, and from then on call `on_lost` with the reason if the connection fails."""

    async def ping(self) -> object:
        """Make a round trip to the part of the broker that stores messages."""

    async def aclose(self) -> None:
        """Disconnect, even if `open` did not finish."""


C = TypeVar("C", bound=Connection)
T = TypeVar("T")


class Link(Generic[C]):
    """Runs steps on a connection, in one event loop.

    Args:
        server: Names the broker and its address in errors.

    Attributes:
        current: The connection, if there is one.
        on_drop: Each is called with the reason when the connection is dropped.
    """

    def __init__(self, server: str, make: Callable[[], C], timeout: float) -> None:
        self.current: C | None = None
        self.on_drop: set[Callable[[str], None]] = set()
        self._server = server
        self._make = make
        self._timeout = timeout
        self._reason = f"{server}: the connection was lost"
        self._opening = asyncio.Lock()
        self._steps: set[asyncio.Task[Any]] = set()
        self._closing: set[asyncio.Task[None]] = set()

    async def run(self, step: Callable[[C], Awaitable[T]]) -> T:
        """The step's result, or `BrokerError`. The step goes on if its caller is cancelled."""
        await asyncio.wait([task := self.start(step, self._timeout)])
        return self.result_of(task)

    def result_of(self, task: asyncio.Task[T | HeadraceError]) -> T:
        """The result of a step that has ended, or `BrokerError`."""
        if task.cancelled():
            raise BrokerError(self._reason)
        if isinstance(result := task.result(), HeadraceError):
            raise result
        return result

    def start(
        self, step: Callable[[C], Awaitable[T]], timeout: float | None = None
    ) -> asyncio.Task[T | HeadraceError]:
        """Begin a step. An error that is not ours drops the connection, which cancels all steps."""
        return _start(self._attempt(step, timeout), self._steps)

    def drop(self, connection: C | None, reason: str) -> None:
        """Close the connection in the background, unless it has been dropped before."""
        if connection is None or connection is not self.current:
            return
        self.current, self._reason = None, f"{self._server}: {reason}"
        for task in self._steps:
            task.cancel()
        for callback in list(self.on_drop):
            callback(self._reason)
        _start(_close(connection), self._closing)

    async def aclose(self) -> None:
        """Drop the connection, and wait until it is closed."""
        self.drop(self.current, "the connection was closed")
        if tasks := self._steps | self._closing:
            await asyncio.wait(tasks)

    async def _attempt(
        self, step: Callable[[C], Awaitable[T]], timeout: float | None
    ) -> T | HeadraceError:
        try:
            async with asyncio.timeout(timeout):
                async with asyncio.timeout(self._timeout), self._opening:
                    if (connection := self.current) is None:
                        connection = self.current = self._make()
                        await connection.open(partial(self.drop, connection))
                return await step(connection)
        except HeadraceError as error:
            return error  # If raised, asyncio would log it when the caller has been cancelled.
        except Exception as error:
            reason = (
                "no answer came in time" if isinstance(error, TimeoutError) else describe(error)
            )
            self.drop(self.current, reason)
            return BrokerError(self._reason)


def _start(work: Coroutine[Any, Any, T], tasks: set[asyncio.Task[Any]]) -> asyncio.Task[T]:
    tasks.add(task := asyncio.create_task(work, context=Context()))
    task.add_done_callback(tasks.discard)
    return task


async def _close(connection: Connection) -> None:
    with suppress(Exception):  # It may be broken in any way, and nobody needs it again.
        await asyncio.wait_for(connection.aclose(), _CLOSE_TIMEOUT)
