"""What the backends that open connections have in common."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from headrace import LifecycleError

T = TypeVar("T")


class PerLoop(Generic[T]):
    """A client for each asyncio loop that asks for one, since a connection serves only its own.

    Each is closed when its loop ends: it is held by an async generator, and `asyncio.run` closes
    those. A forked child makes its own.
    """

    def __init__(
        self, owner: str, make: Callable[[], T], close: Callable[[T], Awaitable[None]]
    ) -> None:
        self._owner = owner
        self._make = make
        self._close = close
        self._clients: dict[asyncio.AbstractEventLoop, tuple[T, AsyncGenerator[None, None]]] = {}
        _instances.add(self)

    def get(self) -> T:
        """The running loop's client."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise LifecycleError(f"{self._owner} runs on asyncio only") from None
        if loop not in self._clients:
            for other in list(self._clients):
                if other.is_closed():  # by hand, with its generators left open
                    self._clients.pop(other, None)
            client = self._make()
            self._clients[loop] = client, (holder := self._holding(loop, client))
            with suppress(StopIteration):
                holder.asend(None).send(None)
        return self._clients[loop][0]

    async def aclose(self) -> None:
        """Close the running loop's client, and have the other loops close theirs."""
        loop = asyncio.get_running_loop()
        for other in self._clients.keys() - {loop}:
            self._clients.pop(other, None)  # A loop closes a generator that is dropped.
        if loop in self._clients:
            await self._close(self._clients[loop][0])

    def abandon(self) -> None:
        """Forget a parent process's clients, and keep them from being finalised, even at exit.

        That would take their sockets off the selector, which the parent shares and still uses.
        """
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._clients))
        self._clients = {}

    async def _holding(
        self, loop: asyncio.AbstractEventLoop, client: T
    ) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            self._clients.pop(loop, None)
            await self._close(client)


_instances: WeakSet[PerLoop[Any]] = WeakSet()


def _abandon_all() -> None:
    for each in _instances:
        each.abandon()


if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_abandon_all)


def splits_login(url: str) -> bool:
    """Whether part of a password would be taken for the address, and so end up in a log."""
    login = url.partition("://")[2].rpartition("@")[0]
    if ":" in login and "?" not in login.partition(":")[0] and any(c in login for c in "/?#"):
        return True
    # Or there is an @ that is neither the login's nor in an option's value or a file name.
    rest, _, fragment = url.partition("#")
    base, _, query = rest.partition("?")
    host, _, path = base.partition("://")[2].partition("/")
    names = "".join(option.partition("=")[0] for option in query.split("&"))
    return "@" in fragment + names + (path if host and not host.endswith("@") else "")
