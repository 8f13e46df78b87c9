"""Keeping to Telegram's limits, so that a chat that must wait makes no other wait."""

from collections import OrderedDict, deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from time import monotonic

import anyio

from headrace import ArgumentTypeError, PublishError
from headrace.lowlevel import check_count, check_seconds

Limit = tuple[int, float]
"""So many calls in so many seconds."""

_WRITES = ("send", "edit", "copy", "forward")


class ChatLimited(PublishError):
    """A call ran out of time while its own chat was at its limit. Other chats may be well."""


class _Budget:
    """Each call takes a slot, which is free again some seconds after the call has ended.

    Counting from the end keeps to the limit on the server's clock, whatever the network's delays.
    """

    def __init__(self, limit: Limit) -> None:
        count, self.seconds = limit
        self._slots = anyio.Semaphore(count)
        self._free_at = deque([0.0] * count)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        async with self._slots:
            free_at = self._free_at.popleft()
            try:
                await _sleep_until(free_at)
            except BaseException:
                self._free_at.appendleft(free_at)
                raise
            try:
                yield
            finally:
                self._free_at.append(monotonic() + self.seconds)


class Lane:
    """The calls that wait together: those that write to one chat, or else those of one method.

    Attributes:
        turn: Held over all of a call's tries, so that writes to a chat keep their order.
        blocked_until: When Telegram's last `retry_after` ends.
        limited: Whether the call whose turn it is waits for this lane's own limits.
    """

    def __init__(self, limits: list[Limit], overall: _Budget | None, *, in_turn: bool) -> None:
        self.users = 0
        self.blocked_until = self.left_at = 0.0
        self.limited = False
        self.turn = anyio.Lock() if in_turn else nullcontext()
        self._budgets = [_Budget(limit) for limit in limits]
        self._overall = overall

    @property
    def forgettable(self) -> bool:
        memory = max((budget.seconds for budget in self._budgets), default=0.0)
        return not self.users and monotonic() >= max(self.blocked_until, self.left_at + memory)

    @asynccontextmanager
    async def permit(self) -> AsyncIterator[None]:
        """Wait until one request may be made."""
        async with AsyncExitStack() as slots:
            self.limited = True
            while self.blocked_until > monotonic():
                await _sleep_until(self.blocked_until)
            for budget in self._budgets:
                await slots.enter_async_context(budget.slot())
            self.limited = False
            # The shared budget comes last, so that nobody holds it while waiting for a chat.
            if self._overall is not None:
                await slots.enter_async_context(self._overall.slot())
            yield


class Pacer:
    """A lane for each chat that was written to lately."""

    def __init__(self, chat: Limit | None, group: Limit | None, overall: Limit | None) -> None:
        self._chat_limits = _checked("chat_limit", chat)
        self._group_limits = _checked("group_limit", group) + self._chat_limits
        self._overall = next(map(_Budget, _checked("overall_limit", overall)), None)
        self._lanes: OrderedDict[tuple[str | None, str | None], Lane] = OrderedDict()

    @asynccontextmanager
    async def lane(self, method: str, chat: str | None) -> AsyncIterator[Lane]:
        """The call's lane, which is not forgotten during the block."""
        method = method.lower()
        writes = method.startswith(_WRITES) and method != "sendchataction"
        in_turn = writes and chat is not None
        key = (None if in_turn else method, chat)
        self._forget_idle()
        if (lane := self._lanes.get(key)) is None:
            limits = self._limits_of(chat) if writes else []
            overall = self._overall if writes else None
            lane = self._lanes[key] = Lane(limits, overall, in_turn=in_turn)
        lane.users += 1
        try:
            yield lane
        finally:
            lane.users -= 1
            lane.left_at = monotonic()

    def _limits_of(self, chat: str | None) -> list[Limit]:
        if chat is None:
            return []
        return self._group_limits if chat.startswith(("-", "@")) else self._chat_limits

    def _forget_idle(self) -> None:
        # Each call looks at two lanes and adds at most one, so idle ones cannot pile up.
        for _ in range(min(2, len(self._lanes))):
            key, lane = self._lanes.popitem(last=False)
            if not lane.forgettable:
                self._lanes[key] = lane


async def _sleep_until(moment: float) -> None:
    if (delay := moment - monotonic()) > 0:
        await anyio.sleep(delay)


def _checked(argument: str, limit: Limit | None) -> list[Limit]:
    if limit is None:
        return []
    if not isinstance(limit, tuple | list) or len(limit) != 2:
        raise ArgumentTypeError(f"{argument} must be (calls, seconds) or None, not {limit!r}")
    calls = check_count(f"{argument}'s calls", limit[0])
    return [(calls, check_seconds(f"{argument}'s seconds", limit[1]))]
