"""Keeping calls within a rate limit."""

from __future__ import annotations

from base64 import urlsafe_b64encode
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from copy import copy
from datetime import timedelta
from hashlib import blake2b
from typing import TYPE_CHECKING

from headrace import (
    ArgumentError,
    ArgumentTypeError,
    BrokerError,
    HandlerFunc,
    Message,
    Middleware,
    RetryLater,
)
from headrace.backend import Grant, Limit, Limiter, Store
from headrace.lowlevel import (
    check_callable,
    check_count,
    check_duration,
    check_name,
    handler_context,
)
from headrace.middlewares._attempts import stop_if_withdrawn
from headrace.middlewares._keys import Key, key_bytes
from headrace.middlewares._shared_store import SharedStore

if TYPE_CHECKING:
    from redis.asyncio import Redis

_OUTAGE_WAIT = 1.0


class Throttle:
    """Starts at most `count` calls in any `per` seconds, over all its handlers.

    To limit one call inside a function, await `acquire`. `async with` acquires 1.

    The sustained rate is up to 1% below the limit. A key takes about 200 bytes, until its period
    is over. Throttles that share a `name` in a store must have the same rate.

    Args:
        count: How many calls.
        per: In how many seconds.
        burst: How much may be used at once, after a quiet spell. By default calls are evenly
            spaced, except that a key may use its whole count at once.
        key: Gives a message's key, or None to let it pass. Each key then has a limit of its own,
            and a message that is over it waits without holding a worker.
        store: A bus or its URL, to share the limit between processes. While it is down, calls wait.
        redis: In place of `store`, a Redis URL or client.
        name: Tells limits in one store apart. Throttles with no name and the same rate share one.
    """

    def __init__(
        self,
        count: int,
        per: float | timedelta = 1.0,
        burst: int | None = None,
        *,
        key: Callable[[Message], Key | None] | None = None,
        store: Store | str | None = None,
        redis: str | Redis | None = None,
        name: str | None = None,
    ) -> None:
        per = check_duration("per", per)
        self._limit = Limit("", check_count("count", count), per, burst)
        if burst is not None and check_count("burst", burst) > count:
            raise ArgumentError(f"burst must be at most the count, {count}, not {burst}")
        if key is not None:
            check_callable("key", key, "message")
        self._key = key
        self._name = f"{count}/{per:g}s" if name is None else check_name("name", name)
        self._store = SharedStore("Throttle", store, redis)
        self._limiter = Limiter(self._store.link, self._store.failed)
        self._priority = 0

    def priority(self, level: int) -> Middleware:
        """A middleware on the same limit. A higher level goes first; the throttle's own is 0."""
        other = copy(self)  # Shallow, so it shares the limiter and the store.
        other._priority = _checked_priority(level)  # noqa: SLF001
        return other

    async def acquire(
        self,
        cost: int = 1,
        priority: int = 0,
        key: Key | None = None,
        max_wait: float | timedelta | None = None,
    ) -> Grant:
        """Wait until the limit allows a call of this cost, and spend it.

        It works in any handler or none, from any thread or event loop, and shares the limit with
        the middleware. A close does not cut the wait short, and a cancelled wait spends nothing.

        The costs in any `per` seconds add up to at most `count`, unless `settle` raises one. Even
        spacing holds among calls of similar cost, so a small call does not wait behind a large one.

        Args:
            cost: How much of `count` the call uses. `Grant.settle` corrects an estimate.
            priority: A higher one goes first. Calls of equal priority and cost keep their order.
            key: Use this key's own limit.
            max_wait: Raise `Limited` as soon as the wait is known to be longer, or `BrokerError` if
                the store is down for that long.
        """
        if check_count("cost", cost, minimum=0) > (count := self._limit.count):
            raise ArgumentError(
                f"a cost of {cost} can never fit a Throttle of {count}: split the call"
            )
        if max_wait is not None:
            max_wait = check_duration("max_wait", max_wait, allow_zero=True)
        space, limit = self._place_of(key)
        priority = _checked_priority(priority)
        return await self._limiter.acquire(space, [limit], cost, priority, max_wait=max_wait)

    def lifespan(self) -> AbstractAsyncContextManager[None]:
        """Check the store's login, and afterwards close a store that was given as a URL."""
        return self._store.using(self._place_of(None)[0])

    async def __aenter__(self) -> Grant:
        return await self.acquire(1, self._priority)

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        context = handler_context()

        async def throttle(message: Message) -> Sequence[Message]:
            if self._key is None:
                with context.unless_stopping():
                    await self.acquire(1, self._priority)
            elif (key := self._key(message)) is not None:
                try:
                    await self.acquire(1, self._priority, key, max_wait=0)
                except BrokerError as error:
                    if error.permanent:
                        raise
                    raise RetryLater(_OUTAGE_WAIT) from None
            stop_if_withdrawn(message)
            return await handle(message)

        return throttle

    def _place_of(self, key: Key | None) -> tuple[str, Limit]:
        limit = self._limit
        if key is None:
            return f"headrace:throttle:v1:{self._name}", limit
        # Keys are hashed to bound their size, and spread over 256 spaces for a cluster's sake.
        digest = blake2b(key_bytes(key, "Throttle"), digest_size=13).digest()
        record = urlsafe_b64encode(digest[1:]).decode()
        space = f"headrace:throttle-keys:v1:{self._name}:{digest[0]:02x}"
        return space, Limit(record, limit.count, limit.per, limit.burst or limit.count)


def _checked_priority(level: object) -> int:
    if not isinstance(level, int) or isinstance(level, bool):
        raise ArgumentTypeError(f"a priority must be a whole number, not {level!r}")
    return level
