"""The pipeline on three Kafka brokers with replication, of which one at a time is killed."""

import argparse
import logging
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import anyio
from aiokafka.errors import KafkaError

from tests.chaos import record
from tests.chaos.brokers import BROKERS, LEASE, Broker
from tests.chaos.checker import check
from tests.chaos.faults import FAULTS, Scene
from tests.chaos.record import TOPICS, Stored, number_in
from tests.chaos.report import report
from tests.chaos.run import Plan, run
from tests.support import KafkaBroker, Proxy
from tests.support.kafka_clients import OtherClients
from tests.support.waiting import until

_SIZE, _PARTITIONS = 3, 6
_SETTINGS = {
    "min.insync.replicas": 2,
    "offsets.topic.num.partitions": _SIZE,
    "offsets.topic.replication.factor": _SIZE,
}


class Cluster:
    """The brokers, and the faults that strike them."""

    servers: list[KafkaBroker]
    url: str

    @contextmanager
    def running(self) -> Iterator[Broker]:
        with KafkaBroker.cluster(_SIZE, _SETTINGS) as self.servers:
            self.url = f"kafka://{','.join(server.bootstrap for server in self.servers)}"
            self._ask(_create_topics)
            options = {"session_timeout": LEASE, "timeout": LEASE}
            unused = Proxy(self.servers[0].port)  # These faults need none.
            yield Broker(self.servers[0], unused, self.url, options, 2, b"", b"", self._read)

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

    def _read(self, topic: str) -> list[Stored]:
        return [
            Stored(each.timestamp / 1000, topic, each.key.decode(), number_in(each.value))
            for each in self._ask(lambda clients: clients.records(topic))
        ]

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


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--seed", type=int, default=Plan.seed)
    parser.add_argument("--messages", type=int, default=60_000)
    parser.add_argument("--faults", type=int, default=6)
    cluster, directory = Cluster(), Path(tempfile.mkdtemp(prefix="chaos-kafka-cluster-"))
    faults = {"leader killed": cluster.kill_leader, "coordinator killed": cluster.kill_coordinator}
    print(f"recording in {directory}", file=sys.stderr)
    with patch.dict(BROKERS, kafka=cluster.running), patch.dict(FAULTS, faults):
        run(Plan("kafka", kinds=list(faults), **vars(parser.parse_args())), directory)
        print(report(verdict := check(record.read(directory))))
    return 0 if verdict.passed else 1


if __name__ == "__main__":
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # It logs each try at a dead broker.
    sys.exit(main())
