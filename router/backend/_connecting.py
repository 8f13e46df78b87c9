"""Abilities that let a wrong address or name fail at the start."""

from typing import Protocol, runtime_checkable

from headrace.backend._wrapping import ability


@ability
@runtime_checkable
class ChecksConnection(Protocol):
    """A backend that can be tried at start, so that a wrong address fails there."""

    async def check_connection(self) -> None:
        """Raise `BrokerError` if the broker is out of reach or refuses the login."""


@ability
@runtime_checkable
class ChecksTopics(Protocol):
    """A publisher whose topics must exist, so that a wrong name can fail a start."""

    async def check_topic(self, topic: str) -> None:
        """Raise an error if nothing could be published to the topic."""


@ability
@runtime_checkable
class ChecksTopicNames(Protocol):
    """A subscriber for which not every name is a topic."""

    def check_topic_name(self, topic: str) -> None:
        """Raise `ArgumentError` if it is none. It is called when a handler is added."""


@ability
@runtime_checkable
class CreatesStorage(Protocol):
    """A backend that makes its file or tables at first use, which a tool that only looks avoids."""

    async def check_storage(self) -> None:
        """Raise `BrokerError` unless they are there. It makes nothing."""
