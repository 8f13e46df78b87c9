"""What the backends that open connections have in common."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

from headrace import LifecycleError

T = TypeVar("T")


class PerLoop(Generic[T]):
    """A client for each asyncio loop that asks for one, since a connection serves only its own.

    Each is closed when its loop ends: it is held by an async generator, and `asyncio.run` closes
    those. A parent's clients are kept after a fork but never touched, as it still uses the sockets.
    """

    def __init__(
        self, owner: str, make: Callable[[], T], close: Callable[[T], Awaitable[None]]
    ) -> None:
        self._owner = owner
        self._make = make
        self._close = close
        self._clients: dict[
            tuple[int, asyncio.AbstractEventLoop], tuple[T, AsyncGenerator[None, None]]
        ] = {}

    def get(self) -> T:
        """The running loop's client."""
        try:
            key = (os.getpid(), asyncio.get_running_loop())
        except RuntimeError:
            raise LifecycleError(f"{self._owner} runs on asyncio only") from None
        if key not in self._clients:
            for pid, loop in list(self._clients):
                if pid == key[0] and loop.is_closed():  # by hand, with its generators left open
                    self._clients.pop((pid, loop), None)
            client = self._make()
            self._clients[key] = client, (holder := self._holding(key, client))
            with suppress(StopIteration):
                holder.asend(None).send(None)
        return self._clients[key][0]

    async def aclose(self) -> None:
        """Close the running loop's client, and have the other loops close theirs."""
        own = None
        for (pid, loop), (client, _) in list(self._clients.items()):
            if pid == os.getpid() and loop is asyncio.get_running_loop():
                own = client
            elif pid == os.getpid():
                self._clients.pop((pid, loop), None)  # A loop closes a generator that is dropped.
        if own is not None:
            await self._close(own)

    async def _holding(
        self, key: tuple[int, asyncio.AbstractEventLoop], client: T
    ) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            self._clients.pop(key, None)
            await self._close(client)


def splits_login(url: str) -> bool:
    """Whether part of a password would be taken for the address, and so end up in a log."""
    login = url.partition("://")[2].rpartition("@")[0]
    return ":" in login and "?" not in login.partition(":")[0] and any(c in login for c in "/?#")
