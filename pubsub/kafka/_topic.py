"""Questions about a topic's log: where its partitions begin and end, and what they hold."""

from collections.abc import Collection, Sequence
from typing import Any

from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest

from headrace.pubsub.kafka._arguments import Address
from headrace.pubsub.kafka._cluster import Cluster, by_leader
from headrace.pubsub.kafka._partition import Partition
from headrace.pubsub.kafka._protocol import require

_EARLIEST, _LATEST = -2, -1
_MAX_RESPONSE_BYTES = 16 * 1024 * 1024


class Topic:
    """One topic, as a reader with the given isolation sees it."""

    def __init__(self, cluster: Cluster, name: str, *, read_committed: bool) -> None:
        self.cluster = cluster
        self.name = name
        self._isolation = int(read_committed)

    async def starts(self, partitions: Collection[int]) -> dict[int, int]:
        """Each partition's oldest offset."""
        return await self.cluster.patiently(lambda: self._offsets(partitions, _EARLIEST))

    async def ends(self, partitions: Collection[int]) -> dict[int, int]:
        """The offset after each partition's newest readable record."""
        return await self.cluster.patiently(lambda: self._offsets(partitions, _LATEST))

    async def read(
        self, leader: Address, partitions: Sequence[Partition], *, size: int, wait: float
    ) -> list[tuple[Partition, int]]:
        """Fetch about `size` bytes into each partition. Returns the refusals, with their codes."""
        asked = {partition.number: (partition, partition.wanted) for partition in partitions}
        wants = [(partition.number, partition.wanted, size) for partition in partitions]
        request = FetchRequest(
            int(wait * 1000), 1, _MAX_RESPONSE_BYTES, self._isolation, [(self.name, wants)]
        )
        response = await self.cluster.brokers.ask(leader, request, waits_for=wait)
        require(response.error_code, f"read {self.name!r}")
        refusals = []
        for number, code, _, _, _, aborted, *_, data in answers_in(response):
            partition, offset = asked[number]
            if partition.wanted != offset:
                continue  # It was moved meanwhile.
            if code:
                refusals.append((partition, code))
            elif data:
                partition.receive(data, aborted)
        return refusals

    async def _offsets(self, partitions: Collection[int], which: int) -> dict[int, int]:
        offsets: dict[int, int] = {}
        if not partitions:
            return offsets
        leaders = await self.cluster.leaders(self.name)
        for leader, led in by_leader(self.name, leaders, partitions).items():
            request = OffsetRequest(-1, self._isolation, [(self.name, [(n, which) for n in led])])
            response = await self.cluster.brokers.ask(leader, request)
            for number, code, _, offset in answers_in(response):
                require(code, f"list the offsets of {self.name!r}")
                offsets[number] = offset
        return offsets


def answers_in(response: Any) -> list[Any]:
    """What a response about one topic says of each partition."""
    return [answer for _, answers in response.topics for answer in answers]
