"""Abilities that decide when and where messages are stored, and for how long."""

from collections.abc import Hashable
from typing import Protocol, runtime_checkable

from headrace._message import Message
from headrace.backend._wrapping import ability


@ability
@runtime_checkable
class PartitionsTopics(Protocol):
    """A merging publisher whose topics have parts that can fail apart."""

    def partition_of(self, topic: str, message: Message) -> Hashable:
        """Where the message would go, or None if that is open. Partitions share no call."""


@ability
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


@ability
@runtime_checkable
class TrimsTopics(Protocol):
    """A backend whose topics grow until they are trimmed. A `Requester` trims its reply topics."""

    async def trim(self, topic: str, older_than: float) -> None:
        """Drop the messages that are older than so many seconds, unless a group needs them."""
