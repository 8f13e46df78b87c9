"""Commands to one Redis, sent exactly once and answered in raw bytes."""

from __future__ import annotations

import asyncio
import hashlib
import math
from collections.abc import Callable
from typing import Any

import hiredis
import redis.asyncio as redis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import AuthenticationError, NoScriptError, RedisError, ResponseError

from headrace import BrokerError
from headrace._errors import ArgumentError, ArgumentTypeError, LifecycleError

Argument = bytes | str | int

_SHARED_CONNECTIONS = 16

_pack: Callable[[Any], bytes] = hiredis.pack_command


class RefusedError(BrokerError):
    """Redis answered a command with an error.

    Attributes:
        reply: The error's text.
    """

    def __init__(self, address: str, reply: str) -> None:
        super().__init__(f"Redis at {address} refused a command: {reply}")
        self.reply = reply


class Script:
    """Lua, sent by its hash once the server knows it."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


class Server:
    """Takes a client's settings, but makes connections of its own.

    A client's retries would store an XADD twice and strand what an XREADGROUP read; its decoding
    would choke on binary fields; and blocked reads would use up its pool.

    Attributes:
        address: For messages. It never holds the password.
        database: Equal for two that reach the same data by the same address.
    """

    def __init__(self, url_or_client: str | redis.Redis, timeout: float) -> None:
        self._pool = _pool_of(url_or_client)
        settings = self._pool.connection_kwargs
        self.address: str = (
            getattr(self._pool, "service_name", None)
            or settings.get("path")
            or f"{settings.get('host', 'localhost')}:{settings.get('port', 6379)}"
        )
        self.database = (self.address, int(settings.get("db", 0)))
        self.timeout = timeout
        self.closed = False
        self._idle: list[AbstractConnection] = []
        self._turns = asyncio.Semaphore(_SHARED_CONNECTIONS)

    async def call(self, *command: Argument, blocks_for: float = 0.0) -> Any:
        """The reply to a command. Raises `BrokerError`, within the timeout plus `blocks_for`."""
        if self.closed:
            raise BrokerError("this RedisPubSub is closed: make a new one", permanent=True)
        try:
            async with _deadline(self.timeout + blocks_for):
                if blocks_for:
                    return await self._exchange(command)
                async with self._turns:
                    return await self._exchange(command)
        except NoScriptError as error:
            raise RefusedError(self.address, f"NOSCRIPT {error}") from None
        except ResponseError as error:
            raise RefusedError(self.address, str(error)) from None
        except AuthenticationError:
            reason = "refused the login: check the user name and password"
        except TimeoutError:
            reason = f"did not answer within {self.timeout:g} s"
        except (RedisError, OSError) as error:
            reason = f"cannot be reached: {error}"
        raise BrokerError(f"Redis at {self.address} {reason}")

    async def run(self, script: Script, keys: list[str], *arguments: Argument) -> Any:
        """The result of a script."""
        try:
            return await self.call("EVALSHA", script.sha, len(keys), *keys, *arguments)
        except RefusedError as error:
            if not error.reply.startswith("NOSCRIPT"):
                raise
        return await self.call("EVAL", script.source, len(keys), *keys, *arguments)

    async def aclose(self) -> None:
        """Drop the idle connections. A busy one is dropped when its command ends."""
        self.closed = True
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)

    async def _exchange(self, command: tuple[Argument, ...]) -> Any:
        packed = _pack(command)
        connection = self._idle.pop() if self._idle else _new_connection(self._pool)
        reusable = False
        try:
            await _make_ready(connection)
            await connection.send_packed_command(packed, check_health=False)
            try:
                reply = await connection.read_response(disable_decoding=True, timeout=math.inf)
            except ResponseError:
                reusable = True
                raise
            reusable = True
            return reply
        finally:
            if reusable and not self.closed:
                self._idle.append(connection)
            else:
                await connection.disconnect(nowait=True)


def entries_of(reply: Any) -> list[tuple[bytes, list[bytes]]]:
    """The ids and fields in the reply to a read of one stream, in RESP3 or RESP2."""
    if not reply:
        return []
    entries: list[Any] = reply.popitem()[1] if isinstance(reply, dict) else reply[0][1]
    return entries


def _new_connection(pool: redis.ConnectionPool) -> AbstractConnection:
    connection: AbstractConnection = pool.make_connection()  # type: ignore[no-untyped-call]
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
    await connection.connect_check_health(check_health=False, retry_socket_connect=False)


def _deadline(seconds: float) -> asyncio.Timeout:
    try:
        return asyncio.timeout(seconds)
    except RuntimeError:
        raise LifecycleError("RedisPubSub runs on asyncio only") from None


def _pool_of(url_or_client: object) -> redis.ConnectionPool:
    if isinstance(url_or_client, redis.Redis):
        return url_or_client.connection_pool
    if not isinstance(url_or_client, str):
        kind = type(url_or_client)
        raise ArgumentTypeError(
            f"expected a URL or a redis.asyncio.Redis, not {kind.__module__}.{kind.__name__}"
        )
    try:
        pool = redis.ConnectionPool.from_url(url_or_client)
        _new_connection(pool)
    except (ValueError, TypeError, RedisError):
        pass  # Neither the URL nor the parser's complaint is quoted: they may hold the password.
    else:
        if url_or_client.count("@") <= 1 and not _splits_login(url_or_client):
            return pool
    raise ArgumentError(
        "the Redis URL is malformed or has an unknown option. Its form is "
        "redis[s]://[user:password@]host[:port][/db] or unix://[user:password@]/path, with any "
        "of / ? # @ in the password percent-encoded"
    )


def _splits_login(url: str) -> bool:
    """Whether part of a password would be taken for the address, and so end up in a log."""
    login = url.partition("://")[2].rpartition("@")[0]
    return ":" in login and "?" not in login.partition(":")[0] and any(c in login for c in "/?#")
