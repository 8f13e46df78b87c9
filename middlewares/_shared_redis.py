"""The Redis in which a middleware keeps what several processes share."""

from __future__ import annotations

import asyncio
from itertools import count
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import anyio

from headrace._backoff import RECONNECT
from headrace._context import HandlerContext
from headrace._errors import ArgumentError, ArgumentTypeError, LifecycleError, describe, needs_extra

if TYPE_CHECKING:
    from redis.asyncio import Redis

_TIMEOUT = 5.0
_CONNECTIONS = 16


class SharedRedis:
    """Runs scripts that are safe to repeat. It may be entered any number of times at once.

    A client that it made from a URL is closed when the last user leaves. One that it was given
    stays its owner's to close.
    """

    def __init__(self, url_or_client: str | Redis, owner: str) -> None:
        with needs_extra("redis"):
            from redis.asyncio import Redis
            from redis.exceptions import RedisError

        if not isinstance(url_or_client, str | Redis):
            kind = type(url_or_client)
            raise ArgumentTypeError(
                f"redis must be a URL or a redis.asyncio.Redis, not {kind.__module__}."
                f"{kind.__name__}"
            )
        self._given = url_or_client
        self._client = self._new_client()
        self._owner = owner
        self._outages = (RedisError, OSError)
        self._users = 0

    async def __aenter__(self) -> None:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise LifecycleError(f"{self._owner} with redis= runs on asyncio only") from None
        self._users += 1

    async def __aexit__(self, *exc_info: object) -> None:
        self._users -= 1
        if not self._users and self._client is not self._given:
            # A fresh one for the next user, who may be on another event loop.
            used, self._client = self._client, self._new_client()
            await used.connection_pool.disconnect()

    async def run(self, context: HandlerContext, script: str, key: str, *values: str | int) -> int:
        """The script's result. An outage is waited out, unless the handler begins to stop."""
        failures = count(1)
        while (result := await self.run_once(context, script, key, *values)) is None:
            with context.unless_closing():
                await anyio.sleep(RECONNECT.delay(next(failures)))
        return result

    async def run_once(
        self, context: HandlerContext, script: str, key: str, *values: str | int
    ) -> int | None:
        """The script's result, or None if Redis failed, which is logged."""
        client: Any = self._client
        try:
            with anyio.fail_after(_TIMEOUT):
                return int(await client.eval(script, 1, key, *values))
        except self._outages as error:
            context.log.warning(f"{self._owner} is waiting for its Redis", error=describe(error))
            return None

    def _new_client(self) -> Redis:
        from redis.asyncio import BlockingConnectionPool, Redis

        if not isinstance(url := self._given, str):
            return url
        try:
            # Past the host, an @ shows that part of a password was taken for the address.
            parts = urlsplit(url)
            if "@" not in parts.path + parts.query + parts.fragment:
                pool = BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS)
                pool.make_connection()  # type: ignore[no-untyped-call]
                return Redis(connection_pool=pool)
        except (ValueError, TypeError):
            pass  # The parser's complaint may quote the password.
        raise ArgumentError(
            "redis is not a URL that redis-py can use: write redis://[user:password@]host[:port], "
            "and percent-encode any of / ? # @ in the password"
        )
