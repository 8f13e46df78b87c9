"""A `Consumer` that is a member of a group.

aiokafka joins, sends heartbeats and rebalances on the consumer's thread. It does not tell whether a
heartbeat got through, so commits stand in: one that succeeds proves that the partitions stay with
this member for another session, and the thread repeats the last one while there is nothing new.
"""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic

from aiokafka import ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.coordinator.assignors.range import RangePartitionAssignor

from headrace import BrokerError, Message
from headrace.backend import Lease
from headrace.pubsub.kafka._client import Client
from headrace.pubsub.kafka._cluster import Marks
from headrace.pubsub.kafka._consumer import STOP_TIMEOUT, Consumer, Want
from headrace.pubsub.kafka._errors import translated
from headrace.pubsub.kafka._notes import LONGEST_NOTE, SHORTEST_NOTE
from headrace.pubsub.kafka._wire import Page

_LONGEST_BEAT = 1.0  # A rebalance lasts until every member has heard of it, by a heartbeat.
_METADATA_AGE_MS = 6000  # The group's leader notices new partitions this soon.
_LONGEST_INSTANCE_ID, _LONGEST_TIMEOUT_MS = 249, 2**31 - 1
_MARKS_PER_COMMIT = 120  # Kafka stores a commit as one batch, of at most 1 MB by default.


class Assignment:
    """The partitions of one generation. The consumer's thread keeps it up to date.

    Attributes:
        revoked: The group is rebalancing, and waits for `Membership.release`.
        lost: The partitions may be with another member already.
        lease: Renewed by each commit. The subscription keeps in it what it has given out.
        wanted: What is to be committed.
        stored: What Kafka has confirmed of that.
    """

    def __init__(self, numbers: list[int], session_timeout: float) -> None:
        self.numbers = numbers
        self.revoked = self.lost = False
        # What it gives up stays unfinished in its partition, so Kafka need not be told.
        self.lease: Lease[Message] = Lease(session_timeout, gave_up=lambda _: None)
        self.wanted: Marks = {}
        self.stored: Marks = {}
        self.released = asyncio.Event()
        self.commit: asyncio.Task[None] | None = None

    @property
    def trusted_for(self) -> float:
        """For how many more seconds no other member can have the partitions."""
        return 0.0 if self.lost else self.lease.remaining if self.numbers else math.inf


class Membership(Consumer, ConsumerRebalanceListener):  # type: ignore[misc]
    """Reads the partitions of its `assignment`, and calls `on_change` when that changes.

    Attributes:
        note_room: The longest note that the broker has not refused, or 0 if that is of no use.
    """

    def __init__(
        self, client: Client, topic: str, group: str, grace: float, on_change: Callable[[], None]
    ) -> None:
        super().__init__(client, topic)
        self.assignment: Assignment | None = None
        self.note_room = LONGEST_NOTE
        self.is_cut_off = False
        self._group = group
        self._on_change = on_change
        self._options = client.options
        self._beat = min(self._options.session_timeout / 10, _LONGEST_BEAT)
        self._rebalance_timeout = self._options.session_timeout + grace
        self._committing = asyncio.Lock()

    async def take_part(self) -> None:
        """Stay in the group until cancelled, or until it refuses this member."""
        await self._thread.call(self._take_part)

    async def commit(self, assignment: Assignment, marks: Marks) -> None:
        """Store the marks, unless the assignment proves to be lost."""
        await self._thread.call(self._commit, assignment, marks)

    async def release(self, assignment: Assignment) -> None:
        """Let the rebalance go on."""
        await self._thread.call(self._release, assignment)

    async def rejoin(self) -> None:
        """Hand the partitions over and join again."""
        await self._thread.call(self._join)

    async def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self._hold(numbers := sorted(partition.partition for partition in assigned))
        self.assignment = Assignment(numbers, self._options.session_timeout)
        self._on_change()

    async def on_partitions_revoked(self, revoked: object = ()) -> None:
        if (assignment := self.assignment) is None:
            return
        assignment.revoked = True
        self._on_change()
        with suppress(TimeoutError):
            await asyncio.wait_for(assignment.released.wait(), self._rebalance_timeout)
        await self._release(assignment)

    def _settings(self) -> dict[str, object]:
        return super()._settings() | {
            "group_id": self._group,
            "session_timeout_ms": int(self._options.session_timeout * 1000),
            "rebalance_timeout_ms": int(min(self._rebalance_timeout * 1000, _LONGEST_TIMEOUT_MS)),
            "heartbeat_interval_ms": int(self._beat * 1000),
            "max_poll_interval_ms": math.inf,
            "metadata_max_age_ms": _METADATA_AGE_MS,
            # The one that Sarama, librdkafka and the Java client all accept by default.
            "partition_assignment_strategy": [RangePartitionAssignor],
            # Handlers that share a group are each a member, and would otherwise fence each other.
            "group_instance_id": self._options.instance_id
            and f"{self._options.instance_id}-{self._topic}"[:_LONGEST_INSTANCE_ID],
        }

    def _time_to_stop(self) -> float:
        """aiokafka cannot leave in the middle of a join, so that is waited out if it can end."""
        is_joining = self.assignment is None or self.assignment.revoked
        return self._rebalance_timeout if is_joining and not self.is_cut_off else STOP_TIMEOUT

    async def _stop(self) -> None:
        if self.assignment is not None:
            await self._release(self.assignment)
        await super()._stop()

    async def _join(self) -> None:
        await self.on_partitions_revoked()
        self._consumer.subscribe([self._topic], listener=self)

    async def _take_part(self) -> None:
        await self._join()
        while True:
            async with translated(f"keep a member in group {self._group!r}"):
                # The only way to get the coordinator's errors. It waits during a rebalance.
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._beat):
                        await self._consumer.getmany(TopicPartition(self._topic, -1))
            session = self._options.session_timeout
            await asyncio.sleep(self._beat if self.assignment is None else session / 10)
            if (assignment := self.assignment) and assignment.trusted_for < 0.6 * session:
                with suppress(BrokerError):  # The subscription sees the assignment expire.
                    await self._commit(assignment, {})

    async def _read(self, wants: dict[int, Want], room: int) -> dict[int, list[Page]]:
        if self.assignment is None or not wants.keys() <= self._positions.keys():
            await asyncio.sleep(self._beat / 10)  # The subscription has yet to hear the news.
            return {}
        return await super()._read(wants, room)

    async def _release(self, assignment: Assignment) -> None:
        assignment.revoked = assignment.lost = True
        assignment.released.set()
        if assignment.commit is not None:
            assignment.commit.cancel()  # or aiokafka would repeat it in the next generation
        if self.assignment is assignment:
            self.assignment, self._positions = None, {}
        self._on_change()

    async def _commit(self, assignment: Assignment, marks: Marks) -> None:
        assignment.wanted |= marks
        action = f"commit for group {self._group!r}"
        async with translated(action, self._options.timeout), self._committing:
            if assignment.wanted and not assignment.lost:
                assignment.commit = commit = asyncio.create_task(self._send(assignment))
                try:
                    await asyncio.wait([commit])
                finally:
                    commit.cancel()
                if not commit.cancelled():
                    commit.result()

    async def _send(self, assignment: Assignment) -> None:
        wanted, sent_at = assignment.wanted, monotonic()
        news = {n: mark for n, mark in wanted.items() if mark != assignment.stored.get(n)}
        news = news or dict([next(iter(wanted.items()))])
        offsets = [
            (TopicPartition(self._topic, number), (at, note if len(note) <= self.note_room else ""))
            for number, (at, note) in news.items()
        ]
        try:
            for first in range(0, len(offsets), _MARKS_PER_COMMIT):
                await self._consumer.commit(dict(offsets[first : first + _MARKS_PER_COMMIT]))
        except errors.OffsetMetadataTooLargeError:
            self.note_room = self.note_room // 2 if self.note_room > SHORTEST_NOTE else 0
            await self._send(assignment)
        except (errors.CommitFailedError, errors.IllegalStateError):
            assignment.lost = True
            self._on_change()
        else:
            assignment.stored = assignment.stored | news
            assignment.lease.renewed(sent_at)
