"""A real primary, its replicas and their Sentinels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import redis

from tests.support.redis_cluster import client_of
from tests.support.redis_server import RedisServer
from tests.support.waiting import wait_until


@contextmanager
def replicated(replicas: int = 1) -> Iterator[list[RedisServer]]:
    """A primary, then its replicas, which are in step with it."""
    at_once = ("--repl-diskless-sync-delay", 0)
    with ExitStack() as stack:
        primary = stack.enter_context(RedisServer(*at_once))
        following = (*at_once, "--replicaof", "127.0.0.1", primary.port)
        others = [stack.enter_context(RedisServer(*following)) for _ in range(replicas)]
        wait_for_replicas(primary, replicas)
        yield [primary, *others]


def wait_for_replicas(primary: RedisServer, replicas: int = 1) -> None:
    """Wait until they have all that was written so far."""
    client = client_of(primary)
    client.incr("marker")
    wait_until(lambda: client.wait(replicas, 1000) == replicas)


@contextmanager
def sentinel_for(nodes: list[RedisServer], down_after_ms: int) -> Iterator[RedisServer]:
    """A Sentinel that calls the first node "main", and is ready to promote any of the others."""
    (config := nodes[0].directory / "sentinel.conf").write_text(
        f"sentinel monitor main 127.0.0.1 {nodes[0].port} 1\n"
        f"sentinel down-after-milliseconds main {down_after_ms}\n"
    )
    with RedisServer(sentinel_config=config) as sentinel:
        client = client_of(sentinel)
        wait_until(lambda: _links_of(client) == ["ok"] * (len(nodes) - 1))
        yield sentinel


def _links_of(sentinel: redis.Redis) -> list[str]:
    return [replica["master-link-status"] for replica in sentinel.sentinel_slaves("main")]
