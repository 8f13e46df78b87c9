"""Abilities that show what a backend holds, and move its groups."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol, runtime_checkable

from headrace._message import Message
from headrace.backend._contract import Start, Subscription
from headrace.backend._wrapping import ability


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
    set_aside: int = 0


@ability
@runtime_checkable
class ReportsBacklog(Protocol):
    """A subscriber that can tell how far behind a group is."""

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's backlog, or None if there is no such group."""


@ability
@runtime_checkable
class ListsTopics(Protocol):
    """A backend that can say what it holds."""

    async def topics(self) -> dict[str, list[str]]:
        """Every topic, with its groups, both in order of name."""

    async def written(self, topic: str) -> int:
        """How many messages the topic has ever been given."""


@ability
@runtime_checkable
class ListsDelayed(Protocol):
    """A backend that can show the messages which have yet to join a topic."""

    async def list_delayed(
        self, topic: str, *, after: str | None = None, limit: int = 100
    ) -> list[Message]:
        """A page of them, soonest first, each with its `timer` and its due time as `deliver_at`.

        For the next page, pass the last one's `receipt` as `after`. Only an empty page is the end.
        """


@ability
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


@ability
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


@ability
@runtime_checkable
class CopiesGroups(Protocol):
    """A backend in which a new group can start where another is, as a renamed handler's should."""

    async def groups(self, topic: str) -> list[str]:
        """The topic's groups, in order of name."""

    async def copy_group(self, topic: str, source: str, new: str) -> None:
        """Unless `new` exists, make it with all that `source` has yet to ack, and nothing else."""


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


@ability
@runtime_checkable
class ListsStuckKeys(Protocol):
    """A backend that can show what was handed back to it."""

    async def stuck(
        self, topic: str, group: str, *, key: str | None = None, limit: int = 100
    ) -> list[StuckKey]:
        """Up to `limit` of them, oldest first; or the one that holds up `key`."""

    async def retry_now(self, topic: str, group: str, position: str) -> bool:
        """Make that message due, and wake a member. Returns False if it is not stuck."""
