"""A real Redis Cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import redis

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


def client_of(server: RedisServer) -> redis.Redis:
    return redis.Redis("127.0.0.1", server.port, socket_timeout=30)
