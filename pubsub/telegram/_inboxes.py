"""Sharing one bot's updates among its subscriptions, whether they are polled or pushed."""

from __future__ import annotations

import inspect
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from time import monotonic

from anyio.abc import TaskGroup

from headrace import BrokerError, Message
from headrace._arguments import check_callable, check_count
from headrace._context import running_handler
from headrace._errors import describe
from headrace._log import SparingLog
from headrace._tasks import Bell, background
from headrace.pubsub.telegram._pacing import ChatLimited
from headrace.pubsub.telegram._updates import DEFAULT_KINDS, EVERY_KIND, OPT_IN_KINDS, Update

OnGiveUp = Callable[[Message, Exception | None], object]

# How long a stopped handler's updates are kept for a successor, while other handlers run on.
_VACANCY = 10.0


class Inbox:
    """The updates of one topic that one subscription has yet to finish. It can change hands.

    Attributes:
        waiting: Those not yet fetched.
        held: Those fetched, each with the failures that count against it.
        reader: The subscription, or None if it has left.
    """

    def __init__(self, topic: str) -> None:
        self.topic = topic
        self.waiting: deque[Update] = deque()
        self.held: dict[Update, int] = {}
        self.reader: Reader | None = None
        self.vacated_at = 0.0

    @property
    def attended(self) -> bool:
        """Whether an update put here now will be handled."""
        return self.reader is not None and not self.reader.stopping

    def takes(self, kind: str) -> bool:
        return self.topic in (kind, EVERY_KIND)

    def vacate(self) -> None:
        self.waiting.extendleft(reversed(self.held))
        self.held.clear()
        self.reader = None
        self.vacated_at = monotonic()


class Inboxes:
    """Gives each update to every subscription that matches it, and counts who still owes it.

    Attributes:
        changed: Rings when an update arrives or is finished, and when a subscription leaves.
        ignored: How many updates of each kind matched no subscription.
    """

    def __init__(
        self, bot: str, log: SparingLog, give_up_after: int | None, on_give_up: OnGiveUp | None
    ) -> None:
        if give_up_after is not None:
            check_count("give_up_after, unless None,", give_up_after)
        if on_give_up is not None:
            check_callable("on_give_up", on_give_up)
        self.bot = bot
        self.log = log
        self.give_up_after = give_up_after
        self.on_give_up = on_give_up
        self.all: list[Inbox] = []
        self.changed = Bell()
        self.ignored: Counter[str] = Counter()

    @asynccontextmanager
    async def reading(
        self, topic: str, wait: Callable[[Inbox], Awaitable[None]]
    ) -> AsyncIterator[Reader]:
        """A subscription, whose `fetch` awaits `wait` for updates to arrive."""
        if topic not in DEFAULT_KINDS | OPT_IN_KINDS | {EVERY_KIND}:
            self.log.warning("the topic is no known kind of update: check its name", topic=topic)
        inbox = next((i for i in self.all if i.topic == topic and i.reader is None), None)
        if inbox is None:
            self.all.append(inbox := Inbox(topic))
        try:
            async with background() as tasks:
                inbox.reader = Reader(self, inbox, wait, tasks)
                yield inbox.reader
        finally:
            inbox.vacate()
            if not any(other.reader for other in self.all):
                self.all.clear()  # What they owe stays unconfirmed, and Telegram sends it again.
            self.changed.ring()

    def deliver(self, update: Update) -> None:
        for inbox in self.all:
            if inbox.takes(update.kind):
                inbox.waiting.append(update)
                update.owed += 1
        if not update.owed:
            self.ignored[update.kind] += 1
            if self.ignored[update.kind] == 1:
                self.log.info("ignoring a kind of update that has no handler", kind=update.kind)
        self.changed.ring()

    def drop_abandoned(self) -> None:
        """Stop keeping updates for handlers that are gone, lest they hold up those that run."""
        long_ago = monotonic() - _VACANCY
        for inbox in [i for i in self.all if i.reader is None and i.vacated_at < long_ago]:
            if not any(other.attended for other in self.all):
                return  # The router is closing, and its successor will want them.
            self.all.remove(inbox)
            for update in inbox.waiting:
                update.owed -= 1
                self.ignored[update.kind] += 1
            if inbox.waiting:
                self.log.warning(
                    "ignoring the updates of a handler that stopped and was not replaced",
                    topic=inbox.topic,
                    count=len(inbox.waiting),
                )


class Reader:
    """A subscription to one kind of update, or to all."""

    def __init__(
        self,
        inboxes: Inboxes,
        inbox: Inbox,
        wait: Callable[[Inbox], Awaitable[None]],
        tasks: TaskGroup,
    ) -> None:
        self._inboxes = inboxes
        self._inbox = inbox
        self._wait = wait
        self._tasks = tasks
        self._handler = running_handler.get(None)

    @property
    def stopping(self) -> bool:
        """Whether its handler is draining, and so will start no more calls."""
        return self._handler is not None and self._handler.closing.passed

    async def fetch(self, limit: int) -> Sequence[Message]:
        inbox = self._inbox
        await self._wait(inbox)
        updates = [inbox.waiting.popleft() for _ in range(min(limit, len(inbox.waiting)))]
        inbox.held.update(dict.fromkeys(updates, 0))
        return [
            Message.received(
                update.payload,
                uuid=f"{self._inboxes.bot}:{update.id}",
                key=update.key,
                receipt=update,
                published_at=update.event.sent_at,
            )
            for update in updates
        ]

    async def commit(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self._finish(message.receipt)

    def failed(
        self, message: Message, error: Exception | None, *, attempt: int, hopeless: bool
    ) -> None:
        held, limit = self._inbox.held, self._inboxes.give_up_after
        if limit is None or _is_outage(error) or message.receipt not in held:
            return
        held[message.receipt] += 1
        if hopeless or held[message.receipt] >= limit:
            message.withdraw()
            self._inboxes.log.error(
                "gave up on an update",
                update_id=message.receipt.id,
                kind=message.receipt.kind,
                key=message.key,
                attempts=attempt,
                error="nacked" if error is None else describe(error),
                hint="to keep such updates, add a PoisonQueue with fewer attempts, or on_give_up",
            )
            if (callback := self._inboxes.on_give_up) is None:
                self._finish(message.receipt)
            else:
                self._tasks.start_soon(self._hand_over, callback, message, error)

    async def _hand_over(
        self, callback: OnGiveUp, message: Message, error: Exception | None
    ) -> None:
        try:
            if inspect.isawaitable(result := callback(message.copy(), error)):
                await result
        except Exception as failure:
            self._inboxes.log.error("on_give_up failed", failure, update_id=message.receipt.id)
        self._finish(message.receipt)

    def _finish(self, update: Update) -> None:
        if self._inbox.held.pop(update, None) is not None:
            update.owed -= 1
            self._inboxes.changed.ring()


def _is_outage(error: Exception | None) -> bool:
    """Whether any update would have failed so. To give up then would drain them all into a void."""
    if isinstance(error, ChatLimited):
        return False
    return isinstance(error, BrokerError) and not error.permanent
