"""Which consumers of a group are alive, so that it is not moved under them.

Redis cannot tell. It lists no consumer that is paused, nor before 7.2 one that has had nothing to
read, and it does not know a consumer's lease. So each member keeps the end of its own lease in a
sorted set. Nothing else depends on that set, so a member that may not write it works without.
"""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from time import monotonic
from typing import TypeVar

import anyio

from headrace import BrokerError
from headrace.backend import keep_lease
from headrace.pubsub.redis._group import Group
from headrace.pubsub.redis._scripts import COMMON
from headrace.pubsub.redis._server import RefusedError

T = TypeVar("T")

_LEAVE_TIMEOUT = 1.5

# ARGV: the consumer, and its lease in ms. A lease that has ended is remembered for an hour, since
# a consumer that is not listed is judged by how long it has been idle.
_RENEW = f"""#!lua flags=allow-oom
{COMMON}
local members, now, lease, HOUR = KEYS[1], now_ms(), tonumber(ARGV[2]), 3600000
redis.call('ZADD', members, now + lease, ARGV[1])
redis.call('ZREMRANGEBYSCORE', members, '-inf', now - HOUR)
if redis.call('PTTL', members) < lease + HOUR then redis.call('PEXPIRE', members, lease + HOUR) end
"""


@asynccontextmanager
async def present(
    group: Group, lease: float, member: AbstractAsyncContextManager[T]
) -> AsyncIterator[T]:
    """Be listed from before `member` joins until after it has left."""
    server, key, name = group.server, group.members, group.consumer

    async def renew() -> None:
        with suppress(RefusedError):
            await server.run(_RENEW, [key], name, int(lease * 1000))

    leaving_since = None
    try:
        await renew()
        async with keep_lease(renew, lease), member as subscription:
            try:
                yield subscription
            finally:
                leaving_since = monotonic()
    finally:
        # One deadline for both steps, so that an outage does not hold up a close twice.
        spent = 0.0 if leaving_since is None else monotonic() - leaving_since
        with anyio.move_on_after(_LEAVE_TIMEOUT - spent, shield=True), suppress(BrokerError):
            await server.call("ZREM", key, name, at=key)
