"""Real brokers on loopback, and ways to make them fail."""

from tests.support.availability import BrokerUnavailable, or_skip
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer, shared_redis

__all__ = [
    "BrokerUnavailable",
    "Proxy",
    "RedisServer",
    "free_port",
    "or_skip",
    "shared_redis",
]
