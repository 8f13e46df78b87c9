"""A fetched message's stay in this process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import anyio

from headrace._context import Context
from headrace._engine.lanes import Ticket
from headrace._message import Message, size_of


class Gathering(Protocol):
    """A batch, which takes more messages while it `is_open`."""

    is_open: bool


@dataclass(slots=True)
class EarlyStart:
    """An attempt that began before its turn, behind a message in `batch`.

    Attributes:
        finish: Once its call has ended, what publishes its outputs and settles it.
    """

    batch: Gathering
    is_void: bool = False
    finish: Callable[[], None] | None = None


class _Unsent(Protocol):
    size: int


class _Flow(Protocol):
    @property
    def context(self) -> Context: ...

    def decided(self, message: Message) -> None: ...

    def joined(self, held: "Held", batch: Gathering) -> None: ...

    def withdraw(self, held: "Held", unless_started: bool, cancel: bool) -> None: ...


class Held(Ticket):
    """A `Delivery`: it keeps the backend's message untouched, for `commit` to give back.

    Attributes:
        current: The attempt that has not been settled yet, if any.
        call: What cancels that attempt, while its call waits.
        batch: The batch that this attempt has joined.
        early: Set while this attempt is ahead of its turn.
        unsent: The outputs that a failed publish left. The next attempt sends these, with no call.
        started: Whether an attempt is under way or has been acked.
        is_for_others: Whether it was requeued for another group, and is acked in its turn, unseen.
        is_skipped: Whether it is an event that no function takes.
        unacked: Whether it is neither acked nor withdrawn.
    """

    __slots__ = (
        *("flow", "fetched", "size", "current", "call", "batch", "early", "unsent", "steps"),
        *("started", "unacked", "returned", "poisoned", "stays", "is_for_others", "is_skipped"),
        *("failures", "last_error", "retries", "includes", "failure", "outlook", "hopeless"),
    )

    def __init__(self, flow: _Flow, fetched: Message) -> None:
        self.flow = flow
        self.fetched = fetched
        self.size = size_of(fetched)
        self.current: Message | None = None
        self.call: anyio.CancelScope | None = None
        self.batch: Gathering | None = None
        self.early: EarlyStart | None = None
        self.unsent: _Unsent | None = None
        self.steps: Any = None
        self.started = self.returned = self.poisoned = self.stays = self.is_for_others = False
        self.unacked = True
        self.is_skipped = self.hopeless = False
        self.failures = fetched.attempt - 1
        self.last_error = fetched.last_error
        self.retries = self.includes = 0
        self.failure = ""
        self.outlook: str | None = None
        fetched._delivery = self

    def behind(self) -> list[Message]:
        return [each.fetched for each in self._next_in_lane()]

    def same_key(self) -> list[Message]:
        """All the later messages that the backend keeps in order with this one."""
        key_of = self.flow.context.shared_key_of
        key = key_of(self.fetched)
        return [m.fetched for m in self.lane(key) if m.unacked and key_of(m.fetched) == key]

    def lane(self, key: str | None) -> "Iterator[Held]":
        """The messages behind this one that have `key` among their keys, in order."""
        held = self
        while in_lane := [each for each in held.followers or () if key in each.keys]:
            yield (held := in_lane[0])

    def included(self) -> "list[Held]":
        """Those that `includes` counts, as far as they are still here."""
        return list(islice(self._next_in_lane(), self.includes))

    def _next_in_lane(self) -> "Iterator[Held]":
        key, followers = self.fetched.key, self.followers
        while followers and (held := next((f for f in followers if f.fetched.key == key), None)):
            # Any further blocker is another key's message, or a hand-back that is under way.
            if not held.unacked or held.is_for_others or held.blockers > followers.count(held):
                return
            yield held
            followers = held.followers

    def decided(self, message: Message) -> None:
        self.flow.decided(message)

    def withdraw(self, unless_started: bool, cancel: bool) -> bool:
        self.flow.withdraw(self, unless_started, cancel)
        return self.fetched._withdrawn
