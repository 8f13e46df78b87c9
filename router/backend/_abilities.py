"""What a backend may provide. It has an ability by having that protocol's members.

A protocol that has been released never gains a member: a new need gets a new protocol.
"""

from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol, runtime_checkable

from headrace._errors import EarlierError
from headrace._message import Message
from headrace.backend._contract import Publisher, Start, Subscription


@dataclass(frozen=True, slots=True)
class Backlog:
    """What a group has left to do.

    Attributes:
        waiting: Messages that no member holds.
        pending: Messages fetched and not yet committed.
        oldest_age: Seconds since the oldest of either kind was published; None if there is none.
        set_aside: Those of `waiting` that wait for their key's turn or for another attempt.
    """

    waiting: int
    pending: int
    oldest_age: float | None
    set_aside: int = field(default=0, compare=False)


@runtime_checkable
class MergesPublishes(Protocol):
    """A publisher for which the outputs of many inputs may share one call.

    Any other is called once an input, concurrently.
    """

    merges_publishes: bool


@runtime_checkable
class ReportsBacklog(Protocol):
    """A subscriber that can tell how far behind a group is."""

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's backlog, or None if there is no such group."""


@runtime_checkable
class CommitsAtomically(Protocol):
    """A subscription that can store a message's outputs and its ack in one step."""

    def can_commit_with(self, publisher: Publisher) -> bool:
        """Whether `commit_with` stores outputs where `publisher` would."""

    async def commit_with(self, batch: Sequence[tuple[Message, Sequence[Message]]]) -> None:
        """For each input that nobody has acked yet, store its outputs and ack it, or do neither.

        Each output's `to` names its topic. `commit` is still called for the inputs afterwards.
        """


@runtime_checkable
class WatchesFailures(Protocol):
    """A subscription that wants to know when one of its messages spends an attempt."""

    def failed(
        self, message: Message, error: Exception | None, *, attempt: int, hopeless: bool
    ) -> None:
        """Called before the back-off; withdrawing `message` here ends its redelivery.

        `error` is None after a plain nack. `hopeless` means that no retry can help.
        """


@runtime_checkable
class ChecksConnection(Protocol):
    """A backend that can be tried at start, so that a wrong address fails there."""

    async def check_connection(self) -> None:
        """Raise `BrokerError` if the broker is out of reach or refuses the login."""


@runtime_checkable
class NamesServer(Protocol):
    """A backend that says where it connects, for traces.

    Attributes:
        server_address: The first server's `host:port`, or a name or path. It holds no secret.
    """

    server_address: str


@runtime_checkable
class ChecksTopics(Protocol):
    """A publisher whose topics must exist, so that a wrong name can fail a start."""

    async def check_topic(self, topic: str) -> None:
        """Raise an error if nothing could be published to the topic."""


@runtime_checkable
class HoldsLeases(Protocol):
    """A subscription whose messages pass to others if this process falls silent for too long."""

    def withdraw_expired(self) -> None:
        """Withdraw what may have been lost.

        It is called before messages start, because after a freeze a worker can wake up ahead of
        the backend's own tasks.
        """


@runtime_checkable
class SharesWindow(Protocol):
    """A subscription with several sources, none of which may fill the window alone."""

    def share_window(self, free: Callable[[], int]) -> None:
        """Called before the first fetch. `free()` is how many more messages the window can hold."""


@runtime_checkable
class ReportsStalls(Protocol):
    """A subscription whose sources can be stuck behind held messages while the window has room."""

    def report_stalls(self, stalled: Callable[[bool], None]) -> None:
        """Called before the first fetch. While a source is stuck, `fetch` keeps calling `stalled`.

        It passes True if every source is, so that nothing can come before an ack.
        """


@dataclass(frozen=True, slots=True)
class HandBack:
    """A fetched message that is to wait with its backend.

    Attributes:
        message: As it was fetched.
        key: The later messages with this key go back too, and wait behind it. None if it is alone.
        due: The `time.monotonic()` before which no member may be given it.
        attempt: To set on it when it is fetched again.
        last_error: Likewise.
        behind: Gives those later messages, in order, of all that `fetch` has returned by then.
    """

    message: Message
    key: str | None
    due: float
    attempt: int
    last_error: EarlierError | None
    behind: Callable[[], list[Message]] = list


@runtime_checkable
class SharesKeys(Protocol):
    """A member of a group in which a key is with one member at a time, and can wait with none."""

    def order_by(self, key_of: Callable[[Message], str | None], share: Callable[[], int]) -> None:
        """Called before the first fetch, if at all. From then on, keep each key in order.

        Give out no message while an earlier one of its key waits or is with another member, nor
        more than `share()` of one key at a time. `key_of` gives the message's own key, or None.
        """

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        """Take the messages back, and withdraw each. It does not raise their `deliveries`.

        It overlaps `fetch`, but not `commit`. After an error it is called again. One that it has no
        room for, and so does not withdraw, waits in the window.
        """


@runtime_checkable
class AttributesCrashes(Protocol):
    """A subscription that can count a crash against one message, and not those held beside it."""

    async def blame(self, message: Message | None) -> None:
        """From now on, a crash raises `deliveries` for this message, if any, and for no other."""


@runtime_checkable
class PartitionsTopics(Protocol):
    """A merging publisher whose topics have parts that can fail apart."""

    def partition_of(self, topic: str, message: Message) -> Hashable:
        """Where the message would go, or None if that is open. Partitions share no call."""


@runtime_checkable
class DeclaresStorage(Protocol):
    """A publisher that says whether it stores messages. One that does not say is taken to."""

    stores_messages: bool


@runtime_checkable
class DelaysMessages(Protocol):
    """A publisher that stores a message with a `delay` or `deliver_at`, and adds it when it is due.

    Such a message replaces one that is still delayed on its topic under the same `timer`, or if it
    has none, under the same uuid.
    """

    async def cancel_delayed(
        self, topic: str, uuid: str | None = None, *, timer: str | None = None
    ) -> bool:
        """Drop a message that is still delayed. True means that it will never be delivered."""

    async def count_delayed(self, topic: str) -> int:
        """How many messages have yet to join the topic."""


@runtime_checkable
class KeepsSchedules(Protocol):
    """A backend that can delay, and in which `Cron` can keep a schedule."""

    async def publish_next(self, topic: str, number: int, message: Message) -> None:
        """Publish a delayed message, unless one of this number or a higher has been, to this topic.

        The topic may then drop what its groups have acked.
        """


@runtime_checkable
class KeepsSpools(Protocol):
    """A backend that can store what a source may send twice, as Telegram does its updates."""

    async def publish_once(self, topic: str, *messages: Message, remember: float) -> None:
        """Publish, in order, those whose uuids this has not stored in the last `remember` seconds.

        It takes no delays. It may forget all but the topic's newest 100,000 uuids.
        """

    async def groups(self, topic: str) -> list[str]:
        """The topic's groups, in order of name."""

    async def copy_group(self, topic: str, source: str, new: str) -> None:
        """Unless `new` exists, make it with all that `source` has yet to ack, and nothing else."""


@runtime_checkable
class TrimsTopics(Protocol):
    """A backend whose topics grow until they are trimmed. A `Requester` trims its reply topics."""

    async def trim(self, topic: str, older_than: float) -> None:
        """Drop the messages that are older than so many seconds, unless a group needs them."""


@runtime_checkable
class ChecksTopicNames(Protocol):
    """A subscriber for which not every name is a topic."""

    def check_topic_name(self, topic: str) -> None:
        """Raise `ArgumentError` if it is none. It is called when a handler is added."""


@runtime_checkable
class ListsTopics(Protocol):
    """A backend that can say what it holds."""

    async def topics(self) -> dict[str, list[str]]:
        """Every topic, with its groups, both in order of name."""

    async def written(self, topic: str) -> int:
        """How many messages the topic has ever been given."""


@runtime_checkable
class ReadsHistory(Protocol):
    """A backend whose topics can be read from a time, without reading what came before."""

    def history(
        self, topic: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> AsyncIterator[list[Message]]:
        """What the topic holds now, in batches: from `since` on, and before `until`."""

    def subscribe_since(
        self, topic: str, since: datetime
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read privately, from the first message of that time or later, or else from the end."""

    def position_of(self, message: Message) -> str:
        """The place in its topic of a message that was read. No other message has the same."""


@dataclass(frozen=True, slots=True)
class SeekResult:
    """What moving a group does.

    Attributes:
        repeated: Messages that it has acked, and will get again.
        skipped: Messages that it has not acked, and will never get.
    """

    repeated: int
    skipped: int


@runtime_checkable
class SeeksGroups(Protocol):
    """A backend that can move a group to another place in its topic."""

    async def seek(
        self, topic: str, group: str, to: Start | datetime, *, dry_run: bool = False
    ) -> SeekResult:
        """Have the group go on from there, and forget its attempts and all that it had waiting.

        A group that is missing is made, and counted as if it had been at the earliest message.
        Raises `LifecycleError` while the group has live members. A dry run only counts.
        """


@dataclass(frozen=True, slots=True, kw_only=True)
class StuckKey:
    """A message that was handed back to wait for another attempt, and is not acked yet.

    Attributes:
        key: None if it has none.
        position: As `position_of` gives it.
        age: Seconds since it was published, if that is known.
        due_in: Seconds until its next attempt. 0 if that is due, or running.
        attempts: How many have failed.
        error: The text of the last one's error, if there was one.
        behind: How many messages of its key the group has found after it. A backend may stop
            counting at 10,000.
    """

    key: str | None
    position: str
    age: float | None
    due_in: float
    attempts: int
    error: str | None
    behind: int


@runtime_checkable
class ListsStuckKeys(Protocol):
    """A backend that can show what was handed back to it."""

    async def stuck(
        self, topic: str, group: str, *, key: str | None = None, limit: int = 100
    ) -> list[StuckKey]:
        """Up to `limit` of them, oldest first; or the one that holds up `key`."""

    async def retry_now(self, topic: str, group: str, position: str) -> bool:
        """Make that message due, and wake a member. Returns False if it is not stuck."""


@runtime_checkable
class CreatesStorage(Protocol):
    """A backend that makes its file or tables at first use, which a tool that only looks avoids."""

    async def check_storage(self) -> None:
        """Raise `BrokerError` unless they are there. It makes nothing."""


@runtime_checkable
class NeedsOneProcess(Protocol):
    """A backend that several processes may be unable to share.

    Attributes:
        needs_one_process: What goes wrong if they try, as a sentence for a warning; or None.
    """

    needs_one_process: str | None
