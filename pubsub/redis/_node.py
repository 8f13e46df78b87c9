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
Enough = Callable[[Any], bool]

# Made on demand. Waiting for one counts against the timeout, so there must be enough for many
# busy handlers to commit at once.
_SHARED_CONNECTIONS = 128

_pack: Callable[[Any], bytes] = hiredis.pack_command


class Node:
    """Sends each command exactly once, and gives its reply in raw bytes.

    It takes a pool's settings but keeps connections of its own. A client's retries would store an
    XADD twice and strand what an XREADGROUP read; its decoding would choke on binary fields; and
    blocked reads would use up its pool.
    """

    def __init__(self, pool: redis.ConnectionPool, endpoint: tuple[str, int] | None = None) -> None:
        self._pool = pool
        self._endpoint = endpoint
        self._idle: list[AbstractConnection] = []
        self._turns = asyncio.Semaphore(_SHARED_CONNECTIONS)
        self._closed = False

    async def send(
        self, commands: Sequence[Command], enough: Enough | None = None, *, blocking: bool = False
    ) -> list[Any]:
        """The replies to commands that are sent together. A `blocking` one waits for no turn.

        The replies end early at one that is `enough`, though every command may have been run.
        """
        if blocking:
            return await self._exchange(commands, enough)
        async with self._turns:
            return await self._exchange(commands, enough)

    async def aclose(self) -> None:
        """Drop the idle connections. A busy one is dropped when its command ends."""
        self._closed = True
        await self.drop_idle()

    async def drop_idle(self) -> None:
        """Drop the idle connections, which after a failure may all be dead."""
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)

    async def _exchange(self, commands: Sequence[Command], enough: Enough | None) -> list[Any]:
        connection = self._idle.pop() if self._idle else self._new_connection()
        replies, reusable = [], False
        try:
            await _make_ready(connection)
            await connection.send_packed_command(b"".join(map(_pack, commands)), check_health=False)
            for _ in commands:
                reply = await connection.read_response(disable_decoding=True, timeout=math.inf)
                replies.append(reply)
                if enough is not None and enough(reply):
                    break
            reusable = len(replies) == len(commands)
            return replies
        except ResponseError:
            reusable = len(commands) == 1
            if replies and enough is not None:
                return replies
            raise
        finally:
            if reusable and not self._closed:
                self._idle.append(connection)
            else:
                await connection.disconnect(nowait=True)

    def _new_connection(self) -> AbstractConnection:
        connection: redis.Connection = self._pool.make_connection()  # type: ignore[no-untyped-call]
        if self._endpoint is not None:
            connection.host, connection.port = self._endpoint
        connection.retry = Retry(NoBackoff(), 0)
        return connection


async def _make_ready(connection: AbstractConnection) -> None:
    """Connect, or reconnect if the server hung up while the connection lay idle."""
    if connection.is_connected:
        try:
            if not await connection.can_read():
                return
        except RedisError:
            pass
        await connection.disconnect(nowait=True)
    connection.socket_timeout = None  # Each call has one deadline for all its steps.
    await connection.connect()  # type: ignore[no-untyped-call]
