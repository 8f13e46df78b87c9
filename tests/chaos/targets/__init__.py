"""The backends that a run can strike. Each is a context manager that gives a `Target`."""

from tests.chaos.targets.kafka import kafka
from tests.chaos.targets.kafka_cluster import kafka_cluster
from tests.chaos.targets.redis import cluster, single
from tests.chaos.targets.sql import postgres, sqlite

TARGETS = {
    "redis": single,
    "redis-cluster": cluster,
    "kafka": kafka,
    "sqlite": sqlite,
    "postgres": postgres,
    "kafka-cluster": kafka_cluster,
}
