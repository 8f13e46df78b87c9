"""Connections to one Redis process."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any

import hiredis
import redis.asyncio as redis
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

Argument = bytes | str | int
Command = tuple[Argument, ...]
Endpoint = tuple[str, int]
Enough = Callable[[Any], bool]

# Made on demand. Waiting for one counts against the timeout, so there must be enough for many
# busy handlers to commit at once.
_SHARED_CONNECTIONS = 128

# redis-py 8 renamed a method. It may also set `socket_timeout` by itself, which `inf` overrides.
_IS_8 = hasattr(AbstractConnection, "can_read")
_CAN_READ = "can_read" if _IS_8 else "can_read_destructive"
_NO_TIMEOUT = math.inf if _IS_8 else None

_pack: Callable[[Any], bytes] = hiredis.pack_command
_ASKING = _pack(("ASKING",))


class Node:
    """Sends each command exactly once, and gives its reply in raw bytes.

    It takes a pool's settings but keeps connections of its own. A client's retries would store an
    XADD twice and strand what an XREADGROUP read; its decoding would choke on binary fields; and
    blocked reads would use up its pool.
    """

    def __init__(self, pool: redis.ConnectionPool, endpoint: Endpoint | None = None) -> None:
        self.endpoint = endpoint
        self._pool = pool
        self._idle: list[AbstractConnection] = []
        self._reusable: set[AbstractConnection] = set()  # the busy ones that may become idle
        self._turns = asyncio.Semaphore(_SHARED_CONNECTIONS)
        self._closed = self._aborted = False

    async def send(
        self,
        commands: Sequence[Command],
        enough: Enough | None = None,
        *,
        blocking: bool = False,
        asking: bool = False,
    ) -> list[Any]:
        """The replies to commands that are sent together, with a `ResponseError` for each refusal.

        The replies end early at one that is `enough`, though every command may have been run.
        A `blocking` one waits for no turn. `asking` is for a cluster's node that imports the slot.
        """
        if blocking:
            return await self._exchange(commands, enough, asking)
        async with self._turns:
            return await self._exchange(commands, enough, asking)

    async def aclose(self) -> None:
        """Drop the connections, and keep no new ones."""
        self._closed = True
        await self.reconnect()

    async def abort(self) -> None:
        """As `aclose`, but the commands under way fail, and no more are sent."""
        busy, self._aborted = list(self._reusable), True
        await self.aclose()
        for connection in busy:
            await connection.disconnect(nowait=True)

    async def reconnect(self) -> None:
        """Drop the connections, which may be dead or lead to a former primary.

        A busy one is dropped when its command ends.
        """
        self._reusable.clear()
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)

    async def _exchange(
        self, commands: Sequence[Command], enough: Enough | None, asking: bool
    ) -> list[Any]:
        connection = self._idle.pop() if self._idle else self._new_connection()
        self._reusable.add(connection)
        replies: list[Any] = []
        try:
            if not await _is_usable(connection):
                await self._connect(connection)
            if self._aborted:
                raise ConnectionError("it is no longer the primary")
            before = _ASKING if asking else b""
            packed = before + before.join(map(_pack, commands))
            await connection.send_packed_command(packed, check_health=False)
            for _ in commands:
                if asking:
                    await _read(connection)
                replies.append(reply := await _read(connection))
                if enough is not None and not isinstance(reply, ResponseError) and enough(reply):
                    break
            return replies
        finally:
            keep = len(replies) == len(commands) and connection in self._reusable
            self._reusable.discard(connection)
            if keep and not self._closed:
                self._idle.append(connection)
            else:
                await connection.disconnect(nowait=True)

    def _new_connection(self) -> AbstractConnection:
        connection: redis.Connection = self._pool.make_connection()  # type: ignore[no-untyped-call]
        if self.endpoint is not None:
            connection.host, connection.port = self.endpoint
        connection.retry = Retry(NoBackoff(), 0)
        return connection

    async def _connect(self, connection: AbstractConnection) -> None:
        connection.socket_timeout = None  # Each call has one deadline for all its steps.
        if self.endpoint and isinstance(connection, redis.SentinelManagedConnection):
            # Its `connect` would ask through the user's clients, which may serve another loop.
            await connection.connect_to(self.endpoint)  # type: ignore[no-untyped-call]
        else:
            await connection.connect()  # type: ignore[no-untyped-call]


async def _is_usable(connection: AbstractConnection) -> bool:
    """Whether it is connected. The server may have hung up while it lay idle."""
    if connection.is_connected:
        try:
            if not await getattr(connection, _CAN_READ)():
                return True
        except (RedisError, OSError):
            pass
        await connection.disconnect(nowait=True)
    return False


async def _read(connection: AbstractConnection) -> Any:
    try:
        return await connection.read_response(disable_decoding=True, timeout=_NO_TIMEOUT)
    except ResponseError as error:
        return error.with_traceback(None)
