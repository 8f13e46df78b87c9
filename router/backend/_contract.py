"""What every backend provides.

Redelivery, back-off, ordering and back-pressure are the router's work, not a backend's.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

from headrace._errors import BrokerError, EarlierError, Reject
from headrace._message import Message

Start = Literal["earliest", "latest"]


class Publisher(Protocol):
    """Stores messages."""

    async def publish(self, topic: str, *messages: Message) -> None:
        """Return once the messages are stored, in order, and give up by a deadline.

        `PublishError.unsent` lists what was not confirmed. Any other error means that none was.

        The error is `permanent` if no retry can help. Store an empty key as none, and never store
        `to`. `check_outgoing` refuses wrong arguments with the usual errors.
        """

    async def aclose(self) -> None:
        """Let go of every connection."""


class Subscription(Protocol):
    """One reader's place in a topic.

    Keep leases alive in a task of your own, since `fetch` may go uncalled for long.
    """

    async def fetch(self, limit: int) -> Sequence[Message]:
        """Wait for 1 to `limit` messages, made with `Message.received`.

        It may be cancelled, overlap `commit`, or go uncalled for long. It raises
        `anyio.EndOfStream` when no more can come. After any other error, short of a permanent
        `BrokerError`, it is called again, and may then return nothing to show that it recovered.
        Nobody knows their sizes before, so stop at a few MiB.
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

        That holds also when it is cancelled. `check_subscription` refuses wrong arguments.
        """

    async def aclose(self) -> None:
        """Let go of every connection."""


class PublishError(BrokerError):
    """The messages in `unsent` were not confirmed, though they may have been stored.

    It is `permanent` when sending the same messages again cannot succeed.
    """

    def __init__(
        self, reason: str, *, unsent: Iterable[Message] = (), permanent: bool = False
    ) -> None:
        super().__init__(reason, permanent=permanent)
        self.unsent = list(unsent)


def is_hopeless(error: BaseException | None) -> bool:
    """Whether the same message is bound to fail the same way again."""
    if isinstance(error, EarlierError):
        return error.hopeless
    return isinstance(error, Reject) or (isinstance(error, PublishError) and error.permanent)
