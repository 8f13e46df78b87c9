"""Small records that processes share: the ability under limits, schedules, spools and steps."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from headrace._message import Message
from headrace.backend._reservations import Reservation, Verdict
from headrace.backend._wrapping import ability


@dataclass(frozen=True, slots=True)
class Records:
    """What a read found.

    Attributes:
        values: The records that exist and have not expired, by key.
        now: The server's time, in epoch seconds.
    """

    values: dict[str, bytes]
    now: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """What a write does, all or nothing.

    Attributes:
        expect: Unless each of these keys has that value, or with None has none, nothing is done.
        put: Records to store.
        ttl: For how many seconds those last. None is for ever.
        delete: Keys to remove.
        publish: Messages, which may be delayed, for the topic that has the space's name.
    """

    expect: Mapping[str, bytes | None] = field(default_factory=dict)
    put: Mapping[str, bytes] = field(default_factory=dict)
    ttl: float | None = None
    delete: Collection[str] = ()
    publish: Sequence[Message] = ()


@ability
@runtime_checkable
class Store(Protocol):
    """A backend that keeps small records beside its messages, and expires them by its own clock.

    Records lie in spaces, which are named like topics and need not be made. A space is on one
    server, so each call is one round trip, and an empty space takes no room. A key is text of up
    to 1,000 bytes.
    """

    async def read_records(
        self, space: str, keys: Sequence[str] | None = None, *, prefix: str = ""
    ) -> Records:
        """The records with these keys, or without `keys`, all whose keys begin with `prefix`."""

    async def write_records(self, space: str, change: Change) -> bool:
        """Make the change, or return False if a record is not as it expects.

        After a `BrokerError`, it may or may not have been made.
        """

    async def reserve(self, space: str, reservation: Reservation) -> Verdict:
        """Do in one step what `reservation.apply` does to the records of its `keys`."""
