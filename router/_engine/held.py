"""A fetched message's stay in this process."""

from collections.abc import Iterator
from itertools import islice
from typing import Protocol

import anyio

from headrace._context import Context
from headrace._engine.lanes import Ticket
from headrace._message import Message, size_of


class _Flow(Protocol):
    @property
    def context(self) -> Context: ...

    def decided(self, message: Message) -> None: ...

    def withdraw(self, held: "Held", cancel: bool) -> None: ...


class Held(Ticket):
    """A `Delivery`: it keeps the backend's message untouched, for `commit` to give back.

    Attributes:
        current: The attempt that has not been settled yet, if any.
        call: What cancels that attempt, while its call waits.
        started: Whether an attempt is under way or has been acked.
        is_for_others: Whether it was requeued for another group, and is acked in its turn, unseen.
        unacked: Whether it is neither acked nor withdrawn.
    """

    __slots__ = (
        *("flow", "fetched", "size", "current", "call", "started", "unacked"),
        *("failures", "last_error", "retries", "poisoned", "stays", "is_for_others", "includes"),
        *("failure", "outlook"),
    )

    def __init__(self, flow: _Flow, fetched: Message) -> None:
        self.flow = flow
        self.fetched = fetched
        self.size = size_of(fetched)
        self.current: Message | None = None
        self.call: anyio.CancelScope | None = None
        self.started = self.poisoned = self.stays = self.is_for_others = False
        self.unacked = True
        self.failure = ""
        self.outlook: str | None = None
        self.retries = self.includes = 0
        self.failures = fetched.attempt - 1
        self.last_error = fetched.last_error
        fetched._delivery = self

    def behind(self) -> list[Message]:
        return [each.fetched for each in self._next_in_lane()]

    def same_key(self) -> list[Message]:
        """All the later messages that the backend keeps in order with this one."""
        key_of, found = self.flow.context.shared_key_of, []
        key, held = key_of(self.fetched), self
        while key and (in_lane := [each for each in held.followers or () if key in each.keys]):
            held = in_lane[0]
            if held.unacked and key_of(held.fetched) == key:
                found.append(held.fetched)
        return found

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
        if not (unless_started and self.started):
            self.flow.withdraw(self, cancel)
        return self.fetched._withdrawn
