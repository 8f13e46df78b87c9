"""Which Redis process Sentinel names as the primary.

redis-py finds the primary, but looks again only when a connection fails. After a planned failover
the old primary takes writes for ten seconds more, and then throws them away. So we listen to every
Sentinel. The one that leads a failover says so before it promotes a replica, and from then until
the switch, commands wait.
"""

import asyncio
import copy
from contextlib import suppress
from contextvars import Context
from typing import Any

import redis.asyncio as redis
from redis.asyncio.sentinel import MasterNotFoundError
from redis.exceptions import AuthenticationError, RedisError

from headrace.backend import decode_text
from headrace.pubsub.redis._node import Node
from headrace.pubsub.redis._settings import copy_of

_BEGUN, _SWITCHED = b"+elected-leader", b"+switch-master"
_ABORTED = ("-failover-abort-no-good-slave", "-failover-abort-slave-timeout")
_LONGEST_HOLD = 30.0  # in case the leader falls silent
_RESUBSCRIBE_AFTER = 1.0


class SentinelTopology:
    """As `Topology`, for a client from `Sentinel.master_for`."""

    def __init__(self, pool: redis.SentinelConnectionPool) -> None:
        self._pool = pool
        # A copy keeps a subclass's ways. Its clients are ours, since they serve only one loop.
        self._sentinel = copy.copy(pool.sentinel_manager)
        self._sentinel.sentinels = [
            redis.Redis(connection_pool=copy_of(client.connection_pool))
            for client in pool.sentinel_manager.sentinels
        ]
        self.primaries: list[Node] = []
        self._known = False
        self._asking = asyncio.Lock()
        self._settled = asyncio.Event()
        self._settled.set()
        self._listeners = [
            asyncio.create_task(self._keep_listening(client), context=Context())
            for client in self._sentinel.sentinels
        ]

    async def node_for(self, key: str) -> Node:
        """The primary, once no failover is under way."""
        await self._settled.wait()
        if not self._known or self._asking.locked():
            await self._ask()
        return self.primaries[0]

    def invalidate(self) -> None:
        """Have the primary looked up again."""
        self._known = False

    async def aclose(self) -> None:
        """Stop listening, and drop every connection."""
        for task in self._listeners:
            task.cancel()
        for node in self.primaries:
            await node.aclose()
        await asyncio.wait(self._listeners)
        for client in list(self._sentinel.sentinels):
            await client.connection_pool.disconnect()

    async def _ask(self) -> None:
        async with self._asking:
            while not self._known:
                self._known = True  # unless there is news before the answer
                try:
                    endpoint = await self._discover()
                except BaseException:
                    self._known = False
                    self._sentinel.sentinels.append(self._sentinel.sentinels.pop(0))
                    raise
                if not self.primaries or self.primaries[0].endpoint != endpoint:
                    former, self.primaries = self.primaries, [Node(self._pool, endpoint)]
                    for node in former:
                        await node.abort()

    async def _discover(self) -> tuple[str, int]:
        try:
            host, port = await self._sentinel.discover_master(self._pool.service_name)
        except MasterNotFoundError as error:  # Its text may show the Sentinels' password.
            if AuthenticationError.__name__ in str(error):
                raise AuthenticationError from None
            raise ConnectionError("no Sentinel that answers has a primary of that name") from None
        return host, port

    async def _keep_listening(self, client: redis.Redis) -> None:
        while True:
            with suppress(RedisError, OSError):
                await self._listen(client)
            if _is_cancelled():
                return
            await asyncio.sleep(_RESUBSCRIBE_AFTER)

    async def _listen(self, client: redis.Redis) -> None:
        name, leads = self._pool.service_name, False
        try:
            async with client.pubsub() as events:
                await events.subscribe(_BEGUN, _SWITCHED, *_ABORTED)
                while not _is_cancelled():
                    event = await events.get_message(timeout=_LONGEST_HOLD)
                    if event is None and leads:
                        return
                    if event is None:
                        await events.ping()  # so that a dead connection fails
                    elif event["type"] == "subscribe":  # We may have missed a switch.
                        self.invalidate()
                    elif event["type"] == "message" and name == _service_in(event):
                        if leads := event["channel"] == _BEGUN:
                            self._settled.clear()
                        else:
                            await self._settle(client)
        finally:
            if leads:
                self.invalidate()
                self._settled.set()

    async def _settle(self, informed: redis.Redis) -> None:
        """Ask again, first of all the Sentinel that had the news, since the others may lag."""
        self._sentinel.sentinels.sort(key=lambda client: client is not informed)
        self.invalidate()
        self._settled.set()
        await self._ask()


def _is_cancelled() -> bool:
    """redis-py sends with `wait_for`, which in Python 3.11 can swallow a cancellation."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _service_in(event: dict[str, Any]) -> str:
    words = decode_text(event["data"]).split()
    return words[0 if event["channel"] == _SWITCHED else 1]
