"""The cluster: which topics it has, and which broker to ask about what."""

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from itertools import count
from time import monotonic
from typing import Any, TypeVar

import anyio
from aiokafka.protocol.admin import CreateTopicsRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.metadata import MetadataRequest

from headrace import Backoff, BrokerError
from headrace.pubsub.kafka._arguments import Address
from headrace.pubsub.kafka._brokers import Brokers, LoginError
from headrace.pubsub.kafka._protocol import Code, RefusedError, is_transient, require

T = TypeVar("T")

BROKERS_DEFAULT = -1  # as a number of partitions or replicas
RETRY = Backoff(initial=0.02, maximum=1.0)
LAYOUT_MAX_AGE = 30.0  # how long a publisher may overlook a new partition

Leaders = dict[int, Address | None]
"""A topic's partitions, each with its leader if it has one."""


class MissingTopicError(BrokerError):
    """The cluster has no such topic."""

    def __init__(self, topic: str, cluster: object) -> None:
        super().__init__(
            f"Kafka at {cluster} has no topic {topic!r}: create it, or pass create_topics=True "
            "(in a URL, ?create_topics=true)"
        )


class Cluster:
    """Finds leaders and coordinators, and remembers them until they prove wrong.

    A missing topic is created with `new_partitions`, unless that is None.
    """

    def __init__(
        self, brokers: Brokers, bootstrap: list[Address], new_partitions: int | None
    ) -> None:
        self.brokers = brokers
        self._bootstrap = bootstrap
        self._new_partitions = new_partitions
        self._contacts = list(bootstrap)
        self._leaders: dict[str, tuple[float, Leaders]] = {}
        self._lookups: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    def __str__(self) -> str:
        return ",".join(map(str, self._bootstrap))

    async def ask_any(self, request: Any) -> Any:
        """The response of the first broker that gives one."""
        errors = []
        for address in list(self._contacts):
            try:
                return await self.brokers.ask(address, request)
            except BaseException as error:
                # Also when cancelled: the caller's deadline may be what a hung broker ran into.
                self._contacts.sort(key=address.__eq__)
                if isinstance(error, LoginError) or not isinstance(error, BrokerError):
                    raise
                errors.append(str(error))
        raise BrokerError("; ".join(errors))

    async def metadata(self, topics: list[str] | None) -> Any:
        """Kafka's description of its brokers and of `topics`; with None, of every topic."""
        response = await self.ask_any(MetadataRequest(topics, allow_auto_topic_creation=False))
        current = [*self._bootstrap, *addresses_in(response).values()]
        still_there = [address for address in self._contacts if address in current]
        self._contacts = list(dict.fromkeys([*still_there, *current]))
        return response

    async def leaders(self, topic: str, *, max_age: float = 0.0) -> Leaders:
        """As known at most `max_age` seconds ago. Raises `MissingTopicError`."""
        oldest = monotonic() - max_age
        if self._known_since(topic) < oldest:
            async with self._lookups[topic]:  # Many publishes that miss together ask once.
                if self._known_since(topic) < oldest:
                    self._leaders[topic] = (monotonic(), await self._look_up(topic))
        return self._leaders[topic][1]

    async def provide(self, topic: str, *, max_age: float = 0.0) -> Leaders:
        """Like `leaders`, but a missing topic is created, if that was asked for."""
        try:
            return await self.leaders(topic, max_age=max_age)
        except MissingTopicError:
            if self._new_partitions is None:
                raise
            return await self.patiently(lambda: self._create(topic))

    async def coordinator(self, group: str) -> Address:
        """The broker that keeps the group's members and offsets."""
        response = await self.ask_any(FindCoordinatorRequest(group, 0))
        require(response.error_code, f"find the coordinator of group {group!r}")
        return Address(response.host, response.port)

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` while a leader or a coordinator is moving, up to the timeout."""
        give_up_at = monotonic() + self.brokers.timeout
        failures = count(1)
        while True:
            try:
                return await attempt()
            except RefusedError as error:
                if not is_transient(error) or monotonic() >= give_up_at:
                    raise
            await anyio.sleep(RETRY.delay(next(failures)))

    def _known_since(self, topic: str) -> float:
        return self._leaders[topic][0] if topic in self._leaders else -math.inf

    async def _look_up(self, topic: str) -> Leaders:
        response = await self.metadata([topic])
        [(code, _, _, partitions)] = response.topics
        if code == Code.UNKNOWN_TOPIC_OR_PARTITION:
            raise MissingTopicError(topic, self)
        require(code, f"describe topic {topic!r}")
        addresses = addresses_in(response)
        return {number: addresses.get(leader) for _, number, leader, *_ in partitions}

    async def _create(self, topic: str) -> Leaders:
        shape = (topic, self._new_partitions, BROKERS_DEFAULT)
        timeout_ms = int(self.brokers.timeout * 1000)
        request = CreateTopicsRequest([(*shape, [], [])], timeout_ms, False)
        overview = await self.metadata([])
        if (controller := addresses_in(overview).get(overview.controller_id)) is None:
            raise RefusedError(Code.LEADER_NOT_AVAILABLE, f"create topic {topic!r}")
        [(_, code, detail)] = (await self.brokers.ask(controller, request)).topic_errors
        if code and code != Code.TOPIC_ALREADY_EXISTS:
            raise RefusedError(code, f"create topic {topic!r}", detail)
        try:
            return await self.leaders(topic)
        except MissingTopicError:  # The news has yet to reach the broker that was asked.
            raise RefusedError(Code.LEADER_NOT_AVAILABLE, f"serve topic {topic!r}") from None


def is_worth_retrying(error: BrokerError) -> bool:
    """Whether the error may well pass within seconds."""
    if isinstance(error, RefusedError):
        return error.transient
    return not isinstance(error, LoginError | MissingTopicError)


def addresses_in(metadata: Any) -> dict[int, Address]:
    """The live brokers, by id."""
    return {node: Address(host, port) for node, host, port, _ in metadata.brokers}


def leader_of(topic: str, leaders: Leaders, partition: int) -> Address:
    """The partition's leader. Raises a transient error while it has none."""
    if (leader := leaders.get(partition)) is None:
        raise RefusedError(Code.LEADER_NOT_AVAILABLE, f"serve partition {partition} of {topic!r}")
    return leader


def by_leader(topic: str, leaders: Leaders, partitions: Iterable[int]) -> dict[Address, list[int]]:
    """The partitions that each broker leads."""
    led: dict[Address, list[int]] = {}
    for partition in partitions:
        led.setdefault(leader_of(topic, leaders, partition), []).append(partition)
    return led
