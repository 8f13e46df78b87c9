"""A consumer group, as its coordinator keeps it: offsets, and one member's place in it."""

from collections.abc import Mapping
from typing import Any

from aiokafka.cluster import ClusterMetadata
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocol
from aiokafka.protocol.admin import DeleteGroupsRequest
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest
from aiokafka.protocol.group import (
    HeartbeatRequest,
    JoinGroupRequest,
    LeaveGroupRequest,
    SyncGroupRequest,
)

from headrace import BrokerError
from headrace.pubsub.kafka._arguments import Address
from headrace.pubsub.kafka._cluster import Cluster
from headrace.pubsub.kafka._protocol import Code, OffsetDeleteRequest, RefusedError, require
from headrace.pubsub.kafka._topic import answers_in

Marks = dict[int, tuple[int, str]]
"""For each partition, an offset and the note that goes with it."""

_GENERATION_IS_OVER = (Code.REBALANCE_IN_PROGRESS, Code.ILLEGAL_GENERATION, Code.UNKNOWN_MEMBER_ID)


class Group:
    """Requests to a group's coordinator, which is looked up again after any failure."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster = cluster
        self.name = name
        self._coordinator: Address | None = None

    async def ask(self, request: Any, *, waits_for: float = 0.0) -> Any:
        """The coordinator's response."""
        if (coordinator := self._coordinator) is None:
            coordinator = self._coordinator = await self.cluster.coordinator(self.name)
        try:
            return await self.cluster.brokers.ask(coordinator, request, waits_for=waits_for)
        except BrokerError:
            self._coordinator = None
            raise

    def require(self, code: int, action: str) -> None:
        """Raise `RefusedError` unless `code` means success."""
        if code and code not in _GENERATION_IS_OVER:
            self._coordinator = None
        require(code, f"{action} group {self.name!r}")

    async def marks(self) -> dict[str, Marks]:
        """What the group has committed, by topic."""
        return await self.cluster.patiently(self._marks)

    async def delete(self, topic: str) -> None:
        """Delete the offsets on `topic`, and the group itself unless it reads other topics."""
        await self.cluster.patiently(lambda: self._delete(topic))

    async def _marks(self) -> dict[str, Marks]:
        response = await self.ask(OffsetFetchRequest(self.name, None))
        self.require(response.error_code, "read the offsets of")
        marks: dict[str, Marks] = {}
        for topic, answers in response.topics:
            for number, offset, note, code in answers:
                self.require(code, "read the offsets of")
                if offset >= 0:
                    marks.setdefault(topic, {})[number] = (offset, note or "")
        return marks

    async def _delete(self, topic: str) -> None:
        marks = await self._marks()
        if topic not in marks:
            return
        response = await self.ask(OffsetDeleteRequest(self.name, topic, list(marks[topic])))
        for code in [response.error_code, *(code for _, code in answers_in(response))]:
            self.require(code, "delete")
        if len(marks) == 1:
            [(_, code)] = (await self.ask(DeleteGroupsRequest([self.name]))).results
            if code not in (Code.GROUP_ID_NOT_FOUND, Code.NON_EMPTY_GROUP):
                self.require(code, "delete")


class Membership:
    """One member's side of Kafka's classic group protocol, with the range assignor.

    That assignor is the one that Sarama, librdkafka and the Java client all accept by default.
    """

    def __init__(
        self, group: Group, topic: str, *, session_timeout: float, rebalance_timeout: float
    ) -> None:
        self._group = group
        self._topic = topic
        self._session_timeout = session_timeout
        self._rebalance_timeout = rebalance_timeout
        self._id = ""
        self._generation = -1

    async def join(self, partition_count: int) -> list[int]:
        """Wait for the group to rebalance, and return this member's partitions."""
        # A member that comes back with other data than before makes the group rebalance, which
        # is how new partitions get an owner.
        wishes = ConsumerProtocol.METADATA(0, [self._topic], b"%d" % partition_count).encode()
        while (joined := await self._join(wishes)).error_code == Code.MEMBER_ID_REQUIRED:
            self._id = joined.member_id
        self._require(joined.error_code, "let a member join")
        self._id, self._generation = joined.member_id, joined.generation_id
        is_leader = joined.leader_id == self._id
        plan = await self._plan(joined.members, partition_count) if is_leader else []
        request = SyncGroupRequest(self._group.name, self._generation, self._id, None, plan)
        synced = await self._group.ask(request, waits_for=self._rebalance_timeout)
        self._require(synced.error_code, "assign partitions in")
        if not synced.member_assignment:
            return []
        assignment = ConsumerProtocol.ASSIGNMENT.decode(synced.member_assignment)
        return [number for topic, number in assignment.partitions() if topic == self._topic]

    async def heartbeat(self) -> None:
        """Tell the coordinator that this member lives."""
        request = HeartbeatRequest(self._group.name, self._generation, self._id)
        # By waiting for any time at all, it is spared the queue for a connection.
        response = await self._group.ask(request, waits_for=0.001)
        self._require(response.error_code, "take a heartbeat for")

    async def commit(self, marks: Mapping[int, tuple[int, str]]) -> None:
        """Store the marks. The coordinator refuses them once the partitions have passed on."""
        offsets = [(self._topic, [(number, *mark) for number, mark in marks.items()])]
        request = OffsetCommitRequest(self._group.name, self._generation, self._id, -1, offsets)
        for _, code in answers_in(await self._group.ask(request)):
            self._require(code, "commit for")

    async def leave(self) -> None:
        """Let the others take over now, rather than when the session runs out."""
        if self._id:
            response = await self._group.ask(LeaveGroupRequest(self._group.name, self._id))
            if response.error_code != Code.UNKNOWN_MEMBER_ID:
                self._require(response.error_code, "let a member leave")

    async def _join(self, wishes: bytes) -> Any:
        request = JoinGroupRequest(
            self._group.name,
            int(self._session_timeout * 1000),
            int(self._rebalance_timeout * 1000),
            self._id,
            None,
            ConsumerProtocol.PROTOCOL_TYPE,
            [(RangePartitionAssignor.name, wishes)],
        )
        return await self._group.ask(request, waits_for=self._rebalance_timeout)

    async def _plan(self, members: list[Any], partition_count: int) -> list[tuple[str, bytes]]:
        """The leader's task: every member's share of whichever topics it asked for."""
        wishes = {member[0]: ConsumerProtocol.METADATA.decode(member[-1]) for member in members}
        topics = {topic for wish in wishes.values() for topic in wish.subscription}
        layout = ClusterMetadata()
        layout.update_metadata(await self._group.cluster.metadata(sorted(topics)))
        if len(layout.partitions_for_topic(self._topic) or ()) < partition_count:
            # This broker is behind, and no later rebalance would make up for what it left out.
            raise RefusedError(Code.UNKNOWN_TOPIC_OR_PARTITION, f"describe {self._topic!r}")
        shares = RangePartitionAssignor.assign(layout, wishes)
        return [(member, share.encode()) for member, share in shares.items()]

    def _require(self, code: int, action: str) -> None:
        if code == Code.UNKNOWN_MEMBER_ID:
            self._id = ""
        self._group.require(code, action)


def ends_generation(error: BrokerError) -> bool:
    """Whether the error means that the member must join again."""
    return isinstance(error, RefusedError) and error.code in _GENERATION_IS_OVER
