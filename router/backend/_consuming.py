"""Abilities of a subscription, which a handler's engine uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from headrace._errors import EarlierError
from headrace._message import Message
from headrace.backend._contract import Publisher
from headrace.backend._wrapping import ability


@ability
@runtime_checkable
class CommitsAtomically(Protocol):
    """A subscription that can store a message's outputs and its ack in one step."""

    def can_commit_with(self, publisher: Publisher) -> bool:
        """Whether `commit_with` stores outputs where `publisher` would."""

    async def commit_with(self, batch: Sequence[tuple[Message, Sequence[Message]]]) -> None:
        """For each input that nobody has acked yet, store its outputs and ack it, or do neither.

        Each output's `to` names its topic. `commit` is still called for the inputs afterwards.
        """


@ability
@runtime_checkable
class HoldsLeases(Protocol):
    """A subscription whose messages pass to others if this process falls silent for too long."""

    def withdraw_expired(self) -> None:
        """Withdraw what may have been lost.

        It is called before messages start, because after a freeze a worker can wake up ahead of
        the backend's own tasks.
        """


@ability
@runtime_checkable
class SharesWindow(Protocol):
    """A subscription with several sources, which may each be stuck, and must share the window."""

    def share_window(self, free: Callable[[], int]) -> None:
        """Called before the first fetch. `free()` is how many more messages the window can hold."""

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


@ability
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


@ability
@runtime_checkable
class AttributesCrashes(Protocol):
    """A subscription that can count a crash against one message, and not those held beside it."""

    async def blame(self, message: Message | None) -> None:
        """From now on, a crash raises `deliveries` for this message, if any, and for no other."""
