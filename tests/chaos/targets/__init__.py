"""The backends that a run can strike. Each is a context manager that gives a `Target`."""

from tests.chaos.targets.jobs import postgres_jobs, redis_jobs
from tests.chaos.targets.kafka import kafka, kafka_failing_keys
from tests.chaos.targets.kafka_cluster import kafka_cluster
from tests.chaos.targets.nats import nats
from tests.chaos.targets.rabbitmq import rabbitmq
from tests.chaos.targets.redis import cluster, failover, single
from tests.chaos.targets.sql import postgres, postgres_failover, sqlite

TARGETS = {
    "redis": single,
    "redis-cluster": cluster,
    "kafka": kafka,
    "sqlite": sqlite,
    "postgres": postgres,
    "rabbitmq": rabbitmq,
    "nats": nats,
    "redis-failover": failover,
    "postgres-failover": postgres_failover,
    "kafka-failing-keys": kafka_failing_keys,
    "redis-jobs": redis_jobs,
    "postgres-jobs": postgres_jobs,
    "kafka-cluster": kafka_cluster,
}
