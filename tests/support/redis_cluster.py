"""A real Redis Cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import redis
from redis.crc import key_slot

from tests.support.ports import free_port
from tests.support.redis_server import RedisServer
from tests.support.waiting import wait_until

_SLOTS = 16384


@contextmanager
def redis_cluster(size: int = 3) -> Iterator[list[RedisServer]]:
    """Primaries that share the slots evenly."""
    with ExitStack() as servers:
        bus_ports = [free_port() for _ in range(size)]
        nodes = [
            servers.enter_context(RedisServer("--cluster-enabled", "yes", "--cluster-port", port))
            for port in bus_ports
        ]
        clients = [client_of(node) for node in nodes]
        for index, client in enumerate(clients):
            slots = (index * _SLOTS // size, (index + 1) * _SLOTS // size - 1)
            client.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
            client.execute_command("CLUSTER SET-CONFIG-EPOCH", index + 1)
        for client in clients[1:]:
            client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
        wait_until(lambda: all(c.cluster("INFO")["cluster_state"] == "ok" for c in clients))
        yield nodes


class Migration:
    """Begins to move the slot of `key`, which exists, to another node."""

    def __init__(self, nodes: list[RedisServer], key: str) -> None:
        self._slot = key_slot(key.encode())
        self._clients = [client_of(node) for node in nodes]
        self.source = next(client for client in self._clients if client.keys(key))
        self.target = next(client for client in self._clients if client is not self.source)
        self._set(self.target, "IMPORTING", self.source)
        self._set(self.source, "MIGRATING", self.target)

    def carry(self, most: int = 10_000) -> None:
        """Move some of the slot's keys, or all."""
        if keys := self.source.execute_command("CLUSTER GETKEYSINSLOT", self._slot, most):
            port = self.target.get_connection_kwargs()["port"]
            self.source.migrate("127.0.0.1", port, keys, 0, 5000)

    def finish(self) -> None:
        others = [client for client in self._clients if client is not self.target]
        for client in (self.target, *others):
            self._set(client, "NODE", self.target)

    def refusals(self) -> int:
        """How often the source has said TRYAGAIN."""
        return self.source.info("errorstats").get("errorstat_TRYAGAIN", {"count": 0})["count"]

    def _set(self, client: redis.Redis, state: str, other: redis.Redis) -> None:
        node_id = other.execute_command("CLUSTER MYID")
        client.execute_command("CLUSTER SETSLOT", self._slot, state, node_id)


def client_of(server: RedisServer) -> redis.Redis:
    return redis.Redis("127.0.0.1", server.port, socket_timeout=30)
