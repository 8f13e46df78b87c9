"""Which messages are done, and which another process has claimed, kept here or in Redis."""

import math
import secrets
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from enum import IntEnum
from functools import partial
from time import monotonic

from headrace import RetryLater
from headrace.backend import keep_lease, release
from headrace.lowlevel import HandlerContext
from headrace.middlewares._shared_redis import SharedRedis

_CAPACITY = 100_000
_LEASE_MS = 10_000

# A key holds "done", or else the token of the process that has claimed it.
_CLAIM = """
local holder = redis.call('GET', KEYS[1])
if holder == 'done' then return 2 end
if holder and holder ~= ARGV[1] then return 1 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 0
"""
# Renewing for no time gives the claim up.
_RENEW = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
"""
_RECORD = """
redis.call('SET', KEYS[1], 'done', 'PX', ARGV[1])
return 0
"""


class Claim(IntEnum):
    """The answer to a claim."""

    GRANTED = 0
    TAKEN = 1
    DONE = 2


class LocalLedger:
    """Remembers a bounded number of keys, each for `ttl` seconds."""

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self._expiries: OrderedDict[str, float] = OrderedDict()

    async def claim(self, key: str, context: HandlerContext) -> Claim:
        """Ask to handle `key`, which nobody in this process is handling."""
        return Claim.DONE if self._expiries.get(key, -math.inf) > monotonic() else Claim.GRANTED

    async def settle(self, key: str, done: bool, context: HandlerContext) -> None:
        """End a claim that was granted."""
        if not done:
            return
        expiries, now = self._expiries, monotonic()
        while expiries and next(iter(expiries.values())) <= now:
            expiries.popitem(last=False)
        if len(expiries) >= _CAPACITY:
            expiries.popitem(last=False)
            context.log.warning(
                "Deduplicate is full, and forgets keys before their ttl",
                capacity=_CAPACITY,
                hint="shorten ttl, or pass redis=",
            )
        expiries[key] = now + self._ttl

    def running(self) -> AbstractAsyncContextManager[None]:
        """It has nothing to do in the background."""
        return nullcontext()


class RedisLedger:
    """A claim is a lease, so that one whose process has died passes to another."""

    def __init__(self, ttl: float, url_or_client: object) -> None:
        self._redis = SharedRedis(url_or_client, "Deduplicate", _name("0" * 32))
        self._ttl_ms = math.ceil(ttl * 1000)
        self._token = secrets.token_hex(8)
        self._held: set[str] = set()

    async def claim(self, key: str, context: HandlerContext) -> Claim:
        """Ask to handle `key`, which nobody in this process is handling."""
        with context.unless_stopping():
            claim = Claim(
                await self._redis.run(context, _CLAIM, [_name(key)], self._token, _LEASE_MS)
            )
        if claim is Claim.GRANTED:
            self._held.add(key)
        return claim

    async def settle(self, key: str, done: bool, context: HandlerContext) -> None:
        """End a claim that was granted. A close gives up on a Redis that is down."""
        try:
            if done:
                with suppress(RetryLater):
                    await self._redis.run(context, _RECORD, [_name(key)], self._ttl_ms)
            else:
                await release(partial(self._redis.run_once, _RENEW, [_name(key)], self._token, 0))
        finally:
            self._held.remove(key)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep claims alive during the block, however long their calls take."""
        async with self._redis, keep_lease(self._renew, _LEASE_MS / 1000):
            yield

    async def _renew(self) -> None:
        for key in list(self._held):
            await self._redis.run_once(_RENEW, [_name(key)], self._token, _LEASE_MS)


def _name(key: str) -> str:
    return f"headrace:deduplicate:v1:{key}"
