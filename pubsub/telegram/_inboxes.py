"""Sharing one bot's updates among its subscriptions, whether they are polled or pushed."""

from __future__ import annotations

import inspect
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import product
from time import monotonic

from anyio.abc import TaskGroup

from headrace import BrokerError, HeadraceError, Message
from headrace.lowlevel import (
    Log,
    Notifier,
    background,
    check_callable,
    check_count,
    describe,
    handler_context,
)
from headrace.pubsub.telegram._giving_up import Failures, GiveUpAfter
from headrace.pubsub.telegram._pacing import ChatLimited
from headrace.pubsub.telegram._updates import EVERY_KIND, Update, check_kind

OnGiveUp = Callable[[Message, Exception | None], object]

# How long a stopped handler's updates are kept for a successor, while other handlers run on.
_VACANCY = 10.0


class Inbox:
    """The updates of one topic that one subscription has yet to finish. It can pass to another.

    Attributes:
        waiting: Those not yet fetched.
        held: Those fetched, in order.
        reader: The subscription, or None if it has left.
        left_behind: Those that it left unfinished, and that have not passed to another since.
        abandoned: Whether it has had no reader for too long to take any more.
        stalled: Whether its reader last heard that the bot is held up.
    """

    def __init__(self, topic: str) -> None:
        self.topic = topic
        self.waiting: deque[Update] = deque()
        self.held: dict[Update, None] = {}
        self.reader: Reader | None = None
        self.left_behind: set[Update] = set()
        self.detached_at = 0.0
        self.abandoned = self.stalled = False

    @property
    def active(self) -> bool:
        """Whether an update put here now will be handled."""
        return self.reader is not None and not self.reader.stopping

    def takes(self, kind: str) -> bool:
        return self.topic in (kind, EVERY_KIND) and not self.abandoned

    def report_stall(self) -> None:
        """Say that nothing more can come before an ack."""
        if self.reader is not None and not self.waiting:
            self.stalled = True
            self.reader.on_stall(True)

    def attach(self, reader: Reader) -> None:
        self.reader, self.abandoned = reader, False
        self.left_behind.clear()

    def detach(self) -> None:
        self.waiting.extendleft(reversed(self.held))
        self.held.clear()
        self.left_behind = set(self.waiting)
        self.reader = None
        self.detached_at = monotonic()


class Inboxes:
    """Gives each update to every subscription that matches it, and counts who still owes it.

    Attributes:
        changed: Notified when an update arrives or is finished, and when a subscription leaves.
        ignored: How many updates of each kind matched no subscription.
    """

    def __init__(
        self, bot: str, log: Log, give_up_after: GiveUpAfter, on_give_up: OnGiveUp | None
    ) -> None:
        if give_up_after is not None and give_up_after is not ...:
            check_count("give_up_after, unless None,", give_up_after)
        if on_give_up is not None:
            check_callable("on_give_up", on_give_up, "message", "error")
        self.bot = bot
        self.log = log
        self.give_up_after = give_up_after
        self.on_give_up = on_give_up
        self.all: list[Inbox] = []
        self.changed = Notifier()
        self.ignored: Counter[str] = Counter()
        self._releasing = False

    @asynccontextmanager
    async def reading(
        self, topic: str, wait: Callable[[Inbox], Awaitable[None]], blocks: Callable[[Update], bool]
    ) -> AsyncIterator[Reader]:
        """A subscription. It awaits `wait` for updates; `blocks` says if one holds up the bot."""
        check_kind(topic, self.log)
        inbox = next((i for i in self.all if i.topic == topic and i.reader is None), None)
        if inbox is None:
            self.all.append(inbox := Inbox(topic))
        try:
            async with background() as tasks:
                inbox.attach(reader := Reader(self, inbox, wait, blocks, tasks))
                self._pass_on()
                yield reader
        finally:
            inbox.detach()
            if not any(other.reader for other in self.all):
                self.all.clear()  # What they owe stays unconfirmed, and Telegram sends it again.
            self._pass_on()
            self.changed.notify()

    def deliver(self, update: Update) -> None:
        for inbox in self.all:
            if inbox.takes(update.kind):
                inbox.waiting.append(update)
                update.owe(inbox)
        if not update.owed:
            self._ignore(update)
        self.changed.notify()

    def message_for(self, update: Update) -> Message:
        return Message.received(
            update.payload,
            uuid=f"{self.bot}:{update.id}",
            key=update.key,
            receipt=update,
            published_at=update.event.sent_at,
        )

    async def give_up(self, update: Update, error: Exception | None, **details: object) -> None:
        """Tell the log and `on_give_up`. The update is the caller's to finish afterwards."""
        self.log.error(
            "gave up on an update",
            update_id=update.id,
            kind=update.kind,
            key=update.key,
            error="nacked" if error is None else describe(error),
            **details,
        )
        if self.on_give_up is None:
            return
        try:
            if inspect.isawaitable(result := self.on_give_up(self.message_for(update), error)):
                await result
        except Exception as failure:
            self.log.error("on_give_up failed", failure, update_id=update.id)

    async def release_abandoned(self) -> None:
        """Stop keeping updates for handlers that are gone, which would hold up those that run."""
        if self._releasing:
            return
        self._releasing = True
        try:
            for inbox in list(self.all):
                if self._is_abandoned(inbox):
                    await self._release(inbox)
        finally:
            self._releasing = False

    def _is_abandoned(self, inbox: Inbox) -> bool:
        # With no inbox active, the router is closing, and its successor will want the updates.
        return (
            inbox.reader is None
            and inbox.detached_at < monotonic() - _VACANCY
            and inbox in self.all
            and any(other.active for other in self.all)
        )

    async def _release(self, inbox: Inbox) -> None:
        if inbox.left_behind and not inbox.abandoned:
            self.log.warning(
                "a handler stopped and was not replaced, so its updates hold up the bot",
                topic=inbox.topic,
                count=len(inbox.left_behind),
                hint="start another for that topic",
            )
        inbox.abandoned = True
        for update in list(inbox.waiting):
            if update in inbox.left_behind:
                if self.give_up_after is None:
                    continue
                await self.give_up(update, HeadraceError("its handler stopped before finishing it"))
                if not self._is_abandoned(inbox):
                    return
            elif len(update.given_to) == 1:
                self._ignore(update)
            inbox.waiting.remove(update)
            update.owed -= 1
            self.changed.notify()
        if not inbox.waiting:
            self.all.remove(inbox)

    def _pass_on(self) -> None:
        """Give what stopped handlers still owe to those that subscribed too late to get it."""
        for detached, successor in product(self.all, repeat=2):
            if detached.reader is not None or not successor.active:
                continue
            for update in reversed(detached.waiting):
                if successor.takes(update.kind) and successor not in update.given_to:
                    successor.waiting.appendleft(update)
                    update.owe(successor)
                    detached.left_behind.discard(update)

    def _ignore(self, update: Update) -> None:
        self.ignored[update.kind] += 1
        if self.ignored[update.kind] == 1:
            self.log.info("ignoring a kind of update that has no handler", kind=update.kind)


class Reader:
    """A subscription to one kind of update, or to all."""

    def __init__(
        self,
        inboxes: Inboxes,
        inbox: Inbox,
        wait: Callable[[Inbox], Awaitable[None]],
        blocks: Callable[[Update], bool],
        tasks: TaskGroup,
    ) -> None:
        self._inboxes = inboxes
        self._inbox = inbox
        self._wait = wait
        self._blocks = blocks
        self._tasks = tasks
        self._failures = Failures(inboxes.give_up_after)
        self.on_stall: Callable[[bool], None] = lambda _: None
        self._handler = handler_context()

    @property
    def stopping(self) -> bool:
        """Whether its handler is draining, and so will start no more calls."""
        return self._handler.stopping

    def report_stalls(self, stalled: Callable[[bool], None]) -> None:
        self.on_stall = stalled

    async def fetch(self, limit: int) -> Sequence[Message]:
        inbox = self._inbox
        await self._wait(inbox)
        updates = [inbox.waiting.popleft() for _ in range(min(limit, len(inbox.waiting)))]
        inbox.held.update(dict.fromkeys(updates))
        return list(map(self._inboxes.message_for, updates))

    async def commit(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self._failures.succeeded(message.receipt.id)
            self._finish(message.receipt)

    def failed(
        self, message: Message, error: Exception | None, *, attempt: int, hopeless: bool
    ) -> None:
        if _is_outage(error) or (update := message.receipt) not in self._inbox.held:
            return
        blocks = self._blocks(update)
        if self._failures.ends_with(update.id, monotonic(), hopeless=hopeless, blocks=blocks):
            message.withdraw()
            self._tasks.start_soon(self._give_up, update, error, attempt)

    async def _give_up(self, update: Update, error: Exception | None, attempts: int) -> None:
        hint = "to keep such updates, add a spool, a PoisonQueue or on_give_up"
        await self._inboxes.give_up(update, error, attempts=attempts, hint=hint)
        self._finish(update)

    def _finish(self, update: Update) -> None:
        if update in self._inbox.held:
            del self._inbox.held[update]
            update.owed -= 1
            self._inboxes.changed.notify()


def _is_outage(error: Exception | None) -> bool:
    """Whether any update would have failed so. To give up then would drop them all."""
    if isinstance(error, ChatLimited):
        return False
    return isinstance(error, BrokerError) and not error.permanent
