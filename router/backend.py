"""What a backend provides: three required protocols, and optional abilities.

Redelivery, back-off, ordering and back-pressure are the router's work, not a backend's.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from headrace._message import Message

__all__ = [
    "Backlog",
    "CommitsAtomically",
    "MergesPublishes",
    "Publisher",
    "ReportsBacklog",
    "Subscriber",
    "Subscription",
    "WatchesFailures",
]

Start = Literal["earliest", "latest"]


class Publisher(Protocol):
    """Stores messages."""

    async def publish(self, topic: str, *messages: Message) -> None:
        """Return once the messages are stored, in order, and give up by a deadline.

        `PublishError.unsent` lists what was not confirmed. Any other error means that none was.
        """

    async def aclose(self) -> None:
        """Let go of every connection."""


class Subscription(Protocol):
    """One reader's place in a topic."""

    async def fetch(self, limit: int) -> Sequence[Message]:
        """Wait for 1 to `limit` messages, made with `Message.received`.

        It may be cancelled, overlap `commit`, or go uncalled for long. It raises
        `anyio.EndOfStream` when no more can come. After any other error, short of a permanent
        `BrokerError`, it is called again, and may then return nothing to show that it recovered.
        """

    async def commit(self, messages: Sequence[Message]) -> None:
        """Record that these fetched messages are acked. They come in any order."""


class Subscriber(Protocol):
    """Opens subscriptions."""

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Join `group`, whose members share the topic's messages; None reads privately.

        `start` says where a new reader begins: by default a group at the earliest message and a
        private reader at the latest. Leaving the context hands back all that is uncommitted.
        """

    async def aclose(self) -> None:
        """Let go of every connection."""


@dataclass(frozen=True, slots=True)
class Backlog:
    """What a group has left to do.

    Attributes:
        waiting: Messages that no member has fetched.
        pending: Messages fetched and not yet committed.
        oldest_age: Seconds since the oldest of either kind was published; None if there is none.
    """

    waiting: int
    pending: int
    oldest_age: float | None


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


# The abilities below serve the built-in backends, and are not public.


@runtime_checkable
class ChecksConnection(Protocol):
    """A publisher that can be tried at start, so that a wrong address fails there."""

    async def check_connection(self) -> None:
        """Raise `BrokerError` if the broker is out of reach or refuses the login."""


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
class AssignsBlame(Protocol):
    """A subscription that can charge a crash to one message, sparing those fetched beside it."""

    async def blame(self, message: Message | None) -> None:
        """From now on, a crash raises `deliveries` for this message, if any, and for no other."""
