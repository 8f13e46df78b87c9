"""A real Redis Cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import redis
from redis.crc import key_slot

from tests.support.ports import free_port
from tests.support.redis_server import RedisServer
from tests.support.waiting import wait_until

_SLOTS = 16384
_QUICK_FAILOVER = ("--cluster-node-timeout", 2000, "--repl-diskless-sync-delay", 0)


@contextmanager
def redis_cluster(size: int = 3, *, replicated: bool = False) -> Iterator[list[RedisServer]]:
    """Primaries that share the slots evenly, and after them a replica of each if `replicated`."""
    with ExitStack() as servers:
        bus_ports = [free_port() for _ in range(size * 2 if replicated else size)]
        settings = ("--cluster-enabled", "yes", *(_QUICK_FAILOVER if replicated else ()))
        nodes = [
            servers.enter_context(RedisServer(*settings, "--cluster-port", port))
            for port in bus_ports
        ]
        for index, node in enumerate(nodes[:size]):
            slots = (index * _SLOTS // size, (index + 1) * _SLOTS // size - 1)
            _ask(node, "CLUSTER ADDSLOTSRANGE", *slots)
        for epoch, node in enumerate(nodes, 1):
            _ask(node, "CLUSTER SET-CONFIG-EPOCH", epoch)
        for node in nodes[1:]:
            _ask(node, "CLUSTER MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
        wait_until(lambda: all(map(_is_serving, nodes)))
        if replicated:
            for primary, replica in zip(nodes[:size], nodes[size:], strict=True):
                _ask(replica, "CLUSTER REPLICATE", _ask(primary, "CLUSTER MYID"))
            wait_until(lambda: _is_replicated(nodes))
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


def shard_of(nodes: list[RedisServer], key: str) -> tuple[RedisServer, RedisServer]:
    """The primary that has the key, and its replica."""
    slot, by_port = key_slot(key.encode()), {node.port: node for node in nodes}
    ranges = _ask(nodes[0], "CLUSTER", "SLOTS")
    [port] = [primary[1] for first, last, primary, *_ in ranges if first <= slot <= last]
    [replica] = [node for node in nodes if _replication(node).get("master_port") == port]
    return by_port[port], replica


def pause(primary: RedisServer, until_copied_to: RedisServer | None = None) -> None:
    """Have a primary hold back every write, and return once that replica has the earlier ones."""
    _ask(primary, "CLIENT PAUSE", 60_000, "WRITE")
    if until_copied_to is not None:
        offset = _replication(primary)["master_repl_offset"]
        wait_until(lambda: _replication(until_copied_to)["master_repl_offset"] >= offset)


def fail_over(nodes: list[RedisServer], primary: RedisServer, replica: RedisServer) -> None:
    """Kill the primary. Once the cluster has elected the replica, bring it back as the replica."""
    primary.kill()
    wait_until(lambda: _replication(replica)["role"] == "master")
    primary.start()
    wait_until(lambda: _is_replicated(nodes))


def _is_serving(node: RedisServer) -> bool:
    return _ask(node, "CLUSTER INFO")["cluster_state"] == "ok"


def _is_replicated(nodes: list[RedisServer]) -> bool:
    """Whether half of the nodes are replicas that have caught up, and every node knows it."""
    links = [_replication(node).get("master_link_status") for node in nodes]
    views = [_ask(node, "CLUSTER", "NODES") for node in nodes]
    counts = {links.count("up"), *(view.count(b"slave") for view in views)}
    healthy = all(map(_is_serving, nodes)) and not any(b"fail" in view for view in views)
    return healthy and counts == {len(nodes) // 2}


def _replication(node: RedisServer) -> dict[str, Any]:
    return _ask(node, "INFO", "replication")


def _ask(node: RedisServer, *command: object) -> Any:
    with client_of(node) as client:
        return client.execute_command(*command)
