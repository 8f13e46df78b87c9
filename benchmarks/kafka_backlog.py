"""Prefilled topics of one partition, in a Kafka of their own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from uuid import uuid4

from anyio.from_thread import start_blocking_portal

from benchmarks.environments import Environment, current
from benchmarks.redis_contenders import PAYLOAD
from benchmarks.trial import throughput
from tests.support import KafkaBroker
from tests.support.kafka_clients import OtherClients


class KafkaBacklog:
    """What a new group has to read of a topic.

    A broker does not know what was handed out. So the clock starts at the first commit, and
    `size` leaves out what that commit covered.
    """

    def __init__(self, end: int, committed: Callable[[], int | None]) -> None:
        self.size = self._end = end
        self._committed = committed

    def rewind(self) -> None:
        """The group is new. An old one would wait for the member that the last trial killed."""

    def begun(self) -> bool:
        self.size = self._end - (self._committed() or 0)
        return self.size < self._end

    def drained(self) -> bool:
        return self._committed() == self._end


class Bench:
    """Fills topics, and watches groups read them."""

    def __init__(self, clients: OtherClients, call: Callable) -> None:
        self._clients = clients
        self._call = call
        self._sizes: dict[str, int] = {}
        self._names = count()

    def topic(self, size: int) -> str:
        """A topic of records in Watermill's format."""
        topic = f"topic-{next(self._names)}"
        self._call(self._fill, topic, size)
        self._sizes[topic] = size
        return topic

    def rate(self, contender: Callable, topic: str, where: Environment = current) -> float:
        """Messages a second, as `contender(servers, topic, group)` reads it all in a new group."""
        group = f"group-{next(self._names)}"
        committed = partial(self._call, self._clients.committed, topic, group)
        backlog = KafkaBacklog(self._sizes[topic], committed)
        return throughput(
            partial(contender, self._clients.servers, topic, group), backlog, where=where
        )

    async def _fill(self, topic: str, size: int) -> None:
        await self._clients.create(topic)
        async with self._clients.producer(enable_idempotence=True) as producer:
            for _ in range(size):
                headers = [("_watermill_message_uuid", str(uuid4()).encode())]
                await producer.send(topic, PAYLOAD, headers=headers)
        async with self._clients.consumer(topic, group_id="warm-up"):
            pass  # The first group of a cluster has to wait for the offsets topic.


@contextmanager
def kafka_bench() -> Iterator[Bench]:
    with (
        KafkaBroker() as broker,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(OtherClients(broker.url)) as clients,
    ):
        yield Bench(clients, portal.call)
