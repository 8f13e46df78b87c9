"""Real brokers on loopback, and ways to make them fail."""

from tests.support.availability import BrokerUnavailable, or_skip
from tests.support.kafka_broker import KafkaBroker, shared_kafka
from tests.support.ports import free_port
from tests.support.postgres_server import PostgresServer, shared_postgres
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer, shared_redis

__all__ = [
    "BrokerUnavailable",
    "KafkaBroker",
    "PostgresServer",
    "Proxy",
    "RedisServer",
    "free_port",
    "or_skip",
    "shared_kafka",
    "shared_postgres",
    "shared_redis",
]
