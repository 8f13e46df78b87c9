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
class NeedsOneProcess(Protocol):
    """A backend that several processes may be unable to share.

    Attributes:
        needs_one_process: What goes wrong if they try, as a sentence for a warning; or None.
    """

    needs_one_process: str | None
