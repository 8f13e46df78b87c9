"""Keeping to Telegram's limits, so that a chat that must wait makes no other wait.

A call first waits for the earlier calls to its chat. It then joins one queue, ordered by priority,
whose first call takes its slots in all the limits at once. If its chat has none free, it steps out
of the queue until then. So nothing is held while waiting, and a higher priority is always next.
"""

import itertools
import os
from bisect import insort
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from time import monotonic

import anyio

from headrace import ArgumentTypeError, PublishError
from headrace.lowlevel import Notifier, check_count, check_seconds
from headrace.pubsub.telegram._limits import Limit, SharedSlots, Slots, Ticket
from headrace.pubsub.telegram._params import Params, chat_of

_WRITES = ("send", "edit", "copy", "forward")
_NO_MESSAGE = ("chataction", "draft", "webapp")
_PARTS_IN = {
    "sendmediagroup": "media",
    "copymessages": "message_ids",
    "forwardmessages": "message_ids",
}


class ChatLimited(PublishError):
    """A call ran out of time while its own chat was at its limit. Other chats may be well."""


class _Lane:
    """The calls that wait together: those that write to one chat, or else those of one method.

    Attributes:
        slots: Its own limits, by name.
        calls: The priority of each call that is in it.
        turns: A lock for each priority, held over all of a call's tries to keep the chat's order.
        blocked_until: When Telegram's last `retry_after` ends.
        limited: Whether the call whose turn it is waits for this lane's own limits.
    """

    def __init__(self, limits: dict[str, Limit]) -> None:
        self.slots = {name: Slots(limit) for name, limit in limits.items()}
        self.calls: list[int] = []
        self.turns: dict[int, anyio.Lock] = {}
        self.left = Notifier()
        self.blocked_until = 0.0
        self.limited = False

    @property
    def forgettable(self) -> bool:
        return not self.calls and not self.wait(0) and all(s.idle for s in self.slots.values())

    def wait(self, cost: int) -> float:
        waits = (slots.wait(cost) for slots in self.slots.values())
        return max(0.0, self.blocked_until - monotonic(), *waits)


class Turn:
    """One call's place in the limits, over all its tries.

    Attributes:
        cost: How many messages it sends. 0 if no limit covers it.
    """

    def __init__(self, lane: _Lane, cost: int, priority: int, arrival: int) -> None:
        self.lane = lane
        self.cost = cost
        self.priority = priority
        self.arrival = arrival

    @property
    def limited(self) -> bool:
        """Whether its chat is what it waits for, and not the overall limit or Telegram."""
        return self.lane.limited

    def put_off(self, seconds: float) -> None:
        """Telegram has asked this call, and so the others of its lane, to wait."""
        self.lane.blocked_until = max(self.lane.blocked_until, monotonic() + seconds)


class Pacer:
    """One bot's limits, with a lane for each chat that was written to lately. For one loop."""

    def __init__(
        self,
        chat: Limit | None,
        group: Limit | None,
        overall: Limit | None,
        shared: SharedSlots | None,
    ) -> None:
        self.shared = shared
        self._chat = _checked("chat_limit", chat)
        self._group = _checked("group_limit", group)
        self._overall = (
            None if (limit := _checked("overall_limit", overall)) is None else Slots(limit)
        )
        self._lanes: OrderedDict[tuple[str | None, str | None], _Lane] = OrderedDict()
        self._queue: list[tuple[int, int, Notifier]] = []
        self._arrivals = itertools.count()

    @asynccontextmanager
    async def turn(self, method: str, params: Params, priority: int) -> AsyncIterator[Turn]:
        """Enter a call in its lane. Use `in_order` and `permit` inside the block."""
        chat, cost = chat_of(params), _cost_of(method := method.lower(), params)
        key = (None if cost and chat is not None else method, chat)
        self._forget_idle()
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = _Lane(self._limits_of(chat) if cost else {})
        if key[0] is None:
            lane.turns.setdefault(priority, anyio.Lock())
        lane.calls.append(priority)
        try:
            yield Turn(lane, cost, priority, next(self._arrivals))
        finally:
            lane.calls.remove(priority)
            lane.left.notify()

    @asynccontextmanager
    async def in_order(self, turn: Turn) -> AsyncIterator[None]:
        """Wait for the chat's earlier calls of the same priority, and hold up its later ones."""
        async with turn.lane.turns.get(turn.priority) or nullcontext():
            yield

    @asynccontextmanager
    async def permit(self, turn: Turn) -> AsyncIterator[None]:
        """Wait until one request may be made."""
        lane, cost = turn.lane, turn.cost
        counted = lane.slots | ({"all": self._overall} if cost and self._overall else {})
        limits = {name: (slots.count, slots.seconds) for name, slots in counted.items()}
        ticket = Ticket(os.urandom(8).hex(), cost, turn.priority, limits)
        wait = 0.0
        while True:
            if wait := wait or lane.wait(cost):
                lane.limited = True
                await anyio.sleep(wait)
                wait = 0.0
            elif lane.turns and max(lane.calls) > turn.priority:
                await lane.left.wait()
            else:
                lane.limited = False
                if not counted or not (wait := await self._queue_for(turn, ticket)):
                    break
        for slots in counted.values():
            slots.take(cost, evenly=turn.priority < 0)
        try:
            yield
        finally:
            for slots in counted.values():
                slots.end(cost)
            if counted and self.shared is not None:
                with anyio.CancelScope(shield=True):
                    await self.shared.end(ticket)

    async def _queue_for(self, turn: Turn, ticket: Ticket) -> float:
        """0 once the call may start, or else how long its chat must wait."""
        queue, is_first = self._queue, Notifier()
        insort(queue, place := (-turn.priority, turn.arrival, is_first))
        try:
            while True:
                await is_first.until(lambda: queue[0] is place)
                if own := turn.lane.wait(turn.cost):
                    return own
                wait = None if self.shared is None else await self.shared.take(ticket)
                if wait is None and self._overall is not None:
                    wait = self._overall.wait(turn.cost, evenly=turn.priority < 0)
                if wait is None or wait <= 0:
                    return -(wait or 0.0)
                await anyio.sleep(wait)
        finally:
            queue.remove(place)
            if queue:
                queue[0][2].notify()

    def _limits_of(self, chat: str | None) -> dict[str, Limit]:
        if chat is None:
            return {}
        group = self._group if chat.startswith(("-", "@")) else None
        limits = {f"group:{chat}": group, f"chat:{chat}": self._chat}
        return {name: limit for name, limit in limits.items() if limit is not None}

    def _forget_idle(self) -> None:
        # Each call looks at two lanes and adds at most one, so idle ones cannot pile up.
        for _ in range(min(2, len(self._lanes))):
            key, lane = self._lanes.popitem(last=False)
            if not lane.forgettable:
                self._lanes[key] = lane


def _cost_of(method: str, params: Params) -> int:
    if not method.startswith(_WRITES) or method.endswith(_NO_MESSAGE):
        return 0
    parts = params.get(_PARTS_IN.get(method, ""))
    return max(len(parts), 1) if isinstance(parts, list | tuple) else 1


def _checked(argument: str, limit: Limit | None) -> Limit | None:
    if limit is None:
        return None
    if not isinstance(limit, tuple | list) or len(limit) != 2:
        raise ArgumentTypeError(f"{argument} must be (calls, seconds) or None, not {limit!r}")
    calls = check_count(f"{argument}'s calls", limit[0])
    return calls, check_seconds(f"{argument}'s seconds", limit[1])
