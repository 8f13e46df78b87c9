"""Keeping to Telegram's limits, so that a chat that must wait makes no other wait.

A call first waits for the earlier calls to its chat, and then for the limiter. It counts toward
each limit until that limit's seconds after its *end*. That keeps to the limit by the server's
clock, whatever the network's delays.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from time import monotonic

import anyio

from headrace import ArgumentTypeError, BrokerError, PublishError
from headrace.backend import Grant, Limit, Limiter, StoreLink
from headrace.lowlevel import Log, Notifier, check_count, check_duration
from headrace.pubsub.telegram._params import Params, chat_of

Rate = tuple[int, float | timedelta]
"""So many messages in so many seconds."""

_WRITES = ("send", "edit", "copy", "forward")
_NO_MESSAGE = ("chataction", "draft", "webapp")
_PARTS_IN = {
    "sendmediagroup": "media",
    "copymessages": "message_ids",
    "forwardmessages": "message_ids",
}
_OVERALL = "all"
_PAUSE_IN_OUTAGE = 5.0


class ChatLimited(PublishError):
    """A call ran out of time while its own chat was at its limit. Other chats may be well."""


class Rates:
    """A bot's three limits."""

    def __init__(self, chat: Rate | None, group: Rate | None, overall: Rate | None) -> None:
        self._chat = _checked("chat_limit", chat)
        self._group = _checked("group_limit", group)
        self._overall = _checked("overall_limit", overall)

    def limits(self, chat: str | None, *, evenly: bool = False) -> list[Limit]:
        """Those that cover a message to the chat, with the overall one last."""
        found = []
        if chat is not None:
            group = self._group if chat.startswith(("-", "@")) else None
            for key, rate in ((f"group:{chat}", group), (f"chat:{chat}", self._chat)):
                if rate is not None:
                    found.append(Limit(key, *rate, burst=rate[0]))
        if (rate := self._overall) is not None:
            found.append(Limit(_OVERALL, *rate, burst=None if evenly else rate[0]))
        return found


@dataclass(slots=True)
class _Lane:
    """The calls that wait together: those that write to one chat, or else those of one method.

    Attributes:
        calls: The priority of each call that is in it.
        turns: A lock for each priority, held over all of a call's tries to keep the chat's order.
        blocked_until: When Telegram's last `retry_after` ends.
        limited: Whether the call whose turn it is waits for this lane's own limits.
    """

    calls: list[int] = field(default_factory=list)
    turns: dict[int, anyio.Lock] = field(default_factory=dict)
    left: Notifier = field(default_factory=Notifier)
    blocked_until: float = 0.0
    limited: bool = False


@dataclass(slots=True)
class Turn:
    """One call's place in the limits, over all its tries. `cost` is the messages that it sends."""

    lane: _Lane
    limits: list[Limit]
    cost: int
    priority: int

    def put_off(self, seconds: float) -> None:
        """Telegram has asked this call, and so the others of its lane, to wait."""
        self.lane.blocked_until = max(self.lane.blocked_until, monotonic() + seconds)


class Pacer:
    """One bot's limits, on one event loop.

    Args:
        lease: Seconds after which a call counts as ended, in case its process has died.
    """

    def __init__(self, bot_id: int, rates: Rates, link: StoreLink, lease: float) -> None:
        self._rates = rates
        self._link = link
        self._lease = lease
        self._space = f"headrace:telegram-limits:v1:{{{bot_id}}}"
        self._shared, self._local = Limiter(link), Limiter(None)
        self._ask_store_at = 0.0
        self._lanes: OrderedDict[tuple[str | None, str | None], _Lane] = OrderedDict()
        self._log = Log(bot=bot_id)

    async def check(self) -> None:
        """Raise `BrokerError` unless the store, if any, answers for this bot."""
        if self._link:
            await self._link.get().read_records(self._space, [_OVERALL])

    @asynccontextmanager
    async def turn(self, method: str, params: Params, priority: int) -> AsyncIterator[Turn]:
        """Enter a call in its lane. Use `in_order` and `permit` inside the block."""
        chat, cost = chat_of(params), _cost_of(method := method.lower(), params)
        key = (None if cost and chat is not None else method, chat)
        self._forget_idle()
        lane = self._lanes.setdefault(key, _Lane())
        if key[0] is None:
            lane.turns.setdefault(priority, anyio.Lock())
        limits = self._rates.limits(chat, evenly=priority < 0) if cost else []
        lane.calls.append(priority)
        try:
            yield Turn(lane, limits, cost, priority)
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
        lane = turn.lane
        await lane.left.until(lambda: not lane.turns or max(lane.calls) <= turn.priority)
        while (wait := lane.blocked_until - monotonic()) > 0:
            lane.limited = True
            await anyio.sleep(wait)
        grant = await self._acquire(turn) if turn.limits else None
        lane.limited = False
        try:
            yield
        finally:
            if grant is not None:
                with anyio.CancelScope(shield=True), suppress(BrokerError):  # The lease ends it.
                    await grant.finish()

    async def _acquire(self, turn: Turn) -> Grant:
        async def acquire_from(limiter: Limiter) -> Grant:
            return await limiter.acquire(
                self._space,
                turn.limits,
                turn.cost,
                priority=turn.priority,
                lease=self._lease,
                on_wait=lambda key: setattr(turn.lane, "limited", key != _OVERALL),
            )

        if self._link and monotonic() >= self._ask_store_at:
            try:
                return await acquire_from(self._shared)
            except BrokerError as error:
                # A bot that cannot speak is worse than one that meets a 429 and waits.
                self._ask_store_at = monotonic() + _PAUSE_IN_OUTAGE
                self._log.warning(
                    "the store is down: send limits count this process only", error=str(error)
                )
        return await acquire_from(self._local)

    def _forget_idle(self) -> None:
        # Each call looks at two lanes and adds at most one, so idle ones cannot pile up.
        for _ in range(min(2, len(self._lanes))):
            key, lane = self._lanes.popitem(last=False)
            if lane.calls or lane.blocked_until > monotonic():
                self._lanes[key] = lane


def _cost_of(method: str, params: Params) -> int:
    if not method.startswith(_WRITES) or method.endswith(_NO_MESSAGE):
        return 0
    parts = params.get(_PARTS_IN.get(method, ""))
    return max(len(parts), 1) if isinstance(parts, list | tuple) else 1


def _checked(argument: str, rate: Rate | None) -> tuple[int, float] | None:
    if rate is None:
        return None
    if not isinstance(rate, tuple | list) or len(rate) != 2:
        raise ArgumentTypeError(f"{argument} must be (calls, seconds) or None, not {rate!r}")
    calls = check_count(f"{argument}'s calls", rate[0])
    return calls, check_duration(f"{argument}'s seconds", rate[1])
