"""Which Redis process has a key."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any

import redis.asyncio as redis
from redis.crc import key_slot
from redis.exceptions import ResponseError

from headrace.pubsub.redis._node import Node


class Topology:
    """One node, or the primaries of a Redis Cluster. The first node that answers says which."""

    def __init__(self, pools: list[redis.ConnectionPool]) -> None:
        self._pool = pools[0]
        self._contacts = deque(map(Node, pools))
        self._members: dict[tuple[str, int], Node] = {}
        self._slots: list[tuple[int, int, Node]] = []
        self._known = False
        self._asking = asyncio.Lock()

    async def node_for(self, key: str) -> Node:
        """The node to send a command on `key` to."""
        if not self._known:
            await self._ask()
        if self._slots:
            slot = key_slot(key.encode())
            for first, last, node in self._slots:
                if first <= slot <= last:
                    return node
        return self._contacts[0]

    @property
    def primaries(self) -> list[Node]:
        """Every node that is known to have keys."""
        return list(dict.fromkeys(node for _, _, node in self._slots)) or [self._contacts[0]]

    def member(self, host: str, port: int) -> Node:
        """The cluster's node at that address."""
        endpoint = (host or self._pool.connection_kwargs.get("host", "localhost"), port)
        if endpoint not in self._members:
            self._members[endpoint] = node = Node(self._pool, endpoint)
            self._contacts.append(node)
        return self._members[endpoint]

    def invalidate(self) -> None:
        """Have a cluster's map looked up again, since a slot has moved or a node has failed."""
        if self._slots:
            self._known = False

    async def aclose(self) -> None:
        """Drop every connection."""
        for node in list(self._contacts):
            await node.aclose()

    async def _ask(self) -> None:
        async with self._asking:
            if self._known:
                return
            ranges: Any = ()
            try:
                with suppress(ResponseError):  # It is no cluster, or this user may not ask.
                    [ranges] = await self._contacts[0].send([("CLUSTER", "SLOTS")])
            except BaseException:
                self._contacts.rotate(-1)  # The next call asks another.
                raise
            self._slots = [
                (first, last, self.member((host or b"").decode(), port))
                for first, last, (host, port, *_), *_ in ranges
            ]
            self._known = True
