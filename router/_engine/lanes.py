"""Key lanes: which of the held messages may start."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from heapq import heappop, heappush
from typing import Generic, Self, TypeVar


class Ticket:
    """A place in the lane of each of its keys."""

    __slots__ = ("keys", "number", "blockers", "followers", "ahead", "is_offered")

    keys: tuple[Hashable, ...]
    number: int
    blockers: int
    followers: list[Self] | None
    ahead: Self | None  # one of its blockers, while it has any
    is_offered: bool


T = TypeVar("T", bound=Ticket)


class Lanes(Generic[T]):
    """Hands out a ticket once every earlier one that shares a key with it has been released.

    A lane is a chain in which each ticket knows its followers, so only its tail is stored, and a
    key with no ticket leaves no trace. Of the tickets that may start, the oldest goes first.

    Attributes:
        runnable: How many tickets `pop` can give.
        urgent: Those of them that go before all others.
    """

    def __init__(self) -> None:
        self.runnable = 0
        self.urgent: deque[T] = deque()
        self._issued = 0
        self._tails: dict[Hashable, T] = {}
        # Most tickets never wait and are already in order, which spares them the heap.
        self._unhindered: deque[T] = deque()
        self._resumed: list[tuple[int, T]] = []

    def add(self, ticket: T, keys: tuple[Hashable, ...]) -> None:
        """Put a ticket at the end of the lanes of `keys`, which must be distinct."""
        self._issued = ticket.number = self._issued + 1
        ticket.keys = keys
        ticket.blockers = 0
        ticket.followers = None
        ticket.is_offered = False
        for key in keys:
            if (ahead := self._tails.get(key)) is not None:
                ticket.blockers += 1
                ticket.ahead = ahead
                if ahead.followers is None:
                    ahead.followers = [ticket]
                else:
                    ahead.followers.append(ticket)
            self._tails[key] = ticket
        if not ticket.blockers:
            self._unhindered.append(ticket)
            self.runnable += 1

    def pop(self) -> T:
        """Take the oldest runnable ticket. It blocks its lanes until it is released."""
        self.runnable -= 1
        if self.urgent:
            return self.urgent.popleft()
        resumed, unhindered = self._resumed, self._unhindered
        if resumed and not (unhindered and unhindered[0].number < resumed[0][0]):
            return heappop(resumed)[1]
        return unhindered.popleft()

    def resume(self, ticket: T, *, urgent: bool = False) -> None:
        """Make a ticket that heads all its lanes runnable, as after a back-off."""
        if urgent:
            self.urgent.append(ticket)
        else:
            heappush(self._resumed, (ticket.number, ticket))
        self.runnable += 1

    def offer(self, ticket: T) -> None:
        """Let `pop` give a ticket of one key before its turn, if it waits only for that."""
        if ticket.blockers == len(ticket.keys) == 1 and not ticket.is_offered:
            ticket.is_offered = True
            self.resume(ticket)

    def put_back(self, ticket: T) -> None:
        """Have a ticket that was offered and popped wait for its turn after all."""
        ticket.is_offered = False
        if not ticket.blockers:
            self.resume(ticket)

    def release(self, ticket: T) -> None:
        """Take a popped ticket out of its lanes, so that those behind it can start."""
        for key in ticket.keys:
            if self._tails[key] is ticket:
                del self._tails[key]
        if ticket.followers is not None:
            for follower in ticket.followers:
                follower.blockers -= 1
                if follower.is_offered:
                    follower.is_offered = False
                elif not follower.blockers:
                    self.resume(follower)
            ticket.followers = ticket.ahead = None

    def block(self, ticket: T) -> None:
        """Keep a ticket that is behind another from starting, until `unblock`."""
        ticket.blockers += 1

    def unblock(self, ticket: T) -> None:
        """Undo `block`."""
        ticket.blockers -= 1
        if not ticket.blockers:
            self.resume(ticket)

    def heads(self) -> set[T]:
        """The tickets that the last of each lane waits for in the end. It walks every lane."""
        heads, seen = set(), set()
        for ticket in self._tails.values():
            while ticket not in seen and ticket.blockers and ticket.ahead is not None:
                seen.add(ticket)
                ticket = ticket.ahead
            if not ticket.blockers:
                heads.add(ticket)
        return heads

    def longest_blocked_key(self) -> Hashable | None:
        """The key whose lane has been occupied for longest."""
        return next(iter(self._tails), None)
