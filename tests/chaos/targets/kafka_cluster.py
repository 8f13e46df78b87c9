"""Three Kafka brokers with replication, of which one at a time is killed."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import anyio
from aiokafka.errors import KafkaError

from tests.chaos.load import LEASE
from tests.chaos.record import TOPICS, Stored
from tests.chaos.target import Scene, Target
from tests.chaos.targets.kafka import read
from tests.support import KafkaBroker, RedisServer
from tests.support.kafka_clients import OtherClients
from tests.support.waiting import until

_SIZE, _PARTITIONS = 3, 6
_SETTINGS = {
    "min.insync.replicas": 2,
    "offsets.topic.num.partitions": _SIZE,
    "offsets.topic.replication.factor": _SIZE,
}


@contextmanager
def kafka_cluster() -> Iterator[Target]:
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # It logs each try at a dead broker.
    with KafkaBroker.cluster(_SIZE, _SETTINGS) as servers, RedisServer() as delayer:
        cluster = _Cluster(servers)
        yield Target(
            cluster.url,
            options={"session_timeout": LEASE, "timeout": LEASE},
            replicas=3,
            faults={
                "leader crash": cluster.kill_leader,
                "coordinator crash": cluster.kill_coordinator,
            },
            read=cluster.read,
            delay_url=delayer.url,
        )


class _Cluster:
    def __init__(self, servers: list[KafkaBroker]) -> None:
        self.servers = servers
        self.url = f"kafka://{','.join(server.bootstrap for server in servers)}"
        self._ask(_create_topics)

    def kill_leader(self, scene: Scene) -> None:
        """Kills the broker that leads most partitions of one of the topics."""
        topic = scene.chance.choice(TOPICS)

        async def busiest(clients: OtherClients) -> int:
            [described] = await clients.admin.describe_topics([topic])
            return Counter(p["leader"] for p in described["partitions"]).most_common(1)[0][0]

        self._kill(self._ask(busiest))

    def kill_coordinator(self, scene: Scene) -> None:
        """Kills the broker that keeps the victim's group."""
        self._kill(self._ask(lambda clients: clients.admin.find_coordinator(scene.victim.stage)))

    def _kill(self, node: int) -> None:
        """It comes back once others have its partitions, and the fault ends when it is in sync."""

        def has_replicas_in_sync(count: int) -> Callable[[OtherClients], Awaitable[bool]]:
            async def ask(clients: OtherClients) -> bool:
                topics = await clients.admin.describe_topics()
                return all(len(p["isr"]) == count for topic in topics for p in topic["partitions"])

            return ask

        self.servers[node - 1].kill()
        self._ask(has_replicas_in_sync(_SIZE - 1))
        self.servers[node - 1].start()
        self._ask(has_replicas_in_sync(_SIZE))

    def read(self, topic: str) -> list[Stored]:
        return self._ask(lambda _: read(self.url, topic))

    def _ask(self, question: Callable[[OtherClients], Awaitable]):
        """The first answer that is true."""

        async def attempt() -> object:
            with suppress(KafkaError):
                async with OtherClients(self.url) as clients:
                    if answer := await question(clients):
                        return answer
            return await anyio.sleep(0.2)

        return anyio.run(until, attempt, 120)


async def _create_topics(clients: OtherClients) -> bool:
    for topic in TOPICS:
        await clients.create(topic, _PARTITIONS, replicas=_SIZE)
    return True
