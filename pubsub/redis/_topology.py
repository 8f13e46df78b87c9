"""Which Redis process has a key.

redis-py's `RedisCluster` would do this job, but before 8.2 it fails us on a real cluster. In 5.3 it
either repeats a command whose reply is lost, or can run no pipeline. In 5.3 and 6.4, one node's
failure cuts the blocked reads on the others. In 7.4 and 8.0, 21 of 70 commands failed while their
slot was migrated. Up to 8.0, a redirection ignores `address_remap` and crashes. And in no version
can a pipeline be left half read, which is what bounds the size of a fetch.
"""

import asyncio
from collections import deque
from collections.abc import Callable

import redis.asyncio as redis
from redis.crc import key_slot
from redis.exceptions import ResponseError

from headrace.pubsub.redis._node import Endpoint, Node


class Topology:
    """One node, or the primaries of a Redis Cluster. The first node that answers says which."""

    def __init__(
        self, pools: list[redis.ConnectionPool], remap: Callable[[Endpoint], Endpoint] | None
    ) -> None:
        self._pool = pools[0]
        self._remap = remap or (lambda endpoint: endpoint)
        self._contacts = deque(map(Node, pools))
        self._members: dict[Endpoint, Node] = {}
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
        """The node that the cluster knows by that address."""
        announced = (host or self._pool.connection_kwargs.get("host", "localhost"), port)
        if (endpoint := self._remap(announced)) not in self._members:
            self._members[endpoint] = node = Node(self._pool, endpoint)
            self._contacts.append(node)
        return self._members[endpoint]

    def invalidate(self) -> None:
        """Have a cluster's map looked up again, since a slot has moved or a node has failed."""
        if self._members:
            self._known = False

    async def aclose(self) -> None:
        """Drop every connection."""
        for node in list(self._contacts):
            await node.aclose()

    async def _ask(self) -> None:
        async with self._asking:
            if self._known:
                return
            try:
                [ranges] = await self._contacts[0].send([("CLUSTER", "SLOTS")])
            except BaseException:
                self._contacts.rotate(-1)  # The next call asks another.
                raise
            if not isinstance(ranges, ResponseError):  # It is no cluster, or we may not ask.
                self._slots = [
                    (first, last, self.member((host or b"").decode(), port))
                    for first, last, (host, port, *_), *_ in ranges
                ]
            self._known = True
