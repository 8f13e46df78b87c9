"""Long polling that confirms an update only after it was handled."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic, time

import anyio
import anyio.lowlevel
import msgspec

from headrace import BrokerError, Subscription
from headrace.backend import Backlog, release
from headrace.lowlevel import background, describe
from headrace.pubsub.telegram._get_updates import GetUpdates
from headrace.pubsub.telegram._inboxes import Inbox, Inboxes
from headrace.pubsub.telegram._offset import WINDOW, Unconfirmed
from headrace.pubsub.telegram._updates import Update

_SAME_OFFSET_GAP = 0.55  # Asked for one offset twice in 0.5 s, Telegram shows a single update.
_WAIT_FOR_UNFINISHED = 0.03  # since a poll downloads the unfinished updates again
_CONFIRM_INTERVAL = 0.5
_HELD_UP_AFTER = 1.0
_MOST_WAITING = 10 * WINDOW  # Only updates that expire while they wait can pile up like this.


class Poller:
    """Polls for all of a bot's subscriptions.

    It has no task of its own, since subscriptions come and go in any order. One that wants updates
    polls for everybody, unless another is doing so; if none wants any, they stay with Telegram.
    """

    def __init__(self, updates: GetUpdates, inboxes: Inboxes) -> None:
        self._updates = updates
        self._api = updates.api
        self._inboxes = inboxes
        self._unconfirmed = Unconfirmed()
        self._polling = self._failing = False
        self._saw_failure: set[Inbox] = set()
        self._offset: int | None = None
        self._asked_at = self._answered_at = self._moved_at = -math.inf
        self._warned_about: int | None = None

    @asynccontextmanager
    async def subscribe(self, topic: str) -> AsyncIterator[Subscription]:
        """A subscription. The last one to leave confirms what is finished."""
        await self._updates.check_bot()
        try:
            async with (
                self._inboxes.reading(topic, self._fill, self._is_blocked_by) as reader,
                background(self._keep_confirming, self._keep_watching),
            ):
                yield reader
        finally:
            if not self._inboxes.all:
                await self.finish()

    async def finish(self) -> None:
        """Confirm what is finished, and forget the rest: Telegram will show it again."""
        unconfirmed, self._unconfirmed = self._unconfirmed, Unconfirmed()
        self._saw_failure.clear()
        if not unconfirmed.confirmable:
            return
        # Telegram would keep a repeated offset waiting, so another is sent in between.
        offsets = [0, self._offset] if unconfirmed.offset == self._offset else [unconfirmed.offset]

        async def confirm() -> None:
            for offset in offsets:
                request = {"offset": offset, "limit": 1, "timeout": 0}
                await self._api.call("getUpdates", msgspec.json.encode(request))

        if error := await release(confirm):
            self._inboxes.log.warning(
                "could not confirm the last updates, so they may be handled again",
                count=unconfirmed.confirmable,
                error=describe(error),
            )

    async def backlog(self) -> Backlog:
        """The whole bot's, as Telegram counts it."""
        kept, shown = await self._updates.unconfirmed(), self._unconfirmed
        oldest = shown.oldest_unfinished
        age = max(time() - at, 0.0) if oldest and (at := oldest.event.sent_at) else None
        return Backlog(max(kept - len(shown), 0), shown.unfinished, age)

    async def _fill(self, inbox: Inbox) -> None:
        """Return when `inbox` has updates, or when a failure or a stall that it saw is over."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not inbox.waiting and (self._failing or inbox not in self._saw_failure):
            if self._api.closed:
                raise anyio.EndOfStream
            if inbox.stalled and self._blocker() is None:
                break
            if self._polling:
                await self._inboxes.changed.wait()
                continue
            try:
                await self._poll_when_due()
            except BrokerError:
                if not self._api.closed:
                    self._saw_failure.add(inbox)
                    raise
        self._saw_failure.discard(inbox)
        inbox.stalled = False

    async def _keep_confirming(self) -> None:
        """Confirm what is finished, also while every handler is too busy to fetch."""
        while True:
            await anyio.sleep(_CONFIRM_INTERVAL)
            if not self._polling and self._unconfirmed.confirmable:
                try:
                    await self._poll_when_due()
                except BrokerError as error:
                    self._inboxes.log.warning("confirming failed; trying again", error=str(error))

    async def _poll_when_due(self) -> None:
        self._polling = True
        try:
            await self._wait_until_due()
            await self._poll()
            self._failing = False
        except BrokerError:
            self._failing = True
            raise
        finally:
            self._polling = False
            self._inboxes.changed.notify()

    async def _wait_until_due(self) -> None:
        await self._inboxes.release_abandoned()
        while (delay := self._due() - monotonic()) > 0 and not self._api.closed:
            with anyio.move_on_after(min(delay, _SAME_OFFSET_GAP)):
                await self._inboxes.changed.wait()
            await self._inboxes.release_abandoned()

    def _due(self) -> float:
        unconfirmed = self._unconfirmed
        if any(len(inbox.waiting) > _MOST_WAITING for inbox in self._inboxes.all):
            return math.inf
        if unconfirmed.offset == self._offset:
            return max(self._updates.not_before, self._asked_at + _SAME_OFFSET_GAP)
        if unconfirmed.oldest_unfinished is not None:
            return max(self._updates.not_before, self._answered_at + _WAIT_FOR_UNFINISHED)
        return self._updates.not_before

    async def _poll(self) -> None:
        offset, inboxes = self._unconfirmed.offset, self._inboxes
        self._asked_at = monotonic()
        if offset != self._offset:
            self._offset, self._moved_at = offset, self._asked_at
        # A call that confirms or probes does not linger, so that its success is known at once.
        waits = not (offset or self._failing or any(inbox.stalled for inbox in inboxes.all))
        shown = await self._updates.call(offset, [each.topic for each in inboxes.all], waits=waits)
        self._answered_at = monotonic()
        for update in self._unconfirmed.merge(shown):
            inboxes.deliver(update)

    def _blocker(self) -> Update | None:
        """The update, if any, that keeps Telegram from showing more."""
        unconfirmed = self._unconfirmed
        is_blocked = len(unconfirmed) >= WINDOW and not unconfirmed.confirmable
        return unconfirmed.oldest_unfinished if is_blocked else None

    def _is_blocked_by(self, update: Update) -> bool:
        return update is self._blocker()

    async def _keep_watching(self) -> None:
        """Show it when one update holds up the bot."""
        while True:
            await anyio.sleep(_CONFIRM_INTERVAL)
            if (update := self._blocker()) is None or monotonic() < self._moved_at + _HELD_UP_AFTER:
                continue
            for inbox in self._inboxes.all:
                inbox.report_stall()
            if update.id != self._warned_about:
                self._warned_about = update.id
                self._inboxes.log.warning(
                    f"one update holds up the bot: Telegram shows only {WINDOW} from it on",
                    update_id=update.id,
                    kind=update.kind,
                    key=update.key,
                    hint="give the subscriber a spool, or add a Timeout",
                )
