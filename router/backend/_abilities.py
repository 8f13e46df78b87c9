"""Abilities that are being removed."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from headrace._message import Message
from headrace.backend._wrapping import ability


@ability
@runtime_checkable
class MergesPublishes(Protocol):
    """A publisher for which the outputs of many inputs may share one call.

    Any other is called once an input, concurrently.
    """

    merges_publishes: bool


@ability
@runtime_checkable
class WatchesFailures(Protocol):
    """A subscription that wants to know when one of its messages spends an attempt."""

    def failed(
        self, message: Message, error: Exception | None, *, attempt: int, hopeless: bool
    ) -> None:
        """Called before the back-off; withdrawing `message` here ends its redelivery.

        `error` is None after a plain nack. `hopeless` means that no retry can help.
        """


@ability
@runtime_checkable
class NamesServer(Protocol):
    """A backend that says where it connects, for traces.

    Attributes:
        server_address: The first server's `host:port`, or a name or path. It holds no secret.
    """

    server_address: str


@ability
@runtime_checkable
class ReportsStalls(Protocol):
    """A subscription whose sources can be stuck behind held messages while the window has room."""

    def report_stalls(self, stalled: Callable[[bool], None]) -> None:
        """Called before the first fetch. While a source is stuck, `fetch` keeps calling `stalled`.

        It passes True if every source is, so that nothing can come before an ack.
        """


@ability
@runtime_checkable
class DeclaresStorage(Protocol):
    """A publisher that says whether it stores messages. One that does not say is taken to."""

    stores_messages: bool


@ability
@runtime_checkable
class KeepsSchedules(Protocol):
    """A backend that can delay, and in which `Cron` can keep a schedule."""

    async def publish_next(self, topic: str, number: int, message: Message) -> None:
        """Publish a delayed message, unless one of this number or a higher has been, to this topic.

        The topic may then drop what its groups have acked.
        """


@ability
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


@ability
@runtime_checkable
class NeedsOneProcess(Protocol):
    """A backend that several processes may be unable to share.

    Attributes:
        needs_one_process: What goes wrong if they try, as a sentence for a warning; or None.
    """

    needs_one_process: str | None
